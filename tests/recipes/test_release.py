"""Runs that release 0.1.0 stored.

It wrote the files in `release/`, so never regenerate them. They are `stored_runs()` on
`tiny_convnet`, killed in its sixth update of nine, and `unbroken.pt`, the weights at the end.
"""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.recipes import storage
from benchmarks.recipes.campaign import run_all
from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.config import RecipeError
from benchmarks.recipes.migration import as_begun, as_formerly
from benchmarks.recipes.models import build_model
from benchmarks.recipes.models.classifiers import ConvNet
from benchmarks.recipes.reporting.results import load_results
from tests.accuracy import relative_error
from tests.recipes.small import small_runs

RELEASE = Path(__file__).with_name("release")


def tiny_convnet(*_):
    layers = [nn.Conv2d(1, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    return ConvNet([*layers, nn.Linear(36, 8), nn.Tanh()], 8)


def stored_runs(seeds=(1,), epochs=3):
    return small_runs("cifar-resnet", ["Muon"], seeds, epochs=epochs)


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr("benchmarks.recipes.loop.build_model", tiny_convnet)
    return shutil.copytree(RELEASE, storage.run_folder(stored_runs()[0]))


def weights(state):
    (model := tiny_convnet()).load_state_dict(state)
    return torch.cat([param.detach().flatten() for param in model.parameters()])


@pytest.mark.parametrize("has_record", [True, False])
def test_a_stored_run_ends_as_it_would_have(machine, folder, has_record):
    if not has_record:
        (folder / "metrics.json").unlink()
    run_all(stored_runs(), machine)
    before, after = (storage.read(each / "latest.pt") for each in (RELEASE, folder))
    assert (before["step"], after["step"]) == (4, 9)
    assert after["config"] == before["config"]
    history = after["record"]["history"]
    assert history["val_loss"][:2] == before["record"]["history"]["val_loss"]
    assert history["lr_hidden"] == pytest.approx([0.1, 0.1, 0.05, 0])

    start, end = weights(before["model"]), weights(after["model"])
    unbroken = weights(torch.load(RELEASE / "unbroken.pt", weights_only=True))
    assert relative_error(end - start, unbroken - start) < 0.02  # polar's accuracy contract


def test_further_seeds_join_a_stored_run_in_one_report(machine, folder, capsys):
    run_all(stored_runs(seeds=[2]), machine)
    assert "keep the settings that they began with" in capsys.readouterr().out
    run_all(stored_runs(seeds=[1, 2]), machine)
    first, second = load_results("cifar-resnet").arms["Muon"]
    assert first["history"]["lr_hidden"] == second["history"]["lr_hidden"]


def test_a_stored_run_is_still_refused_under_other_options(machine, folder):
    with pytest.raises(RecipeError, match=r"settings\.epochs: 3 -> 4"):
        run_all(stored_runs(epochs=4), machine)


def test_a_run_in_a_new_folder_trains_in_its_last_epoch(machine, folder):
    shutil.rmtree(folder)
    for _ in range(2):  # the second time, it finds its own record
        run_all(stored_runs(), machine)
    history = storage.read(folder / "metrics.json")["history"]
    assert history["lr_hidden"] == pytest.approx([0.1, 0.1, 0.075, 0.025])


@pytest.mark.parametrize(
    ("recipe", "overrides", "fingerprint", "changed"),
    [
        ("mnist-mlp3", {}, "6d4615ca", False),
        ("mnist-trace-log", {}, "85488d00", False),
        ("cifar-vit", {}, "2ad0ba09", False),
        ("nanogpt", {}, "bf82f630", False),
        ("nanochat", {}, "fc353646", False),
        ("nanochat", {"model": "d4", "context": 100}, "74d4d3e5", False),
        ("nanochat", {"context": 100}, "0f514814", True),
        ("cifar-resnet", {}, "1e861c3e", True),
        ("federated", {}, "f1d8333c", True),
    ],
)
def test_every_recipe_takes_up_the_releases_fingerprint(recipe, overrides, fingerprint, changed):
    run = RECIPES[recipe].runs(**overrides)[-1]
    assert as_begun([run]) == [run]
    stored = storage.identity(as_formerly(run), {})
    assert stored["fingerprint"].startswith(fingerprint)
    storage.run_folder(run).mkdir(parents=True)
    storage.write_record(storage.run_folder(run) / "metrics.json", stored)
    (resumed,) = as_begun([run])
    assert storage.identity(resumed, {}) == stored
    assert (resumed != run) == changed


def test_a_stored_nanochat_keeps_its_window():
    run = as_formerly(RECIPES["nanochat"].runs(model="d2", context=100, vocabulary=300)[0])
    assert [block.window for block in build_model(run.settings, (100,)).blocks] == [25, None]
