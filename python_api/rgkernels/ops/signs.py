"""One-bit packing and the EF21 update as functions."""

from itertools import count
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rgkernels.core.operands import COMPUTE_DTYPE
from rgkernels.core.random_bits import stream_key
from rgkernels.ops.checks import check_dense, check_dense_float, dense, public_op
from rgkernels.ops.dispatch import backend_on

_unseeded_calls = count()


class PackedSigns(NamedTuple):
    """A tensor at one bit an entry."""

    bits: Tensor  # uint8; entry i is bit i % 8 of byte i // 8, set for plus
    scale: Tensor  # mean|x|: 0 if x was all zeros, and not finite if x was not
    shape: torch.Size


@public_op
def pack_signs(x: Tensor, *, seed: int | None = None) -> PackedSigns:
    """The signs of `x`, eight to a byte, with its mean magnitude.

    One bit cannot say 0, so an exact zero gets a sign hashed from `seed` and its position. With no
    `seed`, each call on each rank hashes anew, so that the same zeros do not lean one way.
    """
    check_dense_float(x, "x")
    bits = torch.empty((x.numel() + 7) // 8, dtype=torch.uint8, device=x.device)
    scale = torch.zeros((), dtype=COMPUTE_DTYPE[x.dtype], device=x.device)
    if x.numel():
        key = _fresh_key() if seed is None else stream_key(seed, 0, 0)
        backend_on(x.device).pack_signs([dense(x).view(-1)], [bits], [scale], [key])
    return PackedSigns(bits, scale, x.shape)


def _fresh_key() -> int:
    """It follows `torch.manual_seed`, without drawing from any generator."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return stream_key(torch.initial_seed(), rank, next(_unseeded_calls))


@public_op
def unpack_signs(packed: PackedSigns, *, scaled: bool = False) -> Tensor:
    """The signs as +-1, or with `scaled` as C(x) = mean|x| sign(x), in the scale's dtype.

    A tensor that was all zeros comes back as zeros, and one that was not finite as NaN.
    """
    bits, scale, shape = packed
    check_dense(bits, "bits")
    check_dense_float(scale, "scale")
    out = torch.empty(shape, dtype=COMPUTE_DTYPE[scale.dtype], device=bits.device)
    size = (out.numel() + 7) // 8
    if bits.dtype != torch.uint8 or bits.shape != (size,):
        raise ValueError(
            f"shape {tuple(shape)} needs {size} bytes of uint8, "
            f"but bits is {tuple(bits.shape)} of {bits.dtype}"
        )
    scale = scale.reshape(()).to(out)
    scale = torch.add(scale if scaled else scale.sign(), scale, alpha=0)  # NaN unless finite
    if size:
        backend_on(bits.device).unpack_signs([dense(bits)], [scale], [out.view(-1)])
    return out


@public_op
def ef21_update(estimator: Tensor, target: Tensor) -> Tensor:
    """E <- E + mean|Y - E| sign(Y - E), in place, with one mean over the whole tensor.

    Each call shrinks |Y - E|, and needs one bit an entry and one scale to be sent.

    Args:
        estimator: E, in float32 or float64. It is returned.
        target: Y, of the same shape and on the same device.
    """
    check_dense_float(estimator, "estimator", written=True)
    check_dense_float(target, "target")
    if estimator.dtype != COMPUTE_DTYPE[estimator.dtype]:
        raise TypeError(f"estimator is {estimator.dtype}, which loses small steps: use float32")
    if (estimator.shape, estimator.device) != (target.shape, target.device):
        raise ValueError(
            f"estimator is {tuple(estimator.shape)} on {estimator.device}, "
            f"but target is {tuple(target.shape)} on {target.device}"
        )
    if estimator.numel():
        work = dense(estimator)
        if COMPUTE_DTYPE[target.dtype] != work.dtype:
            target = target.to(work.dtype)
        backend_on(work.device).ef21_update([work.view(1, 1, -1)], [dense(target).view(1, 1, -1)])
        if work.data_ptr() != estimator.data_ptr():
            estimator.copy_(work)
    return estimator
