"""Which matrices the int16 kernels take: a fixed rule on the processor and the shape."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from rgkernels.backends.fallback import engine_rule as library_rule
from rgkernels.core.iteration import Iteration
from rgkernels.core.overrides import overrides

# By count, Intel's matrix units do eight times the arithmetic of AVX-512 in a cycle, which repays
# the plain iteration's extra products once a matrix is large enough to keep them busy.
_MIN_AMX_SIDE = 256
T = TypeVar("T")
_CPU = torch.device("cpu")


def uses_amx() -> bool:
    return library_rule.has_amx() and not overrides().instruction_set


def in_int16(
    items: Sequence[T],
    dtypes: list[torch.dtype],
    shape_of: Callable[[T], Sequence[int]],
    iteration: Iteration,
) -> tuple[Sequence[T], Sequence[T]]:
    """The items whose polar step the kernels take, and the others."""
    if iteration.precision != "auto":
        return (), items
    asked, amx = overrides(), uses_amx()
    if not (amx or asked.engine or asked.table or torch.float64 in dtypes):
        return items, ()

    def suits(rows: int, cols: int) -> bool:
        if choice := asked.choice(_CPU, rows, cols):
            return choice.engine == "int16"
        short, long = sorted((rows, cols))
        return not (amx and _MIN_AMX_SIDE <= short > long / library_rule.MAX_BFLOAT16_ASPECT)

    taken: list[T] = []
    others: list[T] = []
    for item, dtype in zip(items, dtypes, strict=True):
        (taken if dtype is not torch.float64 and suits(*shape_of(item)) else others).append(item)
    return taken, others
