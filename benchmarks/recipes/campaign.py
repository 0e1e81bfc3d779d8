"""Takes runs to their ends, one after another, each from wherever it stopped."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import filelock
import torch
from rich import progress

from benchmarks.recipes import storage
from benchmarks.recipes.clients import run_clients
from benchmarks.recipes.config import RecipeError, Run
from benchmarks.recipes.data import Data, Source, load_data
from benchmarks.recipes.loop import Training
from benchmarks.recipes.migration import as_begun


@dataclass(frozen=True)
class Machine:
    """The choices that may change from one resume to the next."""

    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    source: Source = field(default_factory=Source)
    save_every: int = 200


def run_all(runs: Sequence[Run], machine: Machine) -> None:
    """Train `runs`, which share their settings. Nothing starts if any of them cannot be resumed."""
    runs = as_begun(runs)
    settings = runs[0].settings
    device = _checked_device(machine.device, settings.clients)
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
            run_clients(partial(_as_client, pending, machine), settings.clients, device)
        else:
            for run in pending:
                resume(run, data, device, machine.save_every)


def _checked_device(name: str, clients: int | None) -> torch.device:
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise RecipeError(f"--device {name} cannot be used: {error}") from error
    if device.type == "cuda" and torch.cuda.device_count() < (clients or 1):
        raise RecipeError(f"{clients} clients need a GPU each. Use --device cpu, or --clients.")
    return device


def _lock(folder: Path) -> filelock.AcquireReturnProxy:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise RecipeError(f"Another process is training the run in {folder}.") from None


def _needs_training(run: Run, data: Data) -> bool:
    """Raises if the run's folder belongs to other settings."""
    folder = storage.run_folder(run)
    if (stored := storage.stored_run(folder)) is None:
        return True
    storage.check_same_run(stored, storage.identity(run, data.description), folder)
    return not stored.get("finished")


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


def _as_client(runs: Sequence[Run], machine: Machine, device: torch.device) -> None:
    data = load_data(runs[0].settings, machine.source)
    for run in runs:
        resume(run, data, device, machine.save_every)
