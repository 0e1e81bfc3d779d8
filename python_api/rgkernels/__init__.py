"""Muon-family optimizers on fused kernels. The optimizers are in `rgkernels.optim`."""

from rgkernels import spectral
from rgkernels.ops.comparison import checking_steps
from rgkernels.ops.dispatch import backend_for, use_backend
from rgkernels.ops.polar import polar
from rgkernels.ops.signs import PackedSigns, ef21_update, pack_signs, unpack_signs
from rgkernels.ops.trace_log import TraceLogNormal, trace_log_normal

__version__ = "0.2.0"

__all__ = [
    "PackedSigns",
    "TraceLogNormal",
    "backend_for",
    "checking_steps",
    "ef21_update",
    "pack_signs",
    "polar",
    "spectral",
    "trace_log_normal",
    "unpack_signs",
    "use_backend",
]
