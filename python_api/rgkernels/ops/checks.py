"""What a tensor must be before a back end sees it."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rgkernels.core.operands import COMPUTE_DTYPE

Function = TypeVar("Function", bound=Callable[..., Any])


def check_dense_float(tensor: Tensor, name: str, written: bool = False) -> None:
    check_dense(tensor, name, written)
    if tensor.dtype not in COMPUTE_DTYPE:
        raise TypeError(
            f"{name} is {tensor.dtype}: convert it to float32, float64, bfloat16 or float16"
        )


def check_dense(tensor: Tensor, name: str, written: bool = False) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor: pass its .unbind()")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is sparse: convert it with .to_dense()")
    if not has_own_storage(tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}: pass a plain tensor")
    check_memory(tensor, name, written)


def check_memory(tensor: Tensor, name: str, written: bool = False) -> None:
    """Raise unless the storage holds each entry, in a place of its own if it is to be `written`."""
    if not has_own_storage(tensor) or not (span := tensor.numel()):
        return
    if not tensor.is_contiguous():
        span = 1
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            if written and size > 1 and not stride:
                raise RuntimeError(f"{name} is an expanded view: replace it with a clone()")
            span += (size - 1) * stride
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * tensor.itemsize:
        raise RuntimeError(f"the storage of {name} was freed or shrunk: restore it first")


def has_own_storage(tensor: Tensor) -> bool:
    """False for a subclass that wraps other tensors: its pointer is not its data."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def dense(tensor: Tensor) -> Tensor:
    """`tensor` with its values in row-major memory, copied only if they are not there yet."""
    if tensor._is_zerotensor():  # autograd's lazy zeros, which have no memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.requires_grad:
        tensor = tensor.detach()
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def public_op(function: Function) -> Function:
    """Runs with no autograd history, and as a graph break: torch.compile cannot follow pointers."""

    def eager(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(False):  # at half the cost of no_grad
            return function(*args, **kwargs)

    uncompiled = torch._disable_dynamo(eager)  # whose first call imports the compiler, in a second

    @wraps(function)
    def op(*args: Any, **kwargs: Any) -> Any:
        return (uncompiled if "torch._dynamo" in sys.modules else eager)(*args, **kwargs)

    return cast(Function, op)
