"""A parameter's optimizer state: which tensors a method keeps, and in which dtype."""

from typing import Any

import torch
from torch import Tensor

from rgkernels.layout import Layout
from rgkernels.operands import COMPUTE_DTYPE, Method, Stage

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
            kept = narrow and state[key].dtype == torch.bfloat16
            fitted[key] = _fit(state, key, param.shape, param, torch.bfloat16 if kept else dtype)
    if method.after == Stage.NEURONS:
        key, shape = "second_momentum_buffer", (layout.batch, sum(layout.neurons))
        fitted.setdefault(key, torch.zeros(shape, dtype=dtype, device=param.device))
        fitted[key] = _fit(fitted, key, shape, param, dtype).contiguous()
    if dtype != param.dtype:
        fitted["step"] = torch.as_tensor(state.get("step", 0)).to(param.device, torch.int64)
    return fitted


def _fit(
    state: State, key: str, shape: tuple[int, ...], param: Tensor, dtype: torch.dtype
) -> Tensor:
    if state[key].shape != shape:
        raise ValueError(
            f"its {key} has shape {tuple(state[key].shape)}, not {tuple(shape)}. Load a checkpoint "
            "of this model with these groups, or delete optimizer.state[parameter] to start afresh"
        )
    return state[key].to(param.device, dtype)
