"""Stochastic rounding, bit for bit that of csrc/common/random.h."""

import torch
from torch import Tensor

from rgkernels.core.random_bits import random_bits

_HALF_TINY = torch.finfo(torch.float16).tiny


def store_rounded(target: Tensor, value: Tensor, key: int | Tensor, first: int = 0) -> None:
    """Write float32 `value` to 16-bit `target`, rounding up or down so that the mean is exact."""
    dropped = 16 if target.dtype == torch.bfloat16 else 13
    noise = random_bits(key, first, value.numel(), value.device).view(value.shape)
    noise = noise.bitwise_right_shift_(32 - dropped).bitwise_and_((1 << dropped) - 1)
    lifted = value
    if target.dtype == torch.float16:
        # Subnormals share the spacing of the lowest normal binade, so they are rounded there.
        lift = (value.abs() < _HALF_TINY).to(value.dtype).mul_(_HALF_TINY).copysign_(value)
        lifted = value + lift
    rounded = noise.add_(lifted.view(torch.int32)).bitwise_and_(-1 << dropped).view(torch.float32)
    if target.dtype == torch.float16:
        rounded -= lift
    target.copy_(torch.where(value.isnan(), value, rounded))
