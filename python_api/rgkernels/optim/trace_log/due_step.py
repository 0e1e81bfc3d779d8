"""The two halves of a due step: copying the weights before the base moves them, and correcting."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rgkernels.core.correction import Correction, Layer, check_rank
from rgkernels.core.operands import COMPUTE_DTYPE, present
from rgkernels.core.random_bits import stream_key
from rgkernels.distributed.dtensor import is_dtensor, local
from rgkernels.distributed.gather import map_gathered
from rgkernels.ops.checks import check_memory, has_own_storage
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.trace_log import trace_log_correct
from rgkernels.optim.trace_log.supports import FROZEN, Support
from rgkernels.optim.trace_log.weights import Weight
from rgkernels.spectral.layers import Index

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ROUNDING_SEED = 0x7472_6163_656C_6F67  # the base's rounding must not share its random bits


class Snapshot(NamedTuple):
    """A weight before the base's step, and the ranks of those of its matrices to correct."""

    weight: Weight
    before: Tensor
    ranks: Mapping[Index, int]


def why_skipped(weight: Weight, support: Support, min_retained: int) -> str:
    """Why a matrix cannot be corrected, or nothing if it can."""
    param = weight.param
    if weight.is_frozen or support.reason == FROZEN:
        return "it is frozen"
    if support.rank is None:
        return f"its analysis failed: {support.reason}"
    if support.rank < min_retained:
        return f"its rank is below min_retained={min_retained}"
    if param.dtype not in COMPUTE_DTYPE:
        return f"it is {param.dtype}"
    if param.layout != torch.strided or not (has_own_storage(param) or is_dtensor(param)):
        return "it is sparse, or wraps other tensors"
    return ""


def snapshot(weight: Weight, ranks: Mapping[Index, int], room: Tensor | None) -> Snapshot:
    """The weight as it is now, copied to `room` if that fits.

    Whatever could fail in its correction fails here, before the base has stepped.
    """
    param = weight.param.detach()
    backend_on(param.device)
    check_memory(local(param), weight.name, written=True)
    check_rank(max(ranks.values()), param.shape[len(next(iter(ranks))) :], weight.name)
    if room is not None and _kind(room) == _kind(param):
        return Snapshot(weight, room.copy_(param), ranks)
    return Snapshot(weight, param.clone(memory_format=torch.contiguous_format), ranks)


def correct(
    snapshots: Sequence[Snapshot],
    step: int,
    rule: Correction,
    process_group: "ProcessGroup | None",
) -> list[dict[Index, Tensor]]:
    """Correct each weight, on whichever process owns it, and return each matrix's record."""
    tensors = [(one.before, one.weight.param.detach()) for one in snapshots]
    records_travel = process_group or any(is_dtensor(param) for _, param in tensors)

    def record_of(layer: Layer) -> Tensor:
        record = present(layer.record)
        return record.to("cpu", copy=True) if records_travel else record

    def work(numbers: Sequence[int], wholes: Sequence[Sequence[Tensor]]) -> list[Any]:
        owned = [
            _layers(snapshots[number], before, param, step)
            for number, (before, param) in zip(numbers, wholes, strict=True)
        ]
        trace_log_correct([layer for layers in owned for layer in layers.values()], rule)
        return [{index: record_of(layer) for index, layer in own.items()} for own in owned]

    return map_gathered(work, tensors, written=(1,), process_group=process_group)


def _layers(one: Snapshot, before: Tensor, param: Tensor, step: int) -> dict[Index, Layer]:
    """Views of the matrices of a whole weight, each with random bits of its own."""
    is_rounded, place = param.dtype.itemsize == 2, one.weight.place
    return {
        index: Layer(
            before[index] if index else before,
            rank,
            param[index] if index else param,
            stream_key(_ROUNDING_SEED + number, place, step) if is_rounded else 0,
        )
        for number, (index, rank) in enumerate(one.ranks.items())
    }


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, type(tensor)
