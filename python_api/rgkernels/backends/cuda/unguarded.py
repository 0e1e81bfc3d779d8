"""The ops on the CUDA module, for the guard to probe and then to call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.iterate import iterate_workspace
from rgkernels.backends.cuda.workspace import Piece, Placement, Workspace, pieces_of
from rgkernels.backends.native import Row, mark_written, settings_row
from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.correction import Correction, Layer
from rgkernels.core.operands import COMPUTE_DTYPE, Settings, Slot, present


def prepare(slots: Sequence[Slot], settings: Settings) -> None:
    with runtime.queue(slots[0].param.device) as queue:
        queue.prepare(slots, settings_row(settings, 0.0), None)


def apply(slots: Sequence[Slot], settings: Settings) -> None:
    device = slots[0].param.device
    row, lr = _with_lr(settings, device)
    with runtime.queue(device) as queue:
        queue.apply(slots, row, lr, None)
    mark_written([slot.param for slot in slots])


def step(slots: Sequence[Slot], settings: Settings, placements: Sequence[Placement]) -> None:
    """SignSGD's step, or one whose polar stage is in float16."""
    device = slots[0].param.device
    row, lr = _with_lr(settings, device)
    mark_written([slot.param for slot in slots])
    if not settings.stages.polar:
        with runtime.queue(device) as queue:
            queue.sign_step(slots, row, lr)
        return
    for placement in placements:
        members = [_members(slots[piece.item], piece) for piece in placement.pieces]
        workspace = Workspace(placement, device)
        with runtime.queue(device) as queue:
            queue.prepare(members, row, workspace.inputs())
            iterate_workspace(workspace)
            queue.apply(members, row, lr, workspace.outputs())
        del workspace  # before the next is made


def polar(
    sources: Sequence[Tensor], targets: Sequence[Tensor], placements: Sequence[Placement]
) -> None:
    """The polar step in float16."""
    device = sources[0].device
    for placement in placements:
        workspace = Workspace(placement, device)
        with runtime.queue(device) as queue:
            queue.narrow(pieces_of(sources, placement), workspace.inputs())
            iterate_workspace(workspace)
            queue.widen(pieces_of(targets, placement), workspace.outputs())
        del workspace


def adamw_step(slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
    device = slots[0].param.device
    rate, lr = _rates(settings.lr, device)
    mark_written([slot.param for slot in slots])
    with runtime.queue(device) as queue:
        queue.adamw_step(slots, (rate, *settings[1:]), lr)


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


def _members(slot: Slot, piece: Piece) -> Slot:
    """Some of the members of a slot that is a stack, as a slot."""
    batch, (_, start, stop) = slot.layout.batch, piece
    if stop - start == batch:
        return slot
    return slot.mapped(lambda tensor: tensor.view(batch, -1)).members(start, stop)


def _with_lr(settings: Settings, device: torch.device) -> tuple[Row, Tensor | None]:
    rate, lr = _rates(settings.lr, device)
    return settings_row(settings, rate), lr


def _rates(lr: float | Tensor, device: torch.device) -> tuple[float, Tensor | None]:
    """The learning rate as a number, or as a tensor if the kernels must read it on the device."""
    if not isinstance(lr, Tensor) or (lr.is_cpu and lr.device != device):
        return float(lr), None
    return 0.0, lr.to(device, lr.dtype if lr.dtype in COMPUTE_DTYPE else torch.float64)
