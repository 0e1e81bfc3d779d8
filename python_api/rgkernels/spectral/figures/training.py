"""Alpha, the ERG gap and the traps of each layer over a training run."""

import math

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from rgkernels.spectral.figures.labels import layer_label

# For each column, its title, its colours, and the value that WeightWatcher's theory calls ideal.
_PANELS = {
    "alpha": ("alpha", "viridis", 2),
    "ERG_gap": ("ERG gap", "RdBu_r", 0),
    "num_traps": ("correlation traps", "Purples", 0),
}
_MOST_NAMES = 100
_MOST_STEP_LABELS = 6


def training_figure(table: pd.DataFrame) -> Figure:
    """A curve for each layer and their median, above a map by layer and step.

    Args:
        table: from `TraceLogRG.pop_spectra()`, or any tables of `analyze` that were given a `step`
            column and concatenated. Traps are drawn if it has `num_traps`.
    """
    if "step" not in table or table.empty:
        raise ValueError("training_figure needs a table with rows and a `step` column")
    axis, times = _times(table)
    names = list(table.index.unique())
    columns = [column for column in _PANELS if column in table]
    map_height = 1 + 0.13 * min(len(names), _MOST_NAMES)
    figure = Figure(figsize=(2.5 + 4 * len(columns), 4 + map_height), layout="constrained")
    curves, maps = figure.subplots(2, len(columns), height_ratios=[3, map_height], squeeze=False)
    for column, above, below in zip(columns, curves, maps, strict=True):
        values = table[column].astype(float).groupby([table.index, times]).last()
        by_layer = values.unstack().reindex(names)
        _draw_curves(above, by_layer, column)
        _draw_map(below, by_layer, column)
        for axes in (above, below):
            axes.set_xlabel(axis)
    curves[0].legend(frameon=False, fontsize="small")
    named = range(0, len(names), math.ceil(len(names) / _MOST_NAMES))
    labels = [layer_label(names[number]) for number in named]
    maps[0].set_yticks(named, labels, fontsize="x-small", parse_math=False)
    return figure


def _times(table: pd.DataFrame) -> tuple[str, np.ndarray]:
    """Each row's step. Checkpoints are numbered instead unless each has a step of its own."""
    if "checkpoint" in table and table.step.nunique() < table.checkpoint.nunique():
        return "checkpoint", pd.factorize(table.checkpoint)[0] + 1
    return "step", table.step.to_numpy(int)


def _draw_curves(axes: Axes, by_layer: pd.DataFrame, column: str) -> None:
    title, _, ideal = _PANELS[column]
    colors = colormaps["cool"](np.linspace(0, 1, len(by_layer)))
    for number, (color, (_, curve)) in enumerate(zip(colors, by_layer.iterrows(), strict=True)):
        label = {len(by_layer) - 1: "the map's last row", 0: "the map's first row"}.get(number)
        axes.plot(
            curve.dropna(), ".-", color=color, linewidth=0.8, markersize=2, alpha=0.6, label=label
        )
    axes.plot(by_layer.median().dropna(), ".-", color="black", linewidth=2, label="median")
    axes.axhline(ideal, color="gray", linestyle="dashed", linewidth=1)
    if column == "alpha":  # that of an untrained layer is far above the rest
        axes.set_yscale("log")
        _label_plainly(axes.yaxis)
    else:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_map(axes: Axes, by_layer: pd.DataFrame, column: str) -> None:
    """A layer that has no value at a step is grey there."""
    largest = np.nanmax(by_layer.to_numpy(), initial=1)
    norms = {
        "alpha": LogNorm(np.nanmin(by_layer.to_numpy(), initial=2), max(largest, 3)),
        "ERG_gap": CenteredNorm(),
        "num_traps": Normalize(0, largest),
    }
    colors = colormaps[_PANELS[column][1]].with_extremes(bad="#c8c8c8")
    image = axes.imshow(by_layer, colors, norms[column], aspect="auto", interpolation="nearest")
    bar = axes.figure.colorbar(image, ax=axes, location="top", aspect=30, pad=0.01)
    if column == "alpha":
        _label_plainly(bar.ax.xaxis)
    else:
        bar.locator = MaxNLocator(5, integer=True)
    shown = range(0, by_layer.shape[1], math.ceil(by_layer.shape[1] / _MOST_STEP_LABELS))
    axes.set_xticks(shown, [str(by_layer.columns[number]) for number in shown])
    axes.set_yticks([])


def _label_plainly(axis: Axis) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 2, 3, 4, 6)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
