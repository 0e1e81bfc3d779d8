"""The figures of a report. A line is an arm's mean over seeds, and a band its 95% interval."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from benchmarks.recipes.data import SPLITS
from benchmarks.recipes.reporting.results import Results, interval, series
from benchmarks.recipes.reporting.style import COLOURS, NARROW, panels, rc_params
from benchmarks.recipes.storage import Stored

DIAGNOSTICS = {"alpha": r"$\alpha$", "ERG_gap": "ERG gap", "num_traps": "traps"}
MOST_PANELS = 6


def draw_figures(results: Results, out: Path, scale: float) -> list[Path]:
    """Writes each figure that the records have data for as PDF and PNG, and returns the PNGs."""
    pictures = []
    with matplotlib.rc_context(rc_params(scale)):
        for draw in (curves, rates, spectra, gain, corrections):
            if figure := draw(results):
                _add_legend(figure)
                figure.set_size_inches(*figure.get_size_inches() * scale)
                pictures.append(out / f"{draw.__name__}.png")
                for suffix in (".pdf", ".png"):
                    figure.savefig(pictures[-1].with_suffix(suffix))
    return pictures


def _add_legend(figure: Figure) -> None:
    lines, names = figure.axes[0].get_legend_handles_labels()
    columns = 3 if figure.get_figwidth() == NARROW else 4
    figure.legend(lines, names, loc="outside upper center", ncols=columns, columnspacing=1)


def _time(results: Results) -> tuple[np.ndarray, str]:
    settings = results.first["config"]["settings"]
    if "epochs" in settings:
        return series(results.first, "epochs"), "epoch"
    return series(results.first, "steps"), "round" if "clients" in settings else "update"


def _plot(
    axes: Axes,
    results: Results,
    x: np.ndarray,
    values: Callable[[Stored], np.ndarray],
    start: int = 0,
) -> None:
    for arm, records in results.arms.items():
        mean, spread = interval([values(record)[start:] for record in records])
        colour = COLOURS[arm]
        axes.plot(x[start:], mean, marker="o" if len(x) < 12 else "", color=colour, label=arm)
        axes.fill_between(x[start:], mean - spread, mean + spread, color=colour, alpha=0.15, lw=0)
    axes.xaxis.set_major_locator(_whole_numbers())


def _whole_numbers() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _log_scale(axes: Axes, which: str) -> None:
    """Logarithmic "x", "y" or "xy" axes, with plain numbers on them."""
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))


def curves(results: Results) -> Figure:
    x, unit = _time(results)
    start = int(len(x) > 4)  # the untrained model's point would flatten a longer curve
    figure, axes = panels(2, 3, sharex=True, sharey="row")
    for column, split in enumerate(SPLITS):
        for row, kind in enumerate(("loss", "acc")):
            _plot(axes[row, column], results, x, partial(series, key=f"{split}_{kind}"), start)
        axes[0, column].set_title(split.replace("val", "validation"))
        axes[1, column].set_xlabel(unit)
    axes[0, 0].set_ylabel("loss")
    axes[1, 0].set_ylabel("accuracy (%)")
    return figure


def rates(results: Results) -> Figure:
    x, unit = _time(results)
    keys = [key for key in results.first["history"] if key.startswith("lr_")]
    figure, axes = panels(len(keys) // 3, 3, sharex=True)
    for panel, key in zip(axes.flat, keys, strict=True):
        _plot(panel, results, x, partial(series, key=key))
        panel.set_yscale("log", nonpositive="mask")
        panel.set_title(key.removeprefix("lr_").replace("_", " "))
    for left in axes[:, 0]:
        left.set_ylabel("learning rate")
    for bottom in axes[-1]:
        bottom.set_xlabel(unit)
    return figure


def spectra(results: Results) -> Figure | None:
    """Each layer through time or, where there are too many, all layers at the end."""
    kept = {arm: [each for each in runs if each["spectra"]] for arm, runs in results.arms.items()}
    results = Results({arm: records for arm, records in kept.items() if records}, [])
    if not results.arms:
        return None
    layers = [row["parameter"] for row in results.first["spectra"] if row["step"] == 0]

    def values(record: Stored, key: str, where: tuple[int | slice, ...]) -> np.ndarray:
        column = np.array([row[key] for row in record["spectra"]], dtype=float)
        return column.reshape(-1, len(layers))[where]

    views: dict[str, tuple[int | slice, ...]]
    if len(layers) <= MOST_PANELS:
        x, unit = _time(results)
        views = {layer: np.s_[:, i] for i, layer in enumerate(layers)}
    else:
        x, unit = np.arange(len(layers)), "layer, from the input"
        views = {"at the start": np.s_[0, :], "at the end": np.s_[-1, :]}
    figure, axes = panels(len(DIAGNOSTICS), len(views), sharex=True)
    for column, (title, where) in enumerate(views.items()):
        for row, (key, label) in enumerate(DIAGNOSTICS.items()):
            _plot(axes[row, column], results, x, partial(values, key=key, where=where))
            axes[row, 0].set_ylabel(label)
        _log_scale(axes[0, column], "y")
        # Limits from the means: a wide band reaches below 0, where this axis has no end.
        means = np.ma.masked_invalid([line.get_ydata() for line in axes[0, column].lines])
        if means.count():
            axes[0, column].set_ylim(means.min() / 1.3, means.max() * 1.3)
        for counts in axes[1:, column]:
            counts.yaxis.set_major_locator(_whole_numbers())
        axes[0, column].set_title(title)
        axes[-1, column].set_xlabel(unit)
    return figure


def gain(results: Results) -> Figure | None:
    if "gain_median" not in results.first["history"]:
        return None
    epochs, unit = _time(results)
    figure, ((axes,),) = panels(1, 1)
    _plot(axes, results, epochs, partial(series, key="gain_median"), start=1)
    anchor = np.nanmin([line.get_ydata()[0] for line in axes.lines]) / 1.3
    axes.plot(epochs[1:], anchor * epochs[1:] ** 0.5, ":", color="grey", label="slope 0.5")
    _log_scale(axes, "xy")
    axes.set_xlabel(unit)
    axes.set_ylabel(r"median $\|W_t - W_0\|_F\,/\sqrt{\mathrm{fan\ out}}$")
    return figure


def corrections(results: Results) -> Figure | None:
    """Each due step of the first run that has any, for its first layers."""
    records = (each for runs in results.arms.values() for each in runs if each["corrections"])
    if (record := next(records, None)) is None:
        return None
    layers = list(pd.DataFrame(record["corrections"]).groupby("parameter", sort=False))
    figure, axes = panels(2, min(len(layers), MOST_PANELS), sharex=True)
    colour = COLOURS[record["config"]["arm"]]
    for (drift, size), (name, rows) in zip(axes.T, layers, strict=False):
        steps = rows["global_step"]
        drift.plot(steps, rows["base_trace_log_drift"], ".", c=COLOURS["adamw"], label="base step")
        drift.plot(steps, rows["corrected_trace_log_drift"], ".", c=colour, label="corrected step")
        drift.ticklabel_format(axis="y", scilimits=(-2, 2), useMathText=True)
        drift.set_title(name)
        size.plot(steps, rows["correction_ratio"], ".", c=colour)
        size.set_xlabel("update")
    axes[0, 0].set_ylabel("predicted drift of $T$")
    axes[1, 0].set_ylabel("correction / step")
    return figure
