"""Signs, the EF21 compressor and one-bit packing in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rgkernels.core.random_bits import random_bits


def sign_(x: Tensor) -> Tensor:
    """sign(x) in place, but NaN where `x` is not finite: torch's own sign would hide that."""
    return torch.add(x.sign(), x, alpha=0, out=x)


def compress_(stack: Tensor) -> Tensor:
    """C(Y) = mean|Y| sign(Y) for each matrix, in place."""
    scale = stack.abs().mean((1, 2), keepdim=True)
    return stack.sign_().mul_(scale + scale * 0)  # an infinite scale becomes NaN


def ef21_update(estimators: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for estimator, target in zip(estimators, targets, strict=True):
        estimator += compress_((target - estimator).to(estimator.dtype))


def pack_signs(
    sources: Sequence[Tensor],
    bits: Sequence[Tensor],
    scales: Sequence[Tensor],
    keys: Sequence[int],
) -> None:
    for source, packed, scale, key in zip(sources, bits, scales, keys, strict=True):
        scale.copy_(source.abs().mean(dtype=scale.dtype))
        _pack(source, packed, key)


def unpack_signs(
    bits: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    for packed, scale, target in zip(bits, scales, targets, strict=True):
        target.copy_(_unpack(packed, scale)[: len(target)])


def vote_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], bits: Sequence[Tensor], keys: Sequence[int]
) -> None:
    for rows, weights, packed, key in zip(ballots, scales, bits, keys, strict=True):
        _pack(_tally(rows, (weights != 0).float()), packed, key)


def add_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    for rows, weights, target in zip(ballots, scales, targets, strict=True):
        target += _tally(rows, weights / len(rows))[: len(target)]


def _pack(source: Tensor, packed: Tensor, key: int) -> None:
    coin = random_bits(key, 0, len(source), source.device) < 0
    plus = torch.where(source == 0, coin, source > 0).to(torch.uint8)
    octets = torch.nn.functional.pad(plus, (0, -len(source) % 8)).view(-1, 8)
    torch.sum(octets << _bit_places(source.device), 1, dtype=torch.uint8, out=packed)


def _unpack(packed: Tensor, scale: Tensor) -> Tensor:
    plus = (packed.unsqueeze(1) >> _bit_places(packed.device) & 1).flatten()
    return torch.where(plus.bool(), scale, -scale)


def _tally(rows: Tensor, weights: Tensor) -> Tensor:
    """The sum of each row's signs times its weight, a row at a time to save memory."""
    total = _unpack(rows[0], weights[0])
    for row, weight in zip(rows[1:], weights[1:], strict=True):
        total += _unpack(row, weight)
    return total


def _bit_places(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
