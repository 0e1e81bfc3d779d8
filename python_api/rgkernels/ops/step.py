"""One step of any method over a list of parameters."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from rgkernels.backends import Backend
from rgkernels.backends.staged import buckets
from rgkernels.core.operands import FULL_SIZE, WRITTEN, Settings, Slot
from rgkernels.ops.dispatch import backend_on

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def step(slots: Sequence[Slot], settings: Settings) -> None:
    """Prepare, polar and apply for checked slots, with any strides and on any devices."""
    by_device = defaultdict(list)
    for slot in slots:
        by_device[slot.param.device].append(slot)
    backends = {device: backend_on(device) for device in by_device}

    count_step(slots)
    for device, local in by_device.items():
        ready: list[Slot] = []
        nearly: list[Slot] = []
        strided: list[Slot] = []
        for slot in local:
            if is_dense(slot):
                ready.append(slot)
            else:
                slot = _in_memory_order(slot)
                (nearly if _is_dense_but_for_moments(slot) else strided).append(slot)
        if ready or nearly:  # second moments are small, so they need no buckets
            with dense_slots(nearly) as copies:
                backends[device].step(ready + copies, settings)
        for bucket in buckets(strided) if strided else ():
            with dense_slots(bucket) as copies:
                backends[device].step(copies, settings)


def step_dense(backend: Backend, slots: Sequence[Slot], settings: Settings) -> None:
    """`step` for slots that are known to be dense, and all on one device that `backend` serves."""
    if slots:
        count_step(slots)
        backend.step(slots, settings)


def count_step(slots: Sequence[Slot]) -> None:
    """Advance the counts that key the rounding of 16-bit parameters."""
    if counters := [slot.step for slot in slots if slot.step is not None]:
        if counters[0].is_cpu:  # where torch would make a tensor of the 1 for each of them
            torch._foreach_add_(counters, counters[0].new_ones(()), alpha=1)
        else:
            torch._foreach_add_(counters, 1)


@contextmanager
def dense_slots(slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    """`slots` with contiguous tensors; what had to be copied is written back on exit."""
    copies = [replace(slot) for slot in slots]
    for copy in copies:
        for name in (*FULL_SIZE, "second_moment"):
            if (tensor := getattr(copy, name)) is not None:
                setattr(copy, name, tensor.contiguous())
    yield copies
    for slot, copy in zip(slots, copies, strict=True):
        for name in (*WRITTEN, "second_moment"):
            if getattr(slot, name) is not getattr(copy, name):
                getattr(slot, name).copy_(getattr(copy, name))


def is_dense(slot: Slot) -> bool:
    moments = slot.second_moment
    return _is_dense_but_for_moments(slot) and (moments is None or moments.is_contiguous())


def _is_dense_but_for_moments(slot: Slot) -> bool:
    return (
        slot.param.is_contiguous()
        and slot.grad.is_contiguous()
        and (slot.momentum is None or slot.momentum.is_contiguous())
        and (slot.estimator is None or slot.estimator.is_contiguous())
        and (slot.residual is None or slot.residual.is_contiguous())
    )


def _in_memory_order(slot: Slot) -> Slot:
    """A channels-last convolution as contiguous views.

    That only permutes the matrix's columns, which every stage commutes with, unless the layout
    tells columns apart. Where NorMuon keeps a moment for each column, those are permuted too.
    """
    param, layout = slot.param, slot.layout
    memory_format = _CHANNELS_LAST.get(param.ndim)
    if (
        memory_format is None
        or not param.is_contiguous(memory_format=memory_format)
        or (layout.batch, layout.rows, layout.transposed) != (1, len(param), False)
        or (slot.second_moment is not None and len(layout.split) > 1)
    ):
        return slot
    views = replace(slot)
    for name in FULL_SIZE:
        if (tensor := getattr(slot, name)) is not None:
            setattr(views, name, tensor.movedim(1, -1))
    if slot.second_moment is not None and layout.rows < layout.cols:
        views.second_moment = slot.second_moment.view(1, *param.shape[1:]).movedim(1, -1)
    return views
