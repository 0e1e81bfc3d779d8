"""Takes runs to their ends, one after another, each from wherever it stopped."""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import filelock
import torch
import torch.distributed as dist
from rich import progress

from benchmarks.recipes import storage
from benchmarks.recipes.config import RecipeError, Run
from benchmarks.recipes.data import Data, Source, load_data
from benchmarks.recipes.loop import Training


@dataclass(frozen=True)
class Machine:
    """The choices that may change from one resume to the next."""

    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    source: Source = field(default_factory=Source)
    save_every: int = 200


def run_all(runs: Sequence[Run], machine: Machine) -> None:
    """Train `runs`, which share their settings. Nothing starts if any of them cannot be resumed."""
    settings = runs[0].settings
    _check_device(machine.device, settings.clients)
    data = load_data(settings, machine.source)
    with ExitStack() as locks:
        pending = []
        for run in runs:
            locks.enter_context(_lock(storage.run_folder(run)))
            if _needs_training(run, data):
                pending.append(run)
            else:
                print(f"{run.arm}, seed {run.seed}: finished before")
        if settings.clients and pending:
            rendezvous = Path(locks.enter_context(tempfile.TemporaryDirectory()), "store")
            arguments = (pending, machine, rendezvous)
            torch.multiprocessing.spawn(_client, arguments, settings.clients)
        else:
            for run in pending:
                resume(run, data, torch.device(machine.device), machine.save_every)


def _check_device(name: str, clients: int | None) -> None:
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise RecipeError(f"--device {name} cannot be used: {error}") from error
    if device.type == "cuda" and torch.cuda.device_count() < (clients or 1):
        raise RecipeError(f"{clients} clients need a GPU each. Use --device cpu, or --clients.")


def _lock(folder: Path) -> filelock.AcquireReturnProxy:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise RecipeError(f"Another process is training the run in {folder}.") from None


def _needs_training(run: Run, data: Data) -> bool:
    """Raises if the run's folder belongs to other settings."""
    folder = storage.run_folder(run)
    for name in (storage.RECORD, storage.LATEST):
        if (folder / name).exists():
            stored = storage.read(folder / name)
            storage.check_same_run(stored, storage.identity(run, data.description), folder)
            return not stored.get("finished")
    return True


def resume(run: Run, data: Data, device: torch.device, save_every: int) -> None:
    training = Training(run, data, device)
    if (latest := training.folder / storage.LATEST).exists():
        training.load(storage.read(latest))
        training.save(best=False)  # the record may be a save behind
    columns = (*progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[loss]}"))
    with progress.Progress(*columns, disable=training.client != 0) as bar:
        name = f"{run.arm}, seed {run.seed}"
        task = bar.add_task(name, total=training.total, completed=training.step, loss="")

        def show(training: Training) -> None:
            if losses := training.record["history"].get("val_loss"):
                bar.update(task, completed=training.step, loss=f"val loss {losses[-1]:.4f}")

        training.train(save_every, show)


def _client(rank: int, runs: Sequence[Run], machine: Machine, rendezvous: Path) -> None:
    """One process of a federated campaign. The processes talk over the loopback interface only."""
    settings, device = runs[0].settings, torch.device(machine.device)
    assert settings.clients
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(max(1, torch.get_num_threads() // settings.clients))
    if device.type == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        rendezvous.as_uri(),
        timedelta(hours=1),  # the others wait while client 0 evaluates
        settings.clients,
        rank,
    )
    data = load_data(settings, machine.source)
    for run in runs:
        resume(run, data, device, machine.save_every)
    dist.barrier()
    dist.destroy_process_group()
    # All is saved. Python's own shutdown can abort while gloo's threads still free tensors.
    sys.stdout.flush()
    os._exit(0)


def _exit_with_parent() -> None:
    """The parent holds the locks, so a client that outlived it could write beside a resumed run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
