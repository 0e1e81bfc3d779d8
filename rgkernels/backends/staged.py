"""A step as three separate stages, for back ends and settings that do not fuse them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from rgkernels.backends import Backend
from rgkernels.operands import COMPUTE_DTYPE, Settings, Slot, direction_stacks

# Entries that a bucket holds. A CPU wants it in cache; a GPU wants few, full launches.
CPU_BUCKET = 1 << 20
DEVICE_BUCKET = 1 << 27


def buckets(slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    """Runs of `slots` of bounded size, equal shapes side by side. A larger slot goes alone."""
    limit = CPU_BUCKET if slots[0].param.is_cpu else DEVICE_BUCKET
    bucket: list[Slot] = []
    size = 0
    for slot in sorted(slots, key=lambda slot: (slot.layout.rows, slot.layout.cols)):
        if bucket and size + slot.param.numel() > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(slot)
        size += slot.param.numel()
    yield bucket


def with_direction(slot: Slot) -> Slot:
    """`slot` with room for its direction."""
    dtype = COMPUTE_DTYPE[slot.param.dtype]
    return replace(slot, direction=torch.empty_like(slot.param, dtype=dtype))


def step_in_stages(backend: Backend, slots: Sequence[Slot], settings: Settings) -> None:
    for bucket in buckets(slots):
        _step_bucket(backend, [with_direction(slot) for slot in bucket], settings)


def _step_bucket(backend: Backend, slots: list[Slot], settings: Settings) -> None:
    backend.prepare(slots, settings)
    if settings.method.polar:
        stacks = direction_stacks(slots)
        backend.polar(stacks, stacks, settings.iteration)
    backend.apply(slots, settings)
