"""State that differs from rank to rank under local gradients, and the checkpoints that hold it."""

import re
from typing import Any

import torch

from rgkernels.core.operands import Slot, SlotError
from rgkernels.distributed.frames import Member

State = dict[str, Any]

# What a matrix's state gains. The last is on its owner alone.
OWNER, CLOCK, POOLED = "owner", "exchanges", "server_estimator"

_LABEL = re.compile(r"rank \d+ of \d+")


def fit(state: State, slot: Slot, owner: int, rank: int) -> None:
    """Add what the exchange needs to `state`. A parameter keeps the owner that it first had."""
    fresh = OWNER not in state
    state.setdefault(CLOCK, 0)
    if state.setdefault(OWNER, owner) != rank or slot.estimator is None:
        return
    if fresh:
        state[POOLED] = torch.zeros_like(slot.estimator)
    elif getattr(state.get(POOLED), "shape", None) != slot.param.shape:
        raise SlotError(
            slot.index, f"this rank owns it but has no {POOLED}: load this rank's checkpoint"
        )
    state[POOLED] = state[POOLED].to(slot.estimator).contiguous()


def enter(state: State, slot: Slot) -> Member:
    """Count one more exchange for the slot."""
    state[CLOCK] += 1
    return Member(slot, slot.param.grad is None, state[OWNER], state[CLOCK], state.get(POOLED))


def labelled(state: State, mine: str | None) -> State:
    """A matrix's state under this rank's label, if it has one.

    `torch.distributed.checkpoint` keeps one copy of each key, and now no two ranks share one.
    """
    return {mine: state} if mine and OWNER in state else state


def unlabelled(state: State, mine: str | None) -> State:
    """Undo `labelled`, if `state` is this rank's."""
    labels = [name for name in state if _LABEL.fullmatch(str(name))]
    if theirs := [name for name in labels if name != mine]:
        raise ValueError(
            f'This checkpoint holds the state of {theirs[0]} with gradients="local", and this '
            f"is {mine or 'an optimizer with averaged gradients'}. That state is per rank: "
            "resume on as many ranks, and load on each the checkpoint that it saved."
        )
    if mine and labels:
        return {**{k: v for k, v in state.items() if k != mine}, **state[mine]}
    if mine and "momentum_buffer" in state:
        raise ValueError(
            f'This is {mine} with gradients="local", whose state is per rank, but the '
            "checkpoint has none for it: load the state_dict() that this rank saved, "
            "unflattened, or load the model's weights alone."
        )
    return state
