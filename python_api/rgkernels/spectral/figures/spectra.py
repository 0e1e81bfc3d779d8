"""Each layer's spectrum, with the fitted power law, the two boundaries and their midpoint."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter

from rgkernels.spectral.figures.labels import layer_label
from rgkernels.spectral.table import OK, Row, Spectrum

_RETAINED, _REST = "#8fb8de", "#d0d0d0"
# For each column, its label, colour and dashes. The colours are from Okabe and Ito's palette.
_MARKS: dict[str, tuple[str, str, Any]] = {
    "midpoint_rank": ("midpoint", "black", "solid"),
    "num_pl_spikes": ("start of the power-law tail", "#d55e00", "dashed"),
    "detX_num": ("det X = 1", "#009e73", "dashdot"),
}
_FIT: dict[str, Any] = {"label": "fitted power law", "color": "#d55e00", "linewidth": 1.5}
_DECADES = 8  # a few eigenvalues near zero must not squeeze the rest into one bar


def spectra_figure(spectra: Mapping[str, Spectrum]) -> Figure:
    columns = min(len(spectra), max(4, math.isqrt(len(spectra)) // 4 * 4))
    rows = math.ceil(len(spectra) / columns)
    figure = Figure(figsize=(max(8, 3.3 * columns), 2.5 * rows + 1), layout="constrained")
    for number, (name, spectrum) in enumerate(spectra.items(), 1):
        _draw(figure.add_subplot(rows, columns, number), name, spectrum)
    marks = [Line2D([], [], label=label, color=c, linestyle=s) for label, c, s in _MARKS.values()]
    bars = [Patch(color=_RETAINED, label="retained"), Patch(color=_REST, label="the rest")]
    handles = [*bars, Line2D([], [], **_FIT), *marks]
    figure.legend(
        handles=handles, loc="outside upper center", ncols=3 if columns < 4 else 6, frameon=False
    )
    figure.supxlabel("log₁₀ of the eigenvalue, scaled to a mean of 1", fontsize="medium")
    figure.supylabel("eigenvalues", fontsize="medium")
    return figure


def _draw(axes: Axes, name: str, spectrum: Spectrum) -> None:
    row = spectrum.row
    title = layer_label(name) + (f"\n{row['N']} x {row['M']}" if "N" in row else "")
    if row["status"] == OK:
        title += f",  midpoint rank {row['midpoint_rank']}"
        title += f"\nalpha {row['alpha']:.2f} ± {row['sigma']:.2f},  D {row['D']:.3f}"
        _histogram(axes, spectrum)
    else:
        axes.text(0.5, 0.5, textwrap.fill(row["status"], 36), ha="center", va="center")
        axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize="small", parse_math=False)


def _histogram(axes: Axes, spectrum: Spectrum) -> None:
    logs = np.log10(spectrum.eigenvalues)
    logs = logs.clip(min=logs[0] - _DECADES)
    bins = np.histogram_bin_edges(logs, min(60, 2 * math.isqrt(len(logs)) + 4))
    retained = logs[: spectrum.row["midpoint_rank"]]
    width = bins[1] - bins[0]  # an edge is moved to the midpoint, so that no bar has two colours
    bins = np.append(bins[0] - width, bins) + (retained[-1] - bins[0]) % width - 1e-9
    for values, color in ((logs, _REST), (retained, _RETAINED)):
        axes.stairs(np.histogram(values, bins)[0], bins, fill=True, color=color)
    for column, (_, color, dashes) in _MARKS.items():
        count = np.clip(spectrum.row[column], 1, len(logs))
        axes.axvline(logs[count - 1], color=color, linestyle=dashes, linewidth=1.2)
    axes.set_yscale("log")
    axes.plot(*_fitted_line(logs, spectrum.row, width), **_FIT)
    axes.set_ylim(bottom=0.7)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.tick_params(labelsize="small")
    axes.spines[["top", "right"]].set_visible(False)


def _fitted_line(logs: np.ndarray, row: Row, width: float) -> tuple[np.ndarray, np.ndarray]:
    """The count that the power law expects in a bar of this `width`, at the ends of the tail."""
    tail, slope = row["num_pl_spikes"], row["alpha"] - 1
    ends = logs[[min(tail, len(logs)) - 1, 0]]
    return ends, tail * slope * math.log(10) * width * 10 ** (-slope * (ends - ends[0]))
