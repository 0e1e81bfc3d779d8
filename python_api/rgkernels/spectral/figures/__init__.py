"""Figures of the diagnostics. They do not use pyplot."""

from rgkernels.spectral.figures.spectra import spectra_figure
from rgkernels.spectral.figures.training import training_figure

__all__ = ["spectra_figure", "training_figure"]
