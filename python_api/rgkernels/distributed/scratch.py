"""Room for the directions of a bucket, whose stages run apart with transfers between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import COMPUTE_DTYPE, Slot, direction_stacks
from rgkernels.distributed.schedule import entries
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.step import dense_slots


def compute_dtype(slot: Slot) -> torch.dtype:
    return COMPUTE_DTYPE[slot.param.dtype]


def add_directions(slots: Sequence[Slot], joined: Tensor | None = None) -> Tensor:
    """Give the slots, of one compute dtype, directions that lie end to end in `joined`."""
    sizes = [slot.param.numel() for slot in slots]
    if joined is None:
        joined = slots[0].param.new_empty(sum(sizes), dtype=compute_dtype(slots[0]))
    for slot, direction in zip(slots, joined.split_with_sizes(sizes), strict=True):
        slot.direction = direction.view(slot.param.shape)
    return joined


class Scratch:
    """Directions for one bucket after another. On a CPU, new memory costs more than a pass."""

    def __init__(self) -> None:
        self._room: Tensor | None = None

    @contextmanager
    def working(self, bucket: Sequence[Slot]) -> Iterator[list[Slot]]:
        """Dense slots, of one compute dtype, whose directions last until the next call."""
        size, dtype = sum(map(entries, bucket)), compute_dtype(bucket[0])
        if self._room is None or self._room.dtype != dtype or len(self._room) < size:
            self._room = bucket[0].param.new_empty(size, dtype=dtype)
        with dense_slots(bucket) as slots:
            add_directions(slots, self._room[:size])
            yield slots


def polar_directions(slots: Sequence[Slot], iteration: Iteration) -> None:
    stacks = direction_stacks(slots)
    backend_on(slots[0].param.device).polar(stacks, stacks, iteration)
