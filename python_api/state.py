"""A parameter's optimizer state: which tensors a method keeps, and in which dtype."""

from typing import Any

import torch
from torch import Tensor

from rgkernels.layout import Layout
from rgkernels.operands import COMPUTE_DTYPE, Method, Stage
from rgkernels.optim.tensors import check_memory

State = dict[str, Any]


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


def fitted_state(state: State, param: Tensor, layout: Layout, method: Method) -> State:
    """A copy of `state` with every tensor that `method` needs, where `param` now needs it."""
    dtype = COMPUTE_DTYPE[param.dtype]
    fitted = dict(state)
    for key in full_size_keys(method).values():
        # A bfloat16 parameter starts with bfloat16 momentum, as in torch, and keeps a wider one.
        narrow = key == "momentum_buffer" and param.dtype == torch.bfloat16
        if key not in state:
            fitted[key] = torch.zeros_like(param, dtype=torch.bfloat16 if narrow else dtype)
        else:
            entry = checked_entry(state, key, param.shape)
            kept = narrow and entry.dtype == torch.bfloat16
            fitted[key] = entry.to(param.device, torch.bfloat16 if kept else dtype)
    if method.after == Stage.NEURONS:
        key, shape = "second_momentum_buffer", (layout.batch, sum(layout.neurons))
        if key in state:
            fitted[key] = checked_entry(state, key, shape).to(param.device, dtype).contiguous()
        else:
            fitted[key] = torch.zeros(shape, dtype=dtype, device=param.device)
    if dtype != param.dtype:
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
        check_memory(entry, key)
        return entry
    raise ValueError(
        f"its {key} {fault}. Load a checkpoint of this model with these groups, "
        "or delete optimizer.state[parameter] to start afresh"
    )
