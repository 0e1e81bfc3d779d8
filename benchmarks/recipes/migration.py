"""Stored results keep the settings that they began with, where a recipe has changed since."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.recipes import storage
from benchmarks.recipes.config import Run

FORMER_SCHEDULES = {"annealing": "cosine", "annealing_by_epoch": "cosine_by_epoch"}


def as_formerly(run: Run) -> Run:
    """With a cosine that ends on rate 0, and nanochat's short window not rounded up."""
    schedule = FORMER_SCHEDULES.get(run.settings.schedule, run.settings.schedule)
    return replace(run, settings=replace(run.settings, schedule=schedule, window=None))


def as_begun(runs: Sequence[Run]) -> Sequence[Run]:
    """`runs`, which share their settings, with the former ones if stored results have those.

    Runs that have not started take them too, or the report could not compare them with the rest.
    """
    now, former = (storage.identity(run, {})["config"] for run in (runs[0], as_formerly(runs[0])))
    if former == now:
        return runs
    results = storage.results_folder() / runs[0].recipe
    for stored in filter(None, map(storage.stored_run, results.glob("*/seed*/"))):
        if storage.training_settings(stored["config"]) == storage.training_settings(former):
            changes = "; ".join(storage.differences(now, former))
            print(f"The runs in {results} keep the settings that they began with ({changes}).")
            return [as_formerly(run) for run in runs]
    return runs
