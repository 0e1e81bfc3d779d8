"""The trace-log kernels. They decline a layer whose Gram matrix cannot give its normal accurately
(it is zero, nearly singular at its rank, or nearly orthogonal), and torch then finds that one."""

import ctypes
import re
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from rgkernels.backends.cpu.extension import kernels
from rgkernels.backends.fallback import geometry as fallback
from rgkernels.backends.native import mark_written
from rgkernels.core.correction import Correction, Layer
from rgkernels.core.operands import present

# `Stedc` in csrc/cpu/kernels.h, as Cython spells it.
_STEDC = "void (char *, int *, T *, T *, T *, int *, T *, int *, int *, int *, int *)"


def trace_log_normals(layers: Sequence[Layer], rule: Correction) -> None:
    fallback.trace_log_normals(_run_or_decline(layers, rule), rule)


def trace_log_project(layers: Sequence[Layer], rule: Correction) -> None:
    kernels().trace_log_project(layers, rule.packed, torch.get_num_threads())
    mark_written([present(layer.param) for layer in layers])


def trace_log_correct(layers: Sequence[Layer], rule: Correction) -> None:
    mark_written([present(layer.param) for layer in layers])
    fallback.correct_in_stages(trace_log_project, _run_or_decline(layers, rule), rule)


def _run_or_decline(layers: Sequence[Layer], rule: Correction) -> list[Layer]:
    """Finds each normal, and projects where there is a `param`. Returns the layers left undone."""
    if (lapack := _lapack()) is None:
        return list(layers)
    threads = torch.get_num_threads()
    routines, blas = lapack
    # The layers already run side by side, and BLAS's own threads would change the bits.
    with blas.limit(limits=1):
        done = kernels().trace_log_run(layers, rule.packed, routines, threads)
    return [layer for layer, finished in zip(layers, done, strict=True) if not finished]


@cache
def _lapack() -> tuple[tuple[int, ...], Any] | None:
    """The addresses of sstedc and dstedc, which torch does not expose, and their thread pools.

    None if SciPy's take other arguments than the kernels pass, as with 64-bit integers.
    """
    from scipy.linalg import cython_lapack
    from threadpoolctl import ThreadpoolController

    signature_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    routines = []
    for real in "sd":
        capsule = cython_lapack.__pyx_capi__[f"{real}stedc"]
        signature = signature_of(capsule)
        if re.sub(rf"\w*cython_lapack_{real}\b", "T", signature.decode()) != _STEDC:
            warnings.warn(
                f"SciPy's {real}stedc is declared as {signature.decode()}, which the trace-log "
                "kernels cannot call. Torch finds the normals instead, more slowly.",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
        routines.append(address_of(capsule, signature))
    return tuple(routines), ThreadpoolController().select(user_api="blas")
