"""Counter-based random bits and stochastic rounding, bit for bit those of csrc/common/random.h."""

from typing import TypeVar

import torch
from torch import Tensor

Bits = TypeVar("Bits", int, Tensor)

_MASK = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # lowbias32, from Chris Wellons's hash prospector
_HALF_TINY = torch.finfo(torch.float16).tiny


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


def _mix(word: Bits) -> Bits:
    """Hash the low 32 bits of an int or an int64 tensor."""
    word = word & _MASK
    word = (word ^ word >> 16) * _signed(_MULTIPLIERS[0]) & _MASK
    word = (word ^ word >> 15) * _signed(_MULTIPLIERS[1]) & _MASK
    return word ^ word >> 16


def stream_key(seed: int, index: int, step: Bits) -> Bits:
    """The 32-bit key of parameter `index`'s random bits at `step`."""
    return _mix(_mix(_mix(_mix(seed >> 32) ^ seed) + index) + step)


def random_bits(key: int | Tensor, first: int, count: int, device: torch.device) -> Tensor:
    """32 random bits, as int32, for each position from `first`. The lowest 16 are weak."""
    offset = (first * _GOLDEN + key) & _MASK
    word = torch.arange(count, dtype=torch.int32, device=device).mul_(_signed(_GOLDEN))
    word += offset.int() if isinstance(offset, Tensor) else _signed(offset)
    for shift, multiplier in zip((16, 15), _MULTIPLIERS, strict=True):
        word ^= (word >> shift).bitwise_and_(_MASK >> shift)
        word *= _signed(multiplier)
    return word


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
