import getpass
import json
import math
import platform

import pytest
import torch

from benchmarks.recipes import storage
from benchmarks.recipes.arms import METHODS
from benchmarks.recipes.campaign import run_all
from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.data import load_data
from benchmarks.recipes.loop import Training
from benchmarks.recipes.measurements import gains, loss_and_accuracy, spectra
from benchmarks.recipes.models.transformers import ViT
from tests.recipes.small import SIDE, assert_same, small_runs

CPU = torch.device("cpu")


def start(machine, *args, **overrides):
    (run,) = small_runs(*args, **overrides)
    return Training(run, load_data(run.settings, machine.source), CPU)


def finish(machine, *args, **overrides):
    """The folder of a finished run."""
    (run,) = small_runs(*args, **overrides)
    run_all([run], machine)
    return storage.run_folder(run)


def assert_takes_a_finite_step(training):
    before = {name: param.clone() for name, param in training.model.named_parameters()}
    training.update()
    held = [param for group in training.optimizer.param_groups for param in group["params"]]
    assert len(held) == len(before)
    assert all(math.isfinite(param.sum().item()) for param in held)
    hidden = training.model.by_role()["hidden"]
    assert any(not torch.equal(before[name], param) for name, param in hidden.items())


@pytest.mark.parametrize(
    ("recipe", "arm"),
    [(name, arm) for name, recipe in RECIPES.items() for arm in recipe.arms]
    + [("mnist-mlp3", method) for method in METHODS],
)
def test_every_arm_takes_a_finite_step(machine, request, recipe, arm):
    if recipe == "federated":
        request.getfixturevalue("one_client")
    assert_takes_a_finite_step(start(machine, recipe, [arm]))


def test_resnet9_takes_a_finite_step_in_bfloat16(machine):
    training = start(machine, "cifar-resnet", ["SignSGD"], model="resnet9", bfloat16=True)
    assert_takes_a_finite_step(training)


@pytest.mark.slow
def test_nanochat_d12_takes_a_finite_step_at_a_short_context(machine):
    training = start(machine, "nanochat", model="d12", vocabulary=32_768, context=64)
    assert training.record["parameters"]["total"] == 286_261_730
    assert_takes_a_finite_step(training)


def test_micro_batches_give_the_whole_batchs_gradient(machine):
    whole, parts = (start(machine, "nanogpt", ["adamw"], batch=3, micro_batch=n) for n in (3, 2))
    whole.update()
    parts.update()
    torch.testing.assert_close(whole.model.up.weight.grad, parts.model.up.weight.grad)


def test_federated_batch_norm_stays_in_inference_mode(machine, one_client):
    training = start(machine, "federated", ["SignMuon"])
    training.update()
    assert not training.model.body[1].running_mean.any()


def test_a_record_has_evaluated_points_only_and_names_no_host_user_or_path(machine, results):
    folder = finish(machine, "nanogpt", ["adamw"], steps=7)
    assert folder == results / "nanogpt" / "adamw" / "seed1"
    text = (folder / "metrics.json").read_text()
    record = json.loads(text)
    history = record["history"]
    assert history["steps"] == [0, 3, 6, 7]
    assert {len(values) for values in history.values()} == {4}
    assert history["lr_hidden"][-1] == pytest.approx(6e-5)
    assert history["val_loss"][-1] < history["val_loss"][0]
    assert record["config"]["settings"]["dataset"] == "folder:texts"
    stamp = {"cpu", "gpu", "driver", "cuda", "python", "torch", "backend", "commit"}
    assert record["hardware"].keys() >= stamp
    for secret in (f'"{platform.node()}"', f'"{getpass.getuser()}"', '"/'):
        assert secret not in text


def test_the_best_checkpoint_has_the_lowest_validation_loss(machine, monkeypatch):
    # The train, validation and test loss of each evaluation.
    losses = iter([3, 3, 3, 2, 1, 2, 1, 2, 1, 0, math.nan, 0])
    scores = "benchmarks.recipes.measurements.loss_and_accuracy"
    monkeypatch.setattr(scores, lambda *_: (next(losses), 0))
    folder = finish(machine, "mnist-mlp3", ["adamw"], epochs=3)
    record = storage.read(folder / "metrics.json")
    assert record["best_step"] == storage.read(folder / "best.pt")["step"] == 3
    assert record["history"]["val_loss"] == [3, 1, 2, None]


def test_ef21muonsign_is_evaluated_and_saved_on_its_exact_model(machine):
    checkpoint = storage.read(finish(machine, "mnist-mlp3", ["EF21MuonSign"]) / "latest.pt")
    fresh = start(machine, "mnist-mlp3", ["adamw"])
    losses = {}
    for key in ("model", "exact_model"):
        fresh.model.load_state_dict(checkpoint[key])
        losses[key], _ = loss_and_accuracy(fresh.model, fresh.data.probes["val"], 4, CPU)
    assert checkpoint["record"]["history"]["val_loss"][-1] == losses["exact_model"]
    assert losses["model"] != losses["exact_model"]


def test_gain_is_the_distance_moved_over_the_root_of_the_fan_out():
    model = torch.nn.ParameterDict({str(k): torch.full((4, 9), float(k)) for k in (1, 2, 7)})
    measured = gains(model, {name: torch.zeros(4, 9) for name in model})
    assert measured == pytest.approx({"gain_min": 3, "gain_median": 6, "gain_max": 21})


@pytest.mark.slow
def test_spectra_cut_a_fused_qkv_in_three():
    model = ViT(1, SIDE, width=48, depth=2)
    model.blocks[0].qkv.weight.data[48:96] = 0
    alphas = {row["parameter"]: row["alpha"] for row in spectra(model)}
    assert len(alphas) == 2 + 2 * 6
    missing = [name for name, alpha in alphas.items() if alpha is None]
    assert missing == ["blocks.0.qkv.weight[k]"]


@pytest.mark.slow
def test_spectra_leave_the_run_as_it_was(machine, monkeypatch, tmp_path):
    plain = storage.read(finish(machine, "nanogpt", ["adamw"]) / "latest.pt")
    monkeypatch.setenv("RGKERNELS_RESULTS", str(tmp_path / "other"))
    watched = storage.read(finish(machine, "nanogpt", ["adamw"], spectra=True) / "latest.pt")
    assert [row["step"] for row in watched["record"]["spectra"]] == [0] * 6 + [3] * 6 + [6] * 6
    assert_same(watched["model"], plain["model"])
    assert_same(watched["clients"], plain["clients"])
