"""What a step requires of its tensors.

Our kernels, like torch's fused AdamW, read and write through raw pointers, so whatever passes
here must have memory behind each of its entries.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.operands import COMPUTE_DTYPE, FUSED, SECOND_MOMENT, Slot, SlotError
from rgkernels.distributed.dtensor import check_cuts, is_dtensor, local, sharding
from rgkernels.ops.checks import check_memory, has_own_storage
from rgkernels.optim.hyperparameters import Group, names_of
from rgkernels.optim.state import Method, State

_RESERVED = {"momentum_buffer", "exact_residual", SECOND_MOMENT, "step"}


def check_method(method: Method, declared_buffers: object) -> None:
    """Raise unless what a class declares can be stepped."""
    if method.stages not in FUSED:
        raise TypeError(
            f"The kernels do not implement {method.stages}: define direction() in {method.name}"
        )
    if method.family not in ("lmo", "sign"):
        raise TypeError(
            f'The family of {method.name} must be "lmo" or "sign", not {method.family!r}'
        )
    if isinstance(declared_buffers, str) or _RESERVED.intersection(method.buffers):
        raise TypeError(
            f"The buffers of {method.name} must be a tuple of names other than "
            f"{sorted(_RESERVED)}, not {declared_buffers!r}"
        )


@contextmanager
def blaming(groups: Sequence[Group], index: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise blame(error, groups, index) from None


def blame(error: Exception, groups: Sequence[Group], index: int) -> Exception:
    """`error`, saying that it is about the optimizer's parameter number `index`."""
    places = [(n, g, at) for n, g in enumerate(groups) for at in range(len(g["params"]))]
    number, group, position = places[index]
    names, shape = names_of(group), tuple(group["params"][position].shape)
    name = repr(names[position]) if names else f"{position} of group {number}"
    kind = group["method"] if group["use_muon"] else "AdamW"
    return type(error)(f"{kind} cannot take parameter {name}, of shape {shape}: {error}.")


def checked_gradient(param: Tensor, grad: Any, is_matrix: bool) -> Tensor:
    """`grad` with its values in memory, sharded as `param` is. Raises unless it can move that."""
    if grad._is_zerotensor():  # autograd's zeros have no memory behind them
        grad = torch.zeros_like(param)
    if is_dtensor(param):
        if is_matrix:
            check_cuts(param)
        if sharding(grad) != sharding(param):  # tensor parallelism leaves partial sums
            grad = grad.redistribute(*sharding(param))
    (_check_matrix if is_matrix else _check_gradient)(local(param), local(grad))
    if param.is_neg():
        raise RuntimeError("it is a lazily negated view: replace it with its resolve_neg()")
    resolved: Tensor = grad.resolve_neg().resolve_conj()
    return resolved


def _check_gradient(param: Tensor, grad: Tensor) -> None:
    if param.layout != torch.strided or grad.layout != torch.strided:
        raise RuntimeError(
            "Muon does not support sparse gradients or parameters: build the layer with "
            "sparse=False, or give it to torch.optim.SparseAdam"
        )
    if param.dtype.to_real() not in COMPUTE_DTYPE or grad.dtype.to_real() not in COMPUTE_DTYPE:
        raise RuntimeError(
            f"it is {param.dtype} with a {grad.dtype} gradient; "
            "use float32, float64, bfloat16 or float16"
        )
    if (grad.shape, grad.device) != (param.shape, param.device):
        raise RuntimeError(
            f"its gradient is {tuple(grad.shape)} on {grad.device} while it is on {param.device}; "
            "call zero_grad() after replacing a parameter's data"
        )
    check_memory(param, "its data", written=True)
    check_memory(grad, "its gradient")


def _check_matrix(param: Tensor, grad: Tensor) -> None:
    """`_check_gradient`, and what the matrix kernels need besides."""
    if param.is_complex() or grad.is_complex():
        raise RuntimeError(
            "Muon does not support complex parameters: put it in a group with use_muon=False"
        )
    for tensor in (param, grad):
        if not has_own_storage(tensor):
            raise RuntimeError(
                f"a {type(tensor).__name__} wraps other tensors: convert it to a plain tensor, "
                "or put it in a group with use_muon=False"
            )
    _check_gradient(param, grad)


def refuse_shared(slots: Sequence[Slot]) -> None:
    """Raise if two of a back end's threads would write one matrix."""
    if len({slot.param.data_ptr() for slot in slots}) < len(slots):
        first: dict[tuple[torch.device, int], Slot] = {}
        for slot in slots:
            address = slot.param.data_ptr()
            if address and first.setdefault((slot.param.device, address), slot) is not slot:
                raise SlotError(
                    slot.index,
                    "it shares its memory with another parameter. Tie weights by giving both "
                    "layers the same Parameter",
                )


def report_no_gradients(model: torch.nn.Module | None) -> None:
    """For a first step that found none. `model` is the one that the optimizer was built from."""
    named = () if model is None else model.named_parameters()
    if strangers := [name for name, param in named if param.grad is not None]:
        raise RuntimeError(
            "The model has gradients only on parameters that this optimizer lacks, such as "
            f"{strangers[0]!r}: build it after PEFT or FSDP has changed the model. With Hugging "
            "Face's trainers, for_trainer() does so."
        )
    warnings.warn(
        "This step found no gradient on any parameter, so it trained nothing. If adapters were "
        "added or the model was wrapped since the optimizer was built, build it afterwards.",
        stacklevel=2,
    )


def refuse_new_state_in_a_graph(old: Mapping[Tensor, State], new: Mapping[Tensor, State]) -> None:
    for param, state in new.items():
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            before = old.get(param, {})
            if any(value is not before.get(key) for key, value in state.items()):
                raise RuntimeError(
                    "Take one step() before capturing a CUDA graph: this one creates the "
                    "optimizer's state, which each replay would reset"
                )


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether `tensor` is contiguous in some order of its dimensions."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
