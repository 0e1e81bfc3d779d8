"""State that differs from rank to rank, and the checkpoints that hold it."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from rgkernels.core.operands import Slot
from rgkernels.distributed.dtensor import cut_like, is_dtensor, sharding
from rgkernels.distributed.frames import Member
from rgkernels.optim.state import SECOND_MOMENT, State, checked_entry

# What a matrix's state gains with local gradients. The last is on its owner alone.
OWNER, CLOCK, POOLED = "owner", "exchanges", "server_estimator"

_LABEL = re.compile(r"rank \d+ of \d+")
_NEVER_SHARDED = ("step", SECOND_MOMENT)


def fit(state: State, slot: Slot, owner: int, rank: int) -> None:
    """Add what the exchange needs to `state`. A parameter keeps the owner that it first had."""
    fresh = OWNER not in state
    state.setdefault(CLOCK, 0)
    if state.setdefault(OWNER, owner) != rank or slot.estimator is None:
        return
    if fresh:
        state[POOLED] = torch.zeros_like(slot.estimator)
    elif POOLED not in state:
        raise ValueError(f"this rank owns it but has no {POOLED}: load this rank's checkpoint")
    state[POOLED] = checked_entry(state, POOLED, slot.param.shape).to(slot.estimator).contiguous()


def enter(state: State, slot: Slot) -> Member:
    """Count one more exchange for the slot."""
    state[CLOCK] += 1
    return Member(slot, slot.param.grad is None, state[OWNER], state[CLOCK], state.get(POOLED))


def label(process_group: Any) -> str:
    return f"rank {process_group.rank()} of {process_group.size()}"


def labelled(saved: StateDict, mine: str | None) -> StateDict:
    """`saved` with each matrix's state under this rank's label.

    `torch.distributed.checkpoint` keeps one copy of each key, and now no two ranks share one.
    """
    if mine is None:
        return saved
    states = {key: {mine: s} if OWNER in s else s for key, s in saved["state"].items()}
    return {**saved, "state": states}


def unlabelled(saved: StateDict, mine: str | None) -> StateDict:
    """Undo `labelled`, if `saved` is this rank's. `mine` is None with averaged gradients."""
    states = dict(saved["state"])
    for key, state in states.items():
        labels = [name for name in state if _LABEL.fullmatch(str(name))]
        if theirs := [name for name in labels if name != mine]:
            raise ValueError(
                f'This checkpoint holds the state of {theirs[0]} with gradients="local", and this '
                f"is {mine or 'an optimizer with averaged gradients'}. That state is per rank: "
                "resume on as many ranks, and load on each the checkpoint that it saved."
            )
        if labels:
            states[key] = {**{k: v for k, v in state.items() if k != mine}, **state[mine]}
        elif mine and "momentum_buffer" in state:
            raise ValueError(
                f'This is {mine} with gradients="local", whose state is per rank, but the '
                "checkpoint has none for it: load the state_dict() that this rank saved, "
                "unflattened, or load the model's weights alone."
            )
    return {**saved, "state": states}


def placed(saved: StateDict, params: Sequence[Tensor]) -> StateDict:
    """`saved` with its whole tensors cut as their parameters are."""
    states = dict(saved["state"])
    keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
    for key, param in zip(keys, params, strict=False):
        if key in states:
            states[key] = {name: _placed(name, v, param) for name, v in states[key].items()}
    return {**saved, "state": states}


def _placed(name: str, value: Any, param: Tensor) -> Any:
    if is_dtensor(value):
        if sharding(value) != sharding(param):
            raise ValueError(
                f"This checkpoint's {name} is a shard for other ranks or placements. Save whole "
                "tensors (get_state_dict with full_state_dict=True), or use "
                "torch.distributed.checkpoint, to resume on another mesh."
            )
    elif is_dtensor(param) and name not in _NEVER_SHARDED:
        return cut_like(value, param) if getattr(value, "shape", None) == param.shape else value
    return value
