"""The table of a report, in Markdown."""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.reporting.results import Results, gain_slope, interval, series
from benchmarks.recipes.storage import Stored


class Column(NamedTuple):
    value: Callable[[Stored], float]
    digits: int


def _selected(key: str) -> Callable[[Stored], float]:
    return lambda record: series(record, key)[record["history"]["steps"].index(record["best_step"])]


def _bytes_a_round(record: Stored) -> float:
    return series(record, "bytes_sent")[-1] / series(record, "steps")[-1]


def _saving(record: Stored) -> float:
    """Against a float32 all-reduce, in which n clients send 2 (n - 1) copies of the gradient."""
    copies = 2 * (record["config"]["settings"]["clients"] - 1)
    return copies * 4 * record["parameters"]["total"] / _bytes_a_round(record)


def _columns(first: Stored) -> dict[str, Column]:
    config, points = first["config"], len(first["history"]["steps"])
    columns = {
        "Val loss at 0": Column(lambda record: series(record, "val_loss")[0], 3),
        "Best val loss": Column(_selected("val_loss"), 4),
        "Test loss there": Column(_selected("test_loss"), 4),
        "Test % there": Column(_selected("test_acc"), 2),
    }
    if config["recipe"] == "cifar-resnet":
        last = min(5, points - 1)
        title = f"Test %, last {last} epochs"
        columns[title] = Column(lambda record: series(record, "test_acc")[-last:].mean(), 2)
    else:
        columns["Last test %"] = Column(lambda record: series(record, "test_acc")[-1], 2)
    if config["settings"].get("log_gain") and points > 2:
        columns["Gain slope"] = Column(gain_slope, 2)
    if config["settings"].get("clients", 1) > 1:
        columns["MB sent a round"] = Column(lambda record: _bytes_a_round(record) / 1e6, 3)
        columns["Times below float32"] = Column(_saving, 1)
    return columns


def _cell(column: Column, records: list[Stored]) -> str:
    mean, half_width = interval([column.value(record) for record in records])
    spread = f" ± {half_width:.{column.digits}f}" if np.isfinite(half_width) else ""
    return f"{mean:.{column.digits}f}{spread}"


def markdown_table(results: Results) -> str:
    columns = _columns(results.first)
    table = Table("Arm", "Seeds", *columns, box=box.MARKDOWN)
    for arm, records in results.arms.items():
        table.add_row(arm, str(len(records)), *(_cell(each, records) for each in columns.values()))
    text = io.StringIO()
    Console(file=text, width=500, force_terminal=False, force_jupyter=False).print(table)
    paragraphs = (_caption(results.first), text.getvalue().strip(), *_notes(results))
    return "\n\n".join(paragraphs) + "\n"


def _caption(first: Stored) -> str:
    config, counts = first["config"], first["parameters"]
    settings, data = config["settings"], config["data"]
    apart = f", {counts['embedding']:,} of them in embeddings" if counts["embedding"] else ""
    length = f"{first['history']['steps'][-1]:,} updates"
    if "epochs" in settings:
        length += f" in {settings['epochs']} epochs"
    if "clients" in settings:
        length += f" on {settings['clients']} clients with {settings['shards']} shards"
    if "eval_size" in settings:
        length += f"; evaluated on up to {settings['eval_size']:,} examples of each split"
    return (
        f"{config['recipe']}: {settings['model']} ({counts['total']:,} parameters{apart}) on "
        f"{settings['dataset']} ({data['train']:,} / {data['val']:,} / {data['test']:,} "
        f"{data['unit']}), {length}. ± is the 95% Student-t interval over seeds."
    )


def _notes(results: Results) -> list[str]:
    recipe = RECIPES[results.first["config"]["recipe"]]
    notes = {
        "Unfinished, and left out": results.unfinished,
        "Diverged": [
            f"{arm}/seed{record['config']['seed']}"
            for arm, records in results.arms.items()
            for record in records
            if np.isnan(series(record, "val_loss")[-1])
        ],
        f"Published by others for the full recipe on {recipe.defaults.dataset}, test %": [
            f"{arm} {accuracy}" for arm, accuracy in recipe.published.items() if arm in results.arms
        ],
    }
    return [f"{title}: {', '.join(items)}." for title, items in notes.items() if items]
