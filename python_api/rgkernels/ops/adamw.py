"""AdamW's step over a list of parameters."""

from collections.abc import Sequence
from dataclasses import replace

from rgkernels.backends.fallback.adamw import torch_adamw
from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.buckets import grouped
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.step import advance_counters


def adamw_step(slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
    """torch's own step, except where a 16-bit parameter has float32 moments."""
    for batch in grouped(slots, _kind):
        first = batch[0]
        if first.param.dtype is first.mean.dtype:
            torch_adamw(batch, settings)
            continue
        advance_counters([slot.step for slot in batch])
        backend = backend_on(first.param.device)
        if not first.dense:
            for slot in batch:
                copy = replace(slot, param=slot.param.contiguous(), dense=True)
                backend.adamw_step([copy], settings)
                slot.param.copy_(copy.param)
        elif held := [slot for slot in batch if slot.size]:
            backend.adamw_step(held, settings)


def _kind(slot: AdamWSlot) -> object:
    """By type too: one call cannot mix plain tensors with those that wrap others."""
    param = slot.param
    return slot.dense, param.device, type(param), param.dtype is slot.mean.dtype, slot.peak is None
