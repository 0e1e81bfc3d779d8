"""How a parameter divides into independent matrices."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """A stack of `batch` stored `rows` x `cols` matrices, each cut into parts along its fan-out."""

    batch: int
    rows: int
    cols: int
    split: tuple[int, ...]  # each part's fan-out
    scales: tuple[float, ...]  # each part's learning-rate multiplier
    transposed: bool = False  # stored as (fan-in, fan-out)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each part's (fan-out, fan-in)."""
        fan_in = self.rows if self.transposed else self.cols
        return [(fan_out, fan_in) for fan_out in self.split]

    @cached_property
    def largest_shape(self) -> tuple[int, int]:
        return max(self.shapes)

    @cached_property
    def neurons(self) -> list[int]:
        """How many second moments NorMuon keeps for each part: one along its longer side."""
        return [max(shape) for shape in self.shapes]

    def parts(self, tensor: Tensor) -> Sequence[Tensor]:
        """Views of a contiguous `tensor`, one (batch, rows, cols) stack a part, as stored."""
        stack = tensor.view(self.batch, self.rows, self.cols)
        if len(self.split) == 1:
            return (stack,)
        return stack.split_with_sizes(self.split, dim=2 if self.transposed else 1)

    def logical_parts(self, tensor: Tensor) -> Sequence[Tensor]:
        """The `parts` as (batch, fan-out, fan-in)."""
        return [part.mT if self.transposed else part for part in self.parts(tensor)]

    @cached_property
    def packed(self) -> bytes:
        """This layout as `Layout` in csrc/common/binding.h takes it."""
        head = struct.pack("4q", self.batch, self.rows, self.cols, self.transposed)
        parts = zip(self.split, self.scales, strict=True)
        return head + b"".join(struct.pack("qd", *part) for part in parts)


def matrix_layout(
    shape: Sequence[int],
    multiplier: Callable[[int, int], float] = lambda fan_out, fan_in: 1.0,
    batch_dims: int | None = None,
    split: int | Sequence[int] | None = None,
    transposed: bool = False,
) -> Layout:
    """The layout that the group keys `batch_dims`, `split` and `transposed` give `shape`."""
    if len(shape) < 2:
        raise ValueError(
            "it is not a matrix. To send such tensors to AdamW, pass the model itself, as in "
            "Muon(model, lr=0.02), or give AdamW's rate, as in Muon(model.parameters(), lr=0.02, "
            "adamw_lr=3e-4). A group of your own needs use_muon=False"
        )
    if batch_dims is None:
        if len(shape) == 3:
            raise ValueError(
                "a 3-D tensor is ambiguous. Set batch_dims=0 in its group if it is one matrix "
                "(a Conv1d), or batch_dims=1 if it is a stack of matrices (experts)"
            )
        batch_dims = 0
    if not isinstance(batch_dims, int) or not 0 <= batch_dims <= len(shape) - 2:
        raise ValueError(
            f"batch_dims={batch_dims!r} must be an integer from 0 to {len(shape) - 2}, "
            "so that two dimensions are left for the matrix"
        )
    rows, cols = shape[batch_dims], math.prod(shape[batch_dims + 1 :])
    fan_out, fan_in = (cols, rows) if transposed else (rows, cols)
    sizes = _part_sizes(split, fan_out)
    scales = tuple(multiplier(size, fan_in) if size * fan_in else 1.0 for size in sizes)
    if not all(isinstance(scale, Real) and 0 < scale < math.inf for scale in scales):
        raise ValueError(f"adjust_lr_fn must give a positive number, not {scales[0]!r}")
    return Layout(math.prod(shape[:batch_dims]), rows, cols, sizes, scales, bool(transposed))


def flat_layout(size: int) -> Layout:
    """A tensor of any shape as one row, for work that is element by element."""
    return Layout(1, 1, size, (1,), (1.0,))


def _part_sizes(split: int | Sequence[int] | None, fan_out: int) -> tuple[int, ...]:
    if split is None:
        return (fan_out,)
    if isinstance(split, int):
        if split < 1 or fan_out % split:
            raise ValueError(f"split={split} does not divide its {fan_out} rows into equal blocks")
        return (fan_out // split,) * split
    if not isinstance(split, Sequence) or not all(isinstance(n, int) and n > 0 for n in split):
        raise ValueError(f"split={split!r} must be a positive integer or a sequence of them")
    if sum(split) != fan_out:
        raise ValueError(f"split={tuple(split)} must sum to its {fan_out} rows, not {sum(split)}")
    return tuple(split)
