"""Muon-family optimizers on fused kernels. The optimizers are in `rgkernels.optim`."""

from rgkernels.dispatch import backend_for, use_backend
from rgkernels.ops.polar import polar
from rgkernels.ops.signs import PackedSigns, ef21_update, pack_signs, unpack_signs

__version__ = "0.1.0"

__all__ = [
    "PackedSigns",
    "backend_for",
    "ef21_update",
    "pack_signs",
    "polar",
    "unpack_signs",
    "use_backend",
]
