"""The finished runs of a recipe, and the statistics over their seeds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from benchmarks.recipes import storage
from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.config import RecipeError
from benchmarks.recipes.storage import Stored


@dataclass(frozen=True)
class Results:
    arms: dict[str, list[Stored]]  # a record for each seed
    unfinished: list[str]

    @property
    def first(self) -> Stored:
        """Any record: they share their settings, data and evaluated steps."""
        return next(iter(self.arms.values()))[0]


def load_results(recipe: str) -> Results:
    folder, order = storage.results_folder() / recipe, list(RECIPES[recipe].arms)
    arms: dict[str, list[Stored]] = {name: [] for name in order}
    unfinished, first = [], None
    for path in sorted(folder.glob(f"*/seed*/{storage.RECORD}")):
        record, name = storage.read(path), path.parent.relative_to(folder).as_posix()
        if not record["finished"]:
            unfinished.append(name)
            continue
        first = first or (name, _shared(record))
        if changes := storage.differences(first[1], _shared(record)):
            raise RecipeError(
                f"{first[0]} and {name} in {folder} cannot be compared: {'; '.join(changes)}. "
                "Move one of them away."
            )
        arms.setdefault(record["config"]["arm"], []).append(record)
    if first is None:
        raise RecipeError(
            f"{folder} holds no finished run: `python -m benchmarks.recipes run {recipe}` makes "
            "them, and RGKERNELS_RESULTS names another folder."
        )
    return Results({name: records for name, records in arms.items() if records}, unfinished)


def _shared(record: Stored) -> dict[str, Any]:
    config = record["config"]
    settings = storage.training_settings(config)
    return {"version": config["version"], "settings": settings, "data": config["data"]}


def series(record: Stored, key: str) -> np.ndarray:
    """A series of the history. What was not finite is NaN."""
    return np.array(record["history"][key], dtype=float)


def interval(replicates: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and the half-width of its 95% Student-t interval."""
    values = np.asarray(replicates, dtype=float)
    count = len(values)
    if count == 1:
        return values[0], np.full_like(values[0], np.nan)
    return values.mean(0), stats.t.ppf(0.975, count - 1) * values.std(0, ddof=1) / count**0.5


def gain_slope(record: Stored) -> float:
    """The least-squares slope of log median gain on log epoch."""
    epochs, gains = (np.log(series(record, key)[1:]) for key in ("epochs", "gain_median"))
    return stats.linregress(epochs, gains).slope
