"""A step whose direction is a Python function, between a back end's prepare and apply."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rgkernels.backends import Backend
from rgkernels.backends.fallback.polar import without_autocast
from rgkernels.backends.staged import buckets, with_direction
from rgkernels.core.buckets import grouped
from rgkernels.core.operands import SECOND_MOMENT, Direction, Settings, Slot, SlotError, present

# The index of a parameter, and M and the state of one of its blocks, as stacks of logical matrices.
Block = tuple[int, Tensor, dict[str, Tensor]]


def step_with_direction(backend: Backend, slots: Sequence[Slot], settings: Settings) -> None:
    assert settings.direction is not None
    for bucket in buckets(slots):
        ready = [with_direction(slot) for slot in bucket]
        backend.prepare(ready, settings)
        blocks = [block for slot in ready for block in _blocks(slot)]
        with without_autocast(ready[0].param.device):
            for alike in grouped(blocks, lambda block: (block[1].shape[1:], block[1].dtype)):
                _turn(alike, settings.direction)
        backend.apply(ready, settings)


def _blocks(slot: Slot) -> Iterator[Block]:
    layout = slot.layout
    state = {key: layout.logical_parts(tensor) for key, tensor in (slot.buffers or {}).items()}
    if slot.second_moment is not None:
        state[SECOND_MOMENT] = slot.second_moment.view(layout.batch, -1).split(layout.neurons, 1)
    for number, m in enumerate(layout.logical_parts(present(slot.direction))):
        yield slot.index, m, {key: parts[number] for key, parts in state.items()}


def _turn(blocks: Sequence[Block], direction: Direction) -> None:
    """Overwrite each M with its D, in one call for all, since small calls are mostly overhead."""
    indices, stacks, states = zip(*blocks, strict=True)
    homes = {key: [state[key] for state in states] for key in states[0]}
    m, state = _joined(stacks), {key: _joined(parts) for key, parts in homes.items()}
    shapes = {key: tensor.shape for key, tensor in state.items()}
    result = direction(m, state)
    if not isinstance(result, Tensor) or result.shape != m.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else repr(result)
        raise SlotError(indices[0], f"direction() returned {found}, not a stack {tuple(m.shape)}")
    if {key: getattr(tensor, "shape", None) for key, tensor in state.items()} != shapes:
        raise SlotError(
            indices[0], "direction() added, removed or reshaped state: declare it in `buffers`"
        )
    for key, parts in homes.items():  # first, since the new state may be M itself
        _share_out(state[key], parts)
    _share_out(result, stacks)


def _joined(stacks: Sequence[Tensor]) -> Tensor:
    return torch.cat(tuple(stacks)) if len(stacks) > 1 else stacks[0]


def _share_out(joined: Tensor, stacks: Sequence[Tensor]) -> None:
    if joined is not stacks[0]:
        torch._foreach_copy_(tuple(stacks), joined.split([len(stack) for stack in stacks]))
