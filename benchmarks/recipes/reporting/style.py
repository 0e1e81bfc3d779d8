"""The one style of every figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

WIDE, NARROW = 7.0, 3.3125  # inches: a page, and a column of it
COLOURS = {
    "sgd_momentum": "#7f7f7f",
    "adamw": "#e69f00",
    "TraceLogRG": "#6a3d9a",
    "sgd_momentum_muon": "#0072b2",
    "Muon": "#0072b2",
    "SignSGD": "#000000",
    "SignMuon": "#d55e00",
    "MuonUSign": "#009e73",
    "MuonSign": "#cc79a7",
    "EF21SignMuon": "#8c510a",
    "EF21MuonUSign": "#56b4e9",
    "EF21MuonSign": "#b5b500",
    "NorMuon": "#b2182b",
}


def rc_params(scale: float) -> dict[Any, Any]:
    return {
        "font.family": "serif",
        "font.serif": ["Times New Roman", "Times", "STIXGeneral"],  # matplotlib ships the last
        "mathtext.fontset": "stix",
        "pdf.fonttype": 42,
        "font.size": 8 * scale,
        "axes.titlesize": "medium",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.alpha": 0.25,
        "lines.linewidth": 1.0 * scale,
        "lines.markersize": 2.0 * scale,
        "legend.frameon": False,
        "savefig.bbox": "standard",  # untrimmed, so that the width is the one asked for
        "savefig.dpi": 160,
    }


def panels(rows: int, columns: int, **options: Any) -> tuple[Figure, np.ndarray]:
    """A column-wide figure for one panel, and a page-wide one for more."""
    size = (NARROW, 2.8) if rows * columns == 1 else (WIDE, 0.7 + 1.5 * rows)
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)
