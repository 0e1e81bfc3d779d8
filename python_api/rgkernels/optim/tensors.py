"""What a step requires of its tensors.

Our kernels, like torch's fused AdamW, read and write through raw pointers, so whatever passes
here must have memory behind each of its entries.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rgkernels.core.operands import COMPUTE_DTYPE, Slot
from rgkernels.ops.checks import check_memory, has_own_storage


def with_memory(grad: Tensor, param: Tensor) -> Tensor:
    """`grad`, or real zeros in place of autograd's, which can have no memory behind them."""
    return torch.zeros_like(param) if grad._is_zerotensor() else grad


def check_gradient(param: Tensor, grad: Tensor) -> None:
    """Raise unless `grad` can move `param`."""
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


def check_matrix(param: Tensor, grad: Tensor) -> None:
    """`check_gradient`, and what the matrix kernels need besides."""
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
    check_gradient(param, grad)


def find_shared(slots: Sequence[Slot]) -> Slot | None:
    """A slot whose parameter starts at the same address as an earlier one's, if any does."""
    if len({slot.param.data_ptr() for slot in slots}) < len(slots):
        first: dict[tuple[torch.device, int], Slot] = {}
        for slot in slots:
            address = slot.param.data_ptr()
            if address and first.setdefault((slot.param.device, address), slot) is not slot:
                return slot
    return None


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether `tensor` is contiguous in some order of its dimensions."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
