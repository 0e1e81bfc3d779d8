"""A parameter's optimizer state: which tensors a method keeps, and in which dtype."""

from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.layout import Layout
from rgkernels.core.operands import COMPUTE_DTYPE, FULL_SIZE, Method, Slot, Stage
from rgkernels.ops.checks import check_memory

State = dict[str, Any]

SECOND_MOMENT = "second_momentum_buffer"
# The dtypes that are rounded stochastically, and so count their steps.
ROUNDED = {torch.bfloat16, torch.float16}
# A bfloat16 parameter starts with bfloat16 momentum, as in torch.
_MOMENTUM_DTYPE = {**COMPUTE_DTYPE, torch.bfloat16: torch.bfloat16}


def full_size_keys(method: Method) -> dict[str, str]:
    """The state that has the parameter's shape, as {field of `Slot`: key in the state}."""
    keys = {"momentum": "momentum_buffer"}
    if method.before == Stage.EF21:
        keys["estimator"] = "grad_estimator"
    if method.after == Stage.EF21:
        keys["estimator"] = "dir_estimator"
    if method.downlink:
        keys["residual"] = "exact_residual"
    return keys


def state_shapes(
    method: Method, shape: tuple[int, ...], layout: Layout
) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor that `method` keeps for a parameter of `shape`, the count apart."""
    shapes = dict.fromkeys(full_size_keys(method).values(), shape)
    if method.after == Stage.NEURONS:
        shapes[SECOND_MOMENT] = _neurons(layout)
    return shapes


# The fields of `Slot` that hold an optimizer's tensors, in their order.
slot_tensors = attrgetter(*FULL_SIZE, "second_moment", "step")


@cache
def slot_keys(method: Method) -> tuple[Any, ...]:
    """The state's key for a slot's momentum, estimator, residual and second moment, or None."""
    keys = full_size_keys(method)
    neurons = SECOND_MOMENT if method.after == Stage.NEURONS else None
    return keys["momentum"], keys.get("estimator"), keys.get("residual"), neurons


def fitted_slot(
    layout: Layout, index: int, param: Tensor, grad: Tensor, state: State, method: Method
) -> Slot:
    """The slot of a checked parameter and its `fitted_state`."""
    return Slot(
        layout,
        index,
        param,
        grad if grad.dtype is param.dtype else grad.to(COMPUTE_DTYPE[param.dtype]),
        second_moment=state[SECOND_MOMENT] if method.after == Stage.NEURONS else None,
        step=state["step"] if param.dtype in ROUNDED else None,
        **{field: state[key] for field, key in full_size_keys(method).items()},
    )


def fitted_state(state: State, param: Tensor, layout: Layout, method: Method) -> State:
    """A copy of `state` with every tensor that `method` needs, where `param` now needs it."""
    dtype = COMPUTE_DTYPE[param.dtype]
    fitted = dict(state)
    for key in full_size_keys(method).values():
        fresh = _MOMENTUM_DTYPE[param.dtype] if key == "momentum_buffer" else dtype
        if key in state:  # momentum that is wider than a fresh one stays so
            entry = checked_entry(state, key, param.shape)
            fitted[key] = entry.to(param.device, fresh if entry.dtype is fresh else dtype)
        else:
            fitted[key] = torch.zeros_like(param, dtype=fresh)
    if method.after == Stage.NEURONS:
        key, shape = SECOND_MOMENT, _neurons(layout)
        if key in state:
            fitted[key] = checked_entry(state, key, shape).to(param.device, dtype).contiguous()
        else:
            fitted[key] = torch.zeros(shape, dtype=dtype, device=param.device)
    if param.dtype in ROUNDED:
        fitted["step"] = step_counter(state, torch.int64, param.device)
    return fitted


def step_counter(state: State, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The count of steps as a 0-D tensor. Other optimizers' checkpoints may hold a number."""
    count = state.get("step", 0)
    if isinstance(count, Tensor):
        return checked_entry(state, "step", ()).to(device, dtype)
    return torch.full((), count, dtype=dtype, device=device)


def checked_entry(state: State, key: str, shape: tuple[int, ...]) -> Tensor:
    """`state[key]`, which must be a dense tensor of `shape`."""
    entry = state[key]
    if not isinstance(entry, Tensor) or entry.layout != torch.strided:
        fault = "is not a dense tensor"
    elif entry.shape != shape:
        fault = f"has shape {tuple(entry.shape)}, not {tuple(shape)}"
    else:
        check_memory(entry, f"its {key}", written=True)
        return entry
    raise ValueError(
        f"its {key} {fault}. Load a checkpoint of this model with these groups, "
        "or delete optimizer.state[parameter] to start afresh"
    )


def _neurons(layout: Layout) -> tuple[int, int]:
    return layout.batch, sum(layout.neurons)
