import errno
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import filelock
import pytest
import torch

from benchmarks.recipes import storage
from benchmarks.recipes.campaign import run_all
from benchmarks.recipes.cli import main
from benchmarks.recipes.config import RecipeError
from benchmarks.recipes.data import Source, load_data
from benchmarks.recipes.loop import Training
from tests.recipes.small import ROOT, assert_same, small_runs, write_idx


class Killed(BaseException):
    pass


def outcome(folder):
    latest, best = (storage.read(folder / name) for name in ("latest.pt", "best.pt"))
    record = storage.read(folder / "metrics.json")
    assert record["finished"]
    return latest["model"], best["model"], record["history"], record["corrections"]


def run_until(owner, name, call, runs, machine, last_act=lambda *_: None):
    """Dies in the `call`th call of `owner.name`."""
    real, calls = getattr(owner, name), iter(range(1, call + 1))

    def dying(*args):
        if next(calls) == call:
            last_act(*args)
            raise Killed
        return real(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, dying)
        with pytest.raises(Killed):
            run_all(runs, machine)


def unbroken(runs, machine, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RGKERNELS_RESULTS", str(tmp_path / "unbroken"))
        run_all(runs, machine)
        return outcome(storage.run_folder(runs[0]))


@pytest.mark.parametrize(
    ("recipe", "arm", "overrides"),
    [
        ("mnist-mlp3", "sgd_momentum", {}),
        ("cifar-vit", "adamw", {}),
        ("nanogpt", "sgd_momentum_muon", {}),
        ("nanochat", "NorMuon", {"model": "d2"}),
        ("cifar-resnet", "EF21MuonSign", {"model": "cnn2", "schedule": "constant", "log_gain": 1}),
        pytest.param(
            "mnist-trace-log", "TraceLogRG", {"batch": 2, "train_size": 60}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_killed_inside_an_epoch_ends_as_an_unbroken_one(
    machine, tmp_path, recipe, arm, overrides
):
    runs = small_runs(recipe, [arm], **overrides)
    folder = storage.run_folder(runs[0])
    run_until(Training, "update", 6, runs, machine)
    assert storage.read(folder / "latest.pt")["step"] == 4
    run_all(runs, machine)
    assert_same(outcome(folder), unbroken(runs, machine, tmp_path))


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        *((torch, "save", call) for call in (1, 2, 4, 5)),  # best and latest, at steps 0 and 3
        (storage, "write_record", 5),  # after the last checkpoint
    ],
)
def test_a_run_killed_inside_a_save_ends_as_an_unbroken_one(machine, tmp_path, owner, name, call):
    def write_a_part(_, file):
        if owner is torch:
            file.write(b"PK\3\4 and no more")

    runs = small_runs("mnist-mlp3", ["adamw"])
    run_until(owner, name, call, runs, machine, write_a_part)
    run_all(runs, machine)
    assert_same(outcome(storage.run_folder(runs[0])), unbroken(runs, machine, tmp_path))


@contextmanager
def room_for(size):
    """Writes fail as on a full disk, once a file has `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [0, 1_000_000])
def test_a_failed_save_is_one_line_and_leaves_the_last_checkpoint_whole(machine, tmp_path, size):
    runs = small_runs("mnist-mlp3", ["adamw"])
    folder = storage.run_folder(runs[0])
    run_until(Training, "update", 6, runs, machine)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(RecipeError) as raised, room_for(size):
        run_all(runs, machine)
    (line,) = str(raised.value).splitlines()
    assert "latest.pt could not be saved" in line
    assert os.strerror(errno.EFBIG) in line
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    run_all(runs, machine)
    assert_same(outcome(folder), unbroken(runs, machine, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "mnist-mlp3 --arm sgd_momentum_muon --epochs 3 --dataset mnist",
        "nanochat --model d2 --vocabulary 300 --context 16 --steps 60 --dataset {texts}",
        "federated --arm EF21MuonSign --clients 3 --steps 40 --shards dirichlet --dataset mnist",
    ],
)
def test_a_killed_process_resumes_to_the_same_weights(
    machine, results, tmp_path, monkeypatch, options
):
    arguments = ["run", *options.format(texts=machine.source.text_folder).split()]
    arguments += ["--seeds", "1", "--batch", "4", "--eval-size", "4", "--no-spectra"]
    arguments += [
        "--device",
        "cpu",
        "--save-every",
        "1",
        "--data-dir",
        str(machine.source.directory),
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.recipes", *arguments], cwd=ROOT
    ) as job:
        try:
            while not any(storage.read(path)["step"] > 2 for path in results.rglob("latest.pt")):
                assert job.poll() is None
                time.sleep(0.02)
        finally:
            job.kill()
    (folder,) = results.glob("*/*/seed1")
    assert not storage.read(folder / "metrics.json")["finished"]
    main(arguments)
    monkeypatch.setenv("RGKERNELS_RESULTS", str(tmp_path / "unbroken"))
    main(arguments)
    assert_same(outcome(folder), outcome(tmp_path / "unbroken" / folder.relative_to(results)))


@pytest.mark.parametrize("kept", ["metrics.json", "latest.pt"])
def test_a_changed_setting_refuses_to_resume_and_says_what_differs(machine, tmp_path, kept):
    (run,) = small_runs("mnist-mlp3", ["adamw"])
    run_until(Training, "update", 3, [run], machine)
    folder = storage.run_folder(run)
    (folder / ({"metrics.json", "latest.pt"} - {kept}).pop()).unlink()
    before = (folder / kept).read_bytes()
    with pytest.raises(RecipeError, match=r"settings\.epochs: 2 -> 3\n"):
        run_all(small_runs("mnist-mlp3", ["adamw"], epochs=3), machine)
    with pytest.raises(RecipeError, match="version: 1 -> 2"):
        run_all([replace(run, version="2")], machine)
    write_idx(tmp_path / "MNIST" / "raw", train=101)
    with pytest.raises(RecipeError, match=r"data\.sha256"):
        run_all([run], replace(machine, source=Source(tmp_path)))
    assert (folder / kept).read_bytes() == before


def test_a_run_that_began_with_another_tokenizer_is_refused(machine):
    (run,) = small_runs("nanogpt", ["adamw"])
    data = load_data(run.settings, machine.source).description
    del data["tokenizer"]
    (folder := storage.run_folder(run)).mkdir(parents=True)
    storage.write_record(folder / "metrics.json", storage.identity(run, data))
    with pytest.raises(RecipeError, match=r"data\.tokenizer: None -> trained without"):
        run_all([run], machine)


def test_a_finished_run_is_left_alone_even_without_its_checkpoints(machine, capsys):
    runs = small_runs("mnist-mlp3", ["adamw"])
    run_all(runs, machine)
    (latest := storage.run_folder(runs[0]) / "latest.pt").unlink()
    run_all(runs, machine)
    assert "finished before" in capsys.readouterr().out
    assert not latest.exists()


def test_two_processes_cannot_train_one_run(machine):
    runs = small_runs("mnist-mlp3", ["adamw"])
    (folder := storage.run_folder(runs[0])).mkdir(parents=True)
    with filelock.FileLock(folder / ".lock"), pytest.raises(RecipeError, match="Another process"):
        run_all(runs, machine)


def test_damaged_and_later_files_are_refused_by_name(tmp_path):
    (tmp_path / "latest.pt").write_bytes(b"PK\3\4")
    with pytest.raises(RecipeError, match=r"latest\.pt is damaged"):
        storage.read(tmp_path / "latest.pt")
    (tmp_path / "metrics.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(RecipeError, match="later release"):
        storage.read(tmp_path / "metrics.json")
