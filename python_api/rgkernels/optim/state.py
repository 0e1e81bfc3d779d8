"""A parameter's optimizer state, described once: slots, checkpoints and shards all read this."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgkernels.core.layout import Layout
from rgkernels.core.operands import COMPUTE_DTYPE, ROUNDED, SECOND_MOMENT, Stage, Stages
from rgkernels.core.rate_rules import Family
from rgkernels.distributed.dtensor import cut_like, is_dtensor, local, sharding
from rgkernels.ops.checks import check_memory, has_own_storage

State = dict[str, Any]


class Method(NamedTuple):
    """What an optimizer class declares."""

    name: str
    family: Family
    buffers: tuple[str, ...]
    stages: Stages  # of the nearest built-in method
    is_fused: bool  # its `direction` is still that method's


class Entry(NamedTuple):
    """One tensor of the state. It starts at zero."""

    field: str | None  # of the slot; None puts it among the `buffers`
    dtype: torch.dtype
    shape: tuple[int, ...] | None = None  # None is the parameter's, and is sharded as that is
    otherwise: torch.dtype | None = None  # what it becomes if it is loaded in another dtype


def matrix_entries(
    method: Method, dtype: torch.dtype, layout: Layout, momentum_dtype: torch.dtype | None = None
) -> dict[str, Entry]:
    """The state of a parameter of `dtype` in a matrix group."""
    wide = COMPUTE_DTYPE.get(dtype, dtype)
    if momentum_dtype and wide == torch.float32:
        momentum = Entry("momentum", momentum_dtype)
    else:  # bfloat16 starts in bfloat16, as in torch, but momentum that is wider stays so
        momentum = Entry("momentum", dtype if dtype == torch.bfloat16 else wide, otherwise=wide)
    entries = {"momentum_buffer": momentum}
    entries |= dict.fromkeys(method.buffers, Entry(None, wide))
    if method.is_fused and Stage.EF21 in (method.stages.before, method.stages.after):
        entries[method.buffers[0]] = Entry("estimator", wide)
    if method.stages.downlink:
        entries["exact_residual"] = Entry("residual", wide)
    if method.stages.after == Stage.NEURONS:
        entries[SECOND_MOMENT] = Entry("second_moment", wide, (layout.batch, sum(layout.neurons)))
    if dtype in ROUNDED:
        entries["step"] = Entry("step", torch.int64, ())
    return entries


def adamw_entries(param: Tensor, amsgrad: bool) -> dict[str, Entry]:
    """torch's, except that the moments of a 16-bit parameter are float32."""
    widens = param.dtype in ROUNDED and has_own_storage(local(param))
    dtype = torch.float32 if widens else param.dtype
    entries = {
        "step": Entry("step", torch.float32, ()),
        "exp_avg": Entry("mean", dtype),
        "exp_avg_sq": Entry("square", dtype),
    }
    return entries | {"max_exp_avg_sq": Entry("peak", dtype)} if amsgrad else entries


def fitted(state: State, entries: dict[str, Entry], param: Tensor) -> State:
    """A copy of `state` with each of the `entries`, where and as `param` now needs it."""
    device, result = local(param).device, dict(state)
    for key, (_, dtype, shape, otherwise) in entries.items():
        if key == "step" and not isinstance(count := state.get(key, 0), Tensor):
            # Other optimizers' checkpoints may hold a number.
            result[key] = torch.full((), count, dtype=dtype, device=device)
        elif key in state:
            tensor = checked_entry(state, key, param.shape if shape is None else shape)
            tensor = tensor.to(device, dtype if tensor.dtype is dtype else otherwise or dtype)
            result[key] = tensor.resolve_neg() if shape is None else tensor.contiguous()
        elif shape is None:
            result[key] = torch.zeros_like(param, dtype=dtype)
        else:
            result[key] = torch.zeros(shape, dtype=dtype, device=device)
    return result


def placed(state: State, param: Tensor) -> State:
    """`state` on the parameter's device, with its whole tensors cut as the parameter is."""

    def place(key: str, value: Any) -> Any:
        if is_dtensor(value) and sharding(value) != sharding(param):
            raise ValueError(
                f"its {key} is a shard for other ranks or placements. Save whole tensors "
                "(get_state_dict with full_state_dict=True), or use torch.distributed.checkpoint, "
                "to resume on another mesh"
            )
        if not isinstance(value, Tensor):
            return value
        whole = not is_dtensor(value) and key not in ("step", SECOND_MOMENT)
        if whole and is_dtensor(param) and value.shape == param.shape:
            value = cut_like(value, param)
        return value.to(local(param).device)

    return {key: place(key, value) for key, value in state.items()}


def hand_on(states: dict[Tensor, State], before: list[int], params: list[Tensor]) -> None:
    """Where one of `params` has taken another's place, give it the state of that one, whose id is
    in `before`. Frameworks swap parameters so, for DTensors too."""
    listed = set(map(id, params))
    gone = {id(param): param for param in states if id(param) not in listed}
    for was, param in zip(before, params, strict=True) if len(before) == len(params) else ():
        if was in gone and param not in states:
            states[param] = placed(states[gone[was]], param)
            del states[gone.pop(was)]


def size_in_bytes(entries: dict[str, Entry], param: Tensor) -> int:
    shapes = ((param.shape if e.shape is None else e.shape, e.dtype) for e in entries.values())
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)


def checked_entry(state: State, key: str, shape: tuple[int, ...]) -> Tensor:
    """`state[key]`, which must be a dense tensor of `shape`."""
    entry = state[key]
    if not isinstance(entry, Tensor) or entry.layout != torch.strided:
        fault = "is not a dense tensor"
    elif entry.shape != shape:
        fault = f"has shape {tuple(entry.shape)}, not {tuple(shape)}"
    else:
        check_memory(local(entry), f"its {key}", written=True)
        return entry
    raise ValueError(
        f"its {key} {fault}. Load a checkpoint of this model with these groups, "
        "or delete optimizer.state[parameter] to start afresh"
    )
