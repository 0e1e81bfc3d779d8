"""Spectral diagnostics of weights. WeightWatcher and pandas are imported on first use."""

from rgkernels.spectral.analysis import analyze

__all__ = ["analyze"]
