"""The two halves of a due step: copying the weights before the base moves them, and correcting."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rgkernels.backends.fallback.rounding import stream_key
from rgkernels.core.correction import Correction, Layer, check_rank
from rgkernels.core.operands import COMPUTE_DTYPE, present
from rgkernels.distributed.dtensor import is_dtensor, local
from rgkernels.distributed.gather import map_gathered
from rgkernels.ops.checks import check_memory, has_own_storage
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.trace_log import trace_log_correct
from rgkernels.optim.trace_log.records import Support

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ROUNDING_SEED = 0x7472_6163_656C_6F67  # the base's rounding must not share its random bits


def why_skipped(param: Tensor, support: Support, min_retained: int) -> str:
    """Why the layer cannot be corrected, or nothing if it can."""
    if support.rank is None:
        return f"its analysis failed: {support.reason}"
    if support.rank < min_retained:
        return f"its rank is below min_retained={min_retained}"
    if param.dtype not in COMPUTE_DTYPE:
        return f"it is {param.dtype}"
    if param.layout != torch.strided or not (has_own_storage(param) or is_dtensor(param)):
        return "it is sparse, or wraps other tensors"
    return "" if param.requires_grad or param.grad is not None else "it is frozen"


def layer_before(
    param: Tensor, name: str, support: Support, place: int, step: int, room: Tensor | None
) -> Layer:
    """The layer as it is now, copied to `room` if that fits.

    Whatever could fail in its correction fails here, before the base has stepped.
    """
    backend_on(param.device)
    check_memory(local(param), name, written=True)
    rank = check_rank(support.rank or 0, param.shape, name)
    weight = param.detach()
    if room is not None and _kind(room) == _kind(weight):
        before = room.copy_(weight)
    else:
        before = weight.clone(memory_format=torch.contiguous_format)
    key = stream_key(_ROUNDING_SEED, place, step) if param.dtype.itemsize == 2 else 0
    return Layer(before, rank, param, key)


def correct_layers(
    layers: Sequence[Layer], rule: Correction, process_group: "ProcessGroup | None"
) -> list[Tensor]:
    """Correct each layer, on whichever process owns it, and return the records."""
    tensors = [(layer.before, present(layer.param).detach()) for layer in layers]
    records_travel = process_group or any(is_dtensor(param) for _, param in tensors)

    def correct(numbers: Sequence[int], wholes: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        owned = [
            Layer(before, layers[number].rank, param, layers[number].key)
            for number, (before, param) in zip(numbers, wholes, strict=True)
        ]
        trace_log_correct(owned, rule)
        records = [present(layer.record) for layer in owned]
        return [record.to("cpu", copy=True) for record in records] if records_travel else records

    return map_gathered(correct, tensors, written=(1,), process_group=process_group)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
