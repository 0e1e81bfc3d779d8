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
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} was freed: restore it first")


def has_own_storage(tensor: Tensor) -> bool:
    """False for a subclass that wraps other tensors: its pointer is not its data."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def dense(tensor: Tensor) -> Tensor:
    """`tensor` with its values in row-major memory, copied only if they are not there yet."""
    if tensor._is_zerotensor():  # autograd's lazy zeros, which have no memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach().resolve_neg().contiguous()
