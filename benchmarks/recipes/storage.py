"""The two stored formats, a run's record and its checkpoints. Later releases must open both."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch

from benchmarks.recipes.config import RecipeError, Run

FORMAT = 1
RECORD, LATEST, BEST = "metrics.json", "latest.pt", "best.pt"
Stored = dict[str, Any]


def results_folder() -> Path:
    return Path(os.environ.get("RGKERNELS_RESULTS") or "results").expanduser()


def run_folder(run: Run) -> Path:
    return results_folder() / run.recipe / run.arm / f"seed{run.seed}"


def as_json(value: Any) -> Any:
    """`value` as it reads back from strict JSON, where what is not finite is null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def identity(run: Run, data: dict[str, Any]) -> Stored:
    """The keys that say which run a record or a checkpoint belongs to."""
    config = asdict(run) | {"data": data}
    # Settings that are off are left out, so a release that adds one keeps every fingerprint.
    for part in ("settings", "optimization"):
        config[part] = {key: value for key, value in config[part].items() if value}
    fingerprint = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()
    return {"format": FORMAT, "fingerprint": fingerprint, "config": as_json(config)}


def training_settings(config: Stored) -> Stored:
    """The settings of a `config` that runs must share to be compared."""
    return config["settings"] | {"spectra": None, "micro_batch": None}


def differences(before: Any, now: Any, key: str = "") -> list[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        return [
            line
            for inner in before | now
            for line in differences(before.get(inner), now.get(inner), f"{key}.{inner}")
        ]
    return [] if before == now else [f"{key[1:]}: {before} -> {now}"]


def check_same_run(stored: Stored, wanted: Stored, folder: Path) -> None:
    if stored["fingerprint"] != wanted["fingerprint"]:
        changes = "\n  ".join(differences(stored["config"], wanted["config"]))
        raise RecipeError(
            f"{folder} holds a run with other settings, which cannot be resumed:\n  {changes}\n"
            "Repeat its options and its data, or set RGKERNELS_RESULTS to another folder."
        )


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes `path`'s place only once all of it is on the disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # After a write has failed, torch.save raises an error of its own in closing the archive.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RecipeError(
            f"{path} could not be saved ({cause}). What was saved before is whole, and the same "
            "command goes on from it."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_record(path: Path, record: Stored) -> None:
    with _replacing(path) as file:
        file.write(json.dumps(as_json(record), indent=1).encode())


def write_checkpoint(path: Path, checkpoint: Stored) -> None:
    with _replacing(path) as file:
        torch.save(checkpoint, file)


def stored_run(folder: Path) -> Stored | None:
    """The record in a run's folder, or else its checkpoint. None if the run has not begun."""
    paths = (folder / name for name in (RECORD, LATEST))
    return next((read(path) for path in paths if path.exists()), None)


def read(path: Path) -> Stored:
    """A record or a checkpoint."""
    try:
        if path.suffix == ".json":
            stored = json.loads(path.read_bytes())
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        version = stored["format"]
    except Exception as error:  # torch.load raises whatever the damage happens to cause
        raise RecipeError(f"{path} is damaged, or not from a recipe: {error!r}") from error
    if version != FORMAT:
        raise RecipeError(f"{path} has format {version}, and needs a later release of rgkernels.")
    return stored
