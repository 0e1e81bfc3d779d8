"""The trace-log normal as a function, and the correction of a list of layers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rgkernels.core.correction import DEFAULT_RIDGE, Correction, Layer, Record, buckets, check_rank
from rgkernels.core.operands import COMPUTE_DTYPE, present
from rgkernels.ops.checks import check_dense_float, dense, public_op
from rgkernels.ops.dispatch import backend_on


class TraceLogNormal(NamedTuple):
    """A weight's trace-log coordinate, and its gradient."""

    normal: Tensor  # G, with the weight's shape, in float32 or float64
    coordinate: Tensor  # T, a float64 scalar


@public_op
def trace_log_normal(
    weight: Tensor,
    rank: int,
    *,
    normalization: str = "weightwatcher",
    ridge_relative: float = DEFAULT_RIDGE,
) -> TraceLogNormal:
    """T = mean log(M s_i^2 / |W|^2), and its gradient G = (2/m) sum u_i v_i^T / s_i - 2 W / |W|^2.

    W is taken as N x M with N >= M, and i runs over its m largest singular triples (s_i, u_i, v_i).
    A weight of zeros has G = 0 and T = NaN; one that is not finite has NaN for both.

    Args:
        weight: W. A convolution is flattened to (len(weight), -1). It is left untouched.
        rank: m, from 1 to M.
        normalization: `"raw"` takes T = mean log(s_i^2 / N), and G without its last term.
        ridge_relative: each s_i is floored at s_1 sqrt(ridge_relative).
    """
    check_dense_float(weight, "weight")
    rank = check_rank(rank, weight.shape, "weight")
    rule = Correction(normalization=normalization, ridge_relative=ridge_relative).checked()
    matrix = _matrix(weight)
    normal = torch.empty_like(matrix, dtype=COMPUTE_DTYPE[matrix.dtype])
    (record,) = _new_records(1, matrix.device)
    layer = Layer(matrix, rank, normal=normal, record=record)
    backend_on(matrix.device).trace_log_normals([layer], rule)
    return TraceLogNormal(normal.view(weight.shape).to(weight.device), record[0])


@torch.no_grad()
def trace_log_correct(layers: Sequence[Layer], rule: Correction) -> None:
    """Correct each checked layer's `param`, and give the layer its `record`.

    The tensors have the parameter's shape, with any strides and on any devices.
    """
    direct: dict[torch.device, list[Layer]] = defaultdict(list)
    copied: dict[torch.device, list[Layer]] = defaultdict(list)
    for layer in layers:
        param = present(layer.param)
        in_place = param.is_contiguous() and layer.before.is_contiguous() and not param.is_mps
        (direct if in_place else copied)[param.device].append(layer)
    for local in direct.values():
        _correct_matrices(local, rule)
    for local in copied.values():
        for bucket in buckets(local):
            for layer, copy in zip(bucket, _correct_matrices(bucket, rule), strict=True):
                param = present(layer.param)
                param.copy_(present(copy.param).view(param.shape))


def _correct_matrices(layers: Sequence[Layer], rule: Correction) -> list[Layer]:
    """Corrects one device's layers as contiguous matrices, and returns those."""
    matrices = [
        Layer(_matrix(layer.before), layer.rank, _matrix(present(layer.param)), layer.key)
        for layer in layers
    ]
    device = matrices[0].before.device
    records = _new_records(len(layers), device)
    for layer, matrix, record in zip(layers, matrices, records, strict=True):
        layer.record = matrix.record = record
    backend_on(device).trace_log_correct(matrices, rule)
    return matrices


def _matrix(weight: Tensor) -> Tensor:
    """`weight` as a contiguous matrix, on a device that has float64."""
    return dense(weight.cpu() if weight.is_mps else weight).flatten(1)


def _new_records(count: int, device: torch.device) -> Sequence[Tensor]:
    return torch.zeros(count, len(Record._fields), dtype=torch.float64, device=device).unbind()
