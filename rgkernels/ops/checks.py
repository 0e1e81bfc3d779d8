"""What a tensor must be before a back end sees it."""

import torch
from torch import Tensor

from rgkernels.operands import COMPUTE_DTYPE


def check_dense_float(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is sparse: convert it with .to_dense()")
    if tensor.dtype not in COMPUTE_DTYPE:
        raise TypeError(
            f"{name} is {tensor.dtype}: convert it to float32, float64, bfloat16 or float16"
        )
    if not has_own_storage(tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}: pass a plain tensor")


def has_own_storage(tensor: Tensor) -> bool:
    """False for a subclass that wraps other tensors: its pointer is not its data."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def dense(tensor: Tensor) -> Tensor:
    """`tensor` with its values in row-major memory, copied only if they are not there yet."""
    return tensor.detach().resolve_neg().contiguous()
