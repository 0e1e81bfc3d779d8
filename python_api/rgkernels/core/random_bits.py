"""Counter-based random bits, bit for bit those of csrc/common/random.h."""

from typing import TypeVar

import torch
from torch import Tensor

Bits = TypeVar("Bits", int, Tensor)

_MASK = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # lowbias32, from Chris Wellons's hash prospector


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
