"""Comparing a step with the fallback's, on copies, to find the matrix on which a kernel errs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.operands import Settings, Slot, SlotError, Stage
from rgkernels.core.overrides import overriding
from rgkernels.ops.dispatch import backend_for, backend_on
from rgkernels.ops.step import step

# The accuracy contract's bound for any input; and what a sign makes of it, by its square root.
_ALLOWED, _ALLOWED_WITH_SIGNS = 0.1, 0.4


def checking_steps() -> AbstractContextManager[None]:
    """Compare each step in this thread with the fallback's, as `RGKERNELS_CHECK=1` does for all.

    The first matrix that differs raises, before anything has been written.
    """
    return overriding(checks_steps=True)


def compare_with_fallback(slots: Sequence[Slot], settings: Settings) -> None:
    """Raise `SlotError` unless each matrix is as near to float32 as the contract requires."""
    ours = _stepped(slots, settings)
    with overriding(backend="torch", engine="float32", table=None):
        trusted = _stepped(slots, settings)
    signs = settings.direction or settings.stages.after in (Stage.SIGN, Stage.EF21)
    allowed = _ALLOWED_WITH_SIGNS if signs or settings.stages.downlink else _ALLOWED
    for position, (slot, result, expected) in enumerate(zip(slots, ours, trusted, strict=True)):
        errors = list(_errors(slot, result, expected))
        if max(errors) <= allowed:
            continue
        with overriding(backend="torch", engine="bfloat16", table=None):
            bounds = _errors(slot, _stepped([slot], settings)[0], expected)
        for number, (error, bound) in enumerate(zip(errors, bounds, strict=True)):
            if error > max(allowed, bound):
                part, member = divmod(number, slot.layout.batch)
                raise SlotError(
                    slot.index,
                    f"the step of its matrix {member}, block {part}, differs from the fallback's "
                    f"by {error:.2g} of its length. It ran on the {backend_for(slot.param)} back "
                    f"end, with the engine {_engine(slots, settings, position, part)}",
                )


def _stepped(slots: Sequence[Slot], settings: Settings) -> list[Slot]:
    def copied(tensor: Any) -> Any:
        return tensor if tensor is None else tensor.detach().clone()

    copies = [
        slot.mapped(copied, second_moment=copied(slot.second_moment), step=copied(slot.step))
        for slot in slots
    ]
    step(copies, settings)
    return copies


def _errors(before: Slot, result: Slot, expected: Slot) -> Iterator[float]:
    """For each matrix, the largest distance between two changes of a tensor, over their length."""

    def norms(tensor: Tensor) -> Tensor:
        parts = before.layout.parts(tensor.contiguous())
        return torch.cat([torch.linalg.vector_norm(part, dim=(1, 2)) for part in parts])

    worst = []
    for old, new, right in zip(before.written(), result.written(), expected.written(), strict=True):
        if old is not before.second_moment and old is not before.residual:  # W shows their faults
            rounding = 2 * torch.finfo(old.dtype).eps
            old, new, right = (tensor.cpu().double() for tensor in (old, new, right))
            gap = ((new - right).abs() - rounding * right.abs()).clamp_(min=0)
            gap[new.isnan() & right.isnan()] = 0
            length = norms(right - old).nan_to_num(0.0).clamp_(min=1e-300)
            worst.append((norms(gap) / length).nan_to_num(torch.inf))
    yield from torch.stack(worst).amax(0).tolist()


def _engine(slots: Sequence[Slot], settings: Settings, position: int, part: int) -> str:
    if not settings.stages.polar:
        return "none"
    device = slots[position].param.device
    stacks = [
        slot.param.new_empty(()).expand(slot.layout.batch, *shape)
        for slot in slots
        for shape in slot.layout.shapes
    ]
    number = sum(len(slot.layout.split) for slot in slots[:position]) + part
    return str(backend_on(device).engines(stacks, settings.iteration)[number])
