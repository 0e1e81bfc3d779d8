"""A step as three separate stages, for back ends and settings that do not fuse them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rgkernels.backends import Backend
from rgkernels.core.buckets import in_buckets
from rgkernels.core.operands import COMPUTE_DTYPE, Settings, Slot, direction_stacks

# Entries that a bucket holds. A CPU wants it in cache; a GPU wants few, full launches.
CPU_BUCKET = 1 << 20
DEVICE_BUCKET = 1 << 27


def buckets(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Runs of `slots` of bounded size, equal shapes side by side. A larger slot goes alone."""
    limit = CPU_BUCKET if slots[0].param.is_cpu else DEVICE_BUCKET
    by_shape = sorted(slots, key=lambda slot: (slot.layout.rows, slot.layout.cols))
    return in_buckets(by_shape, lambda slot: slot.param.numel(), limit)


def with_direction(slot: Slot) -> Slot:
    """`slot` with room for its direction."""
    dtype = COMPUTE_DTYPE[slot.param.dtype]
    return replace(slot, direction=torch.empty_like(slot.param, dtype=dtype))


def step_in_stages(backend: Backend, slots: Sequence[Slot], settings: Settings) -> None:
    for bucket in buckets(slots):
        _step_bucket(backend, [with_direction(slot) for slot in bucket], settings)


def _step_bucket(backend: Backend, slots: list[Slot], settings: Settings) -> None:
    backend.prepare(slots, settings)
    if settings.stages.polar:
        stacks = direction_stacks(slots)
        backend.polar(stacks, stacks, settings.iteration)
    backend.apply(slots, settings)
