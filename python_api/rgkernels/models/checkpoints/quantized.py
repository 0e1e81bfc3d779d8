"""The true weights of layers that are stored in 8 bits beside their scales."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from rgkernels.models.checkpoints.stored import StoredTensor

# What follows a weight's name in that of its multiplier: compressed-tensors and FBGEMM, DeepSeek,
# quanto, and bitsandbytes, whose scale is each row's largest magnitude.
_SCALES = {"_scale": 1, "_scale_inv": 1, "._scale": 1, ".SCB": 1 / 127}
_ZERO_POINT = "_zero_point"
# Other spellings of a weight and its scale, and those that `_SCALES` knows.
_SPELLINGS = {".weight._data": ".weight", ".scale_weight": ".weight_scale", ".SCB": ".weight.SCB"}
_PACKED = re.compile(r"(^|\.)(qweight|weight_packed|W_q)$|_blocks$")
_BESIDE_A_WEIGHT = re.compile(r"scale|zero|absmax|quant_|SCB")


def dequantized(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The floating-point tensors, with each quantized weight in the place of it and its scales.

    A weight that cannot be restored stays, as `unreadable`. Integer buffers are dropped.
    """
    tensors = {_respelled(name): tensor for name, tensor in tensors.items()}
    extras = defaultdict(list)  # by module
    for name in tensors:
        module, attribute = _split(name)
        if _BESIDE_A_WEIGHT.search(attribute):
            extras[module].append(name)
    weights = {
        name: _restored(name, tensors, extras[_split(name)[0]])
        for name in tensors
        if name not in extras[_split(name)[0]] and _is_quantized(name, tensors)
    }
    spent = {extra for name in weights for extra in extras[_split(name)[0]]}
    return {
        name: weights.get(name, tensor)
        for name, tensor in tensors.items()
        if name in weights or (name not in spent and _is_inexact(tensor.dtype))
    }


def _respelled(name: str) -> str:
    for theirs, ours in _SPELLINGS.items():
        if name.endswith(theirs):
            return name.removesuffix(theirs) + ours
    return name


def _split(name: str) -> tuple[str, str]:
    """The module's name and the attribute's, which some libraries extend after `weight.`."""
    module, weight, rest = f".{name}".partition(".weight.")
    return (module, weight + rest) if weight else f".{name}".rpartition(".")[::2]


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_quantized(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    shape, dtype, *_ = tensors[name]
    if len(shape) < 2 or dtype == torch.bool:
        return False
    if _PACKED.search(name) and not _is_inexact(dtype):
        return True
    if _is_inexact(dtype):
        return dtype.itemsize == 1
    return _split(name)[1] == "weight" or any(name + suffix in tensors for suffix in _SCALES)


def _restored(name: str, tensors: Mapping[str, StoredTensor], extras: list[str]) -> StoredTensor:
    weight = tensors[name]
    if _PACKED.search(name) or not (weight.dtype == torch.int8 or weight.dtype.is_floating_point):
        return weight._replace(unreadable="it is quantized and packed, as by GPTQ, AWQ or NF4")
    suffix = next((suffix for suffix in _SCALES if name + suffix in tensors), None)
    if suffix is None:
        if weight.dtype.is_floating_point and not extras:  # it was only cast to float8
            return StoredTensor(weight.shape, torch.float32, lambda: weight.read().float())
        return weight._replace(unreadable=f"it is {weight.dtype}, with no scale of a known name")
    scale, zero_point = tensors[name + suffix], tensors.get(name + _ZERO_POINT)
    blocks = _blocks(weight.shape, scale.shape)
    if (
        blocks is None
        or not scale.dtype.is_floating_point
        or (zero_point and zero_point.shape != scale.shape)
        or f"{name}_g_idx" in tensors  # its groups are not neighbours
    ):
        return weight._replace(unreadable=f"it is {weight.dtype}, with scales in an unknown layout")
    read = partial(_read, weight, scale, zero_point, blocks, _SCALES[suffix])
    return StoredTensor(weight.shape, torch.float32, read)


def _blocks(shape: tuple[int, ...], counts: tuple[int, ...]) -> list[int] | None:
    """The sides of the block that each scale serves, if the shapes leave no doubt of them.

    A side is a whole dimension or a power of two, and the last block may overhang the edge.
    """
    if len(counts) > len(shape) or 0 in (*shape, *counts):
        return None
    sides, in_doubt = [], False
    for size, count in zip(shape, counts + (1,) * len(shape), strict=False):
        side = size if count == 1 else 1 << (math.ceil(size / count) - 1).bit_length()
        if math.ceil(size / side) != count:
            return None
        sides.append(side)
        in_doubt |= size % side > 0 and size % count == 0  # equal blocks would fit too
    is_square = len(counts) > 1 and sides[-1] == sides[-2]
    return None if in_doubt and not is_square else sides


def _read(
    weight: StoredTensor,
    scale: StoredTensor,
    zero_point: StoredTensor | None,
    blocks: list[int],
    unit: float,
) -> Tensor:
    def spread(stored: StoredTensor) -> Tensor:
        values = stored.read().float().view(stored.shape + (1,) * (len(blocks) - len(stored.shape)))
        for dim, (size, side) in enumerate(zip(weight.shape, blocks, strict=True)):
            if 1 < side < size:
                values = values.repeat_interleave(side, dim).narrow(dim, 0, size)
        return values

    values = weight.read().float()
    if zero_point:
        values -= spread(zero_point)
    return values.mul_(spread(scale) * unit)
