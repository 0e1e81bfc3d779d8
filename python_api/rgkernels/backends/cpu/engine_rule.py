"""Which matrices the int16 kernels take: a fixed rule on the processor and the shape."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from rgkernels.backends.fallback import engine_rule as library_rule
from rgkernels.core.iteration import Iteration
from rgkernels.core.overrides import overrides

# By count, Intel's matrix units do eight times the arithmetic of AVX-512 in a cycle, which repays
# the plain iteration's extra products once a matrix is large enough to keep them busy.
_MIN_AMX_SIDE = 256
_CPU = torch.device("cpu")


def uses_amx() -> bool:
    return library_rule.has_amx() and not os.environ.get("RGKERNELS_CPU_ISA")


def int16_rule(iteration: Iteration) -> Callable[[Tensor, int, int], bool]:
    """Whether the kernels take a tensor's matrices, given their shape."""
    if iteration.precision != "auto":
        return lambda tensor, rows, cols: False
    asked, amx = overrides(), uses_amx()
    if not (amx or asked.engine or asked.table):
        return lambda tensor, rows, cols: tensor.dtype is not torch.float64

    def in_int16(tensor: Tensor, rows: int, cols: int) -> bool:
        if tensor.dtype is torch.float64:
            return False
        if choice := asked.choice(_CPU, rows, cols):
            return choice.engine == "int16"
        short, long = sorted((rows, cols))
        return not (
            amx and short >= _MIN_AMX_SIDE and long < library_rule.MAX_BFLOAT16_ASPECT * short
        )

    return in_int16
