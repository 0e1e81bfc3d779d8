"""The ops on the GPU kernels, for the guard to probe and then to call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.newton_schulz import Stack, iterate, iterate_workspace
from rgkernels.backends.cuda.schedule import UNIT, growth
from rgkernels.backends.cuda.workspace import Family, Item, Piece, Plan, Workspace, family_of, plans
from rgkernels.backends.fallback.polar import unit_norm
from rgkernels.backends.native import Row, mark_written, settings_row
from rgkernels.core.buckets import grouped
from rgkernels.core.correction import Correction, Layer
from rgkernels.core.iteration import Iteration
from rgkernels.core.layout import Layout
from rgkernels.core.operands import COMPUTE_DTYPE, FULL_SIZE, Settings, Slot, present


def prepare(slots: Sequence[Slot], settings: Settings) -> None:
    with runtime.queue(slots[0].param.device) as queue:
        queue.prepare(slots, settings_row(settings, 0.0), None)


def apply(slots: Sequence[Slot], settings: Settings) -> None:
    device = slots[0].param.device
    row, lr = _with_lr(settings, device)
    with runtime.queue(device) as queue:
        queue.apply(slots, row, lr, None)
    mark_written([slot.param for slot in slots])


def step(slots: Sequence[Slot], settings: Settings) -> None:
    """SignSGD's step, or one whose polar stage is in float16."""
    device = slots[0].param.device
    row, lr = _with_lr(settings, device)
    mark_written([slot.param for slot in slots])
    if not settings.method.polar:
        with runtime.queue(device) as queue:
            queue.sign_step(slots, row, lr)
        return
    for plan in slot_plans(slots, settings.iteration):
        members = [_members(slots[piece.item], piece) for piece in plan.pieces]
        workspace = Workspace(plan, settings.iteration, device)
        with runtime.queue(device) as queue:
            queue.prepare(members, row, workspace.inputs())
            iterate_workspace(workspace)
            queue.apply(members, row, lr, workspace.outputs())
        del workspace  # before the next is made


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    """The polar step in float16."""
    if isinstance(runtime.extension(), str):
        return _polar_without_nvcc(sources, targets, iteration)
    device = sources[0].device
    for plan in stack_plans(sources, iteration):
        workspace = Workspace(plan, iteration, device)
        with runtime.queue(device) as queue:
            queue.narrow(_pieces_of(sources, plan), workspace.inputs())
            iterate_workspace(workspace)
            queue.widen(_pieces_of(targets, plan), workspace.outputs())
        del workspace


def ef21_update(estimators: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    with runtime.queue(targets[0].device) as queue:
        queue.ef21_update(estimators, targets)
    mark_written(estimators)


def pack_signs(
    sources: Sequence[Tensor],
    bits: Sequence[Tensor],
    scales: Sequence[Tensor],
    keys: Sequence[int],
) -> None:
    with runtime.queue(bits[0].device) as queue:
        queue.pack_signs(sources, bits, scales, keys)


def unpack_signs(
    bits: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    with runtime.queue(bits[0].device) as queue:
        queue.unpack_signs(bits, scales, targets)


def vote_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], bits: Sequence[Tensor], keys: Sequence[int]
) -> None:
    with runtime.queue(ballots[0].device) as queue:
        queue.vote_signs(ballots, scales, bits, keys)


def add_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    with runtime.queue(ballots[0].device) as queue:
        queue.add_signs(ballots, scales, targets)
    mark_written(targets)


def trace_log_project(layers: Sequence[Layer], rule: Correction) -> None:
    with runtime.queue(layers[0].before.device) as queue:
        queue.trace_log_project(layers, rule.packed)
    mark_written([present(layer.param) for layer in layers])


def slot_plans(slots: Sequence[Slot], iteration: Iteration) -> list[Plan]:
    return plans(tuple(_item(slot.layout) for slot in slots), iteration)


def stack_plans(stacks: Sequence[Tensor], iteration: Iteration) -> list[Plan]:
    shapes = (stack.shape for stack in stacks)
    return plans(tuple((batch, ((rows, cols),)) for batch, rows, cols in shapes), iteration)


def polar_of_stack(stack: Tensor, family: Family, iteration: Iteration) -> Tensor:
    """polar of float32 matrices on Triton alone, with torch to fill and to read the workspace."""
    batch, rows, cols = stack.shape
    unit = unit_norm(stack)
    norms = (unit * stack).sum((1, 2))  # this cannot underflow, as a sum of squares can
    levels = torch.where(norms < iteration.eps, norms / iteration.eps, 1.0)
    shape = (batch, rows + -rows % family.tile, cols + -cols % family.tile)
    x = stack.new_zeros(shape, dtype=torch.float16)
    x[:, :rows, :cols] = unit.mul_(UNIT / iteration.margin)
    (result,) = iterate(family, [Stack(x, torch.empty_like(x), levels)], iteration)
    gains = (levels * growth(iteration.steps)).clamp_(max=1.0) / UNIT
    return torch.mul(result[:, :rows, :cols], gains.view(-1, 1, 1), out=unit)


def _polar_without_nvcc(
    sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration
) -> None:
    for plan in stack_plans(sources, iteration):
        pairs = zip(_pieces_of(sources, plan), _pieces_of(targets, plan), strict=True)
        for alike in grouped(pairs, lambda pair: pair[0].shape[1:]):
            inputs, outputs = zip(*alike, strict=True)
            stack = torch.cat(inputs).float()
            result = polar_of_stack(stack, family_of(*stack.shape[1:]), iteration)
            torch._foreach_copy_(outputs, result.split([len(stack) for stack in outputs]))


def _pieces_of(stacks: Sequence[Tensor], plan: Plan) -> list[Tensor]:
    return [stacks[item][start:stop] for item, start, stop in plan.pieces]


@lru_cache(maxsize=1024)
def _item(layout: Layout) -> Item:
    return layout.batch, tuple(s[::-1] if layout.transposed else s for s in layout.shapes)


def _members(slot: Slot, piece: Piece) -> Slot:
    """Some of the members of a slot that is a stack, as a slot."""
    layout, (_, start, stop) = slot.layout, piece
    if stop - start == layout.batch:
        return slot
    origin = slot.origin + start * layout.rows * layout.cols
    members = replace(slot, layout=replace(layout, batch=stop - start), origin=origin)
    for name in (*FULL_SIZE, "second_moment"):
        if (tensor := getattr(slot, name)) is not None:
            setattr(members, name, tensor.view(layout.batch, -1)[start:stop])
    return members


def _with_lr(settings: Settings, device: torch.device) -> tuple[Row, Tensor | None]:
    """The settings, and the learning rate if the kernels must read it on the device."""
    lr = settings.lr
    if not isinstance(lr, Tensor) or (lr.is_cpu and lr.device != device):
        return settings_row(settings, float(lr)), None
    dtype = lr.dtype if lr.dtype in COMPUTE_DTYPE else torch.float64
    return settings_row(settings, 0.0), lr.to(device, dtype)
