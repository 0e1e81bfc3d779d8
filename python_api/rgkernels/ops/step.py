"""One step of any method over a list of parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from rgkernels.backends import Backend
from rgkernels.backends.staged import buckets
from rgkernels.core.buckets import grouped
from rgkernels.core.operands import Settings, Slot
from rgkernels.ops.custom_direction import step_with_direction
from rgkernels.ops.dispatch import backend_on

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def step(slots: Sequence[Slot], settings: Settings) -> None:
    """Prepare, polar and apply for checked slots, with any strides and on any devices."""
    count_step(slots)
    for local in grouped(slots, lambda slot: slot.param.device):
        backend = backend_on(local[0].param.device)
        ready: list[Slot] = []
        nearly: list[Slot] = []
        strided: list[Slot] = []
        for slot in local:
            if is_dense(slot):
                ready.append(slot)
            else:
                slot = slot if settings.direction else _in_memory_order(slot)
                (nearly if _is_dense_but_for_moments(slot) else strided).append(slot)
        with dense_slots(nearly) as copies:  # second moments are small, so they need no buckets
            step_dense(backend, ready + copies, settings)
        for bucket in buckets(strided) if strided else ():
            with dense_slots(bucket) as copies:
                step_dense(backend, copies, settings)


def step_dense(backend: Backend, slots: Sequence[Slot], settings: Settings) -> None:
    """`step` for slots that are counted, dense, and all on one device that `backend` serves."""
    if slots and settings.direction:
        step_with_direction(backend, slots, settings)
    elif slots:
        backend.step(slots, settings)


def directions(backend: Backend, slots: Sequence[Slot], settings: Settings) -> None:
    """Turn M into lambda D. Each dense slot has M as its gradient and its parameter, and no
    momentum. The method's own state advances."""
    step_dense(backend, slots, settings._replace(moves=False))


def count_step(slots: Sequence[Slot]) -> None:
    """Advance the counts that key the rounding of 16-bit parameters."""
    advance_counters([slot.step for slot in slots if slot.step is not None])


def advance_counters(counters: list[torch.Tensor]) -> None:
    if counters and counters[0].is_cpu:  # where torch would make a tensor of the 1 for each
        torch._foreach_add_(counters, counters[0].new_ones(()), alpha=1)
    elif counters:
        torch._foreach_add_(counters, 1)


@contextmanager
def dense_slots(slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    """`slots` with contiguous tensors; what had to be copied is written back on exit."""
    copies = [slot.mapped(torch.Tensor.contiguous) for slot in slots]
    for copy in copies:
        if copy.second_moment is not None:
            copy.second_moment = copy.second_moment.contiguous()
    yield copies
    for slot, copy in zip(slots, copies, strict=True):
        for original, result in zip(slot.written(), copy.written(), strict=True):
            if original is not result:
                original.copy_(result)


def is_dense(slot: Slot) -> bool:
    return slot.grad.is_contiguous() and all(tensor.is_contiguous() for tensor in slot.written())


def _is_dense_but_for_moments(slot: Slot) -> bool:
    tensors = slot.grad, *slot.written()
    return all(tensor.is_contiguous() or tensor is slot.second_moment for tensor in tensors)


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
    views = slot.mapped(lambda tensor: tensor.movedim(1, -1))
    if slot.second_moment is not None and layout.rows < layout.cols:
        views.second_moment = slot.second_moment.view(1, *param.shape[1:]).movedim(1, -1)
    return views
