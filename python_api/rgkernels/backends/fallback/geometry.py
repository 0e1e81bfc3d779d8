"""The trace-log normal and the capped projection in plain torch.

The geometry is float64. That makes the Gram matrix safe at almost any rank, and puts it beyond the
reach of autocast and TF32. Only the eigensolver, and the look at its result, wait for a device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rgkernels.backends.fallback.rounding import store_rounded
from rgkernels.core.correction import GEOMETRY, PROJECTION, VANISHING, Correction, Layer, buckets
from rgkernels.core.operands import COMPUTE_DTYPE, present

Projection = Callable[[Sequence[Layer], Correction], None]

# Below this ratio to the largest, an eigenvalue of the Gram matrix has under seven good digits.
_GRAM_RESOLUTION = 1e-9


def trace_log_normals(layers: Sequence[Layer], rule: Correction) -> None:
    for layer in layers:
        weight, normal = layer.before.double(), present(layer.normal)
        if len(weight) < weight.shape[1]:
            weight, normal = weight.T, normal.T
        present(layer.record)[GEOMETRY] = _write_normal(normal, weight, layer.rank, rule)


def trace_log_project(layers: Sequence[Layer], rule: Correction) -> None:
    for layer in layers:
        param, normal, record = present(layer.param), present(layer.normal), present(layer.record)
        after = param.to(normal.dtype)
        g, w, step = (x.flatten().double() for x in (normal, layer.before, after - layer.before))
        drift, normal_sq, radial, step_sq = g @ step, g @ g, g @ w, step @ step
        decision = _decide(record[0], drift, normal_sq, step_sq, rule)
        record[PROJECTION] = torch.stack([drift, normal_sq, radial, step_sq, *decision])
        factor = decision[1].to(normal.dtype)
        corrected = torch.where(factor != 0, after + factor * normal, after)
        if param.dtype == normal.dtype:
            param.copy_(corrected)
        else:
            store_rounded(param, corrected, layer.key)


def trace_log_correct(layers: Sequence[Layer], rule: Correction) -> None:
    correct_in_stages(trace_log_project, layers, rule)


def correct_in_stages(project: Projection, layers: Sequence[Layer], rule: Correction) -> None:
    """The normals from torch and then a back end's `project`, in a bounded workspace."""
    for bucket in buckets(layers):
        bucket = [_with_normal(layer) for layer in bucket]
        trace_log_normals(bucket, rule)
        project(bucket, rule)


def _with_normal(layer: Layer) -> Layer:
    dtype = COMPUTE_DTYPE[layer.before.dtype]
    return replace(layer, normal=torch.empty_like(layer.before, dtype=dtype))


def _write_normal(normal: Tensor, weight: Tensor, rank: int, rule: Correction) -> Tensor:
    """Writes G for a tall float64 `weight`, and returns the geometry of its record."""
    gram = weight.T @ weight
    energy = gram.trace()
    if not 0 < (size := float(energy)) < math.inf:
        nothing = 0.0 if size == 0 else math.nan
        normal.fill_(nothing)
        return weight.new_tensor([math.nan, nothing, nothing])
    left, values, right = _leading_triples(weight, gram, rank)
    floored = values.clamp(min=values[0] * math.sqrt(rule.ridge_relative))
    gradient = left @ (right * (2 / rank / floored)).T
    unit: Tensor | int = len(weight)
    if rule.normalization == "weightwatcher":
        gradient.add_(weight, alpha=-2 / size)
        unit = energy / len(gram)
    normal.copy_(gradient)
    return torch.stack([(floored.square() / unit).log().mean(), values[-1], values[0]])


def _leading_triples(weight: Tensor, gram: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and V for the `rank` largest singular values, largest first."""
    eigenvalues, vectors = torch.linalg.eigh(gram)
    if eigenvalues[-rank] > _GRAM_RESOLUTION * eigenvalues[-1]:
        values, right = eigenvalues[-rank:].flip(0).sqrt(), vectors[:, -rank:].flip(1)
        return weight @ (right / values), values, right
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank], values[:rank], right[:rank].T


def _decide(
    coordinate: Tensor, drift: Tensor, normal_sq: Tensor, step_sq: Tensor, rule: Correction
) -> tuple[Tensor, Tensor, Tensor]:
    """A record's coefficient, factor and capped, as `decide` in csrc/common/trace_log.h."""
    excess = drift + rule.gamma * coordinate if rule.mode == "tracking" else drift
    coefficient = (excess.clamp(max=0) if rule.mode == "one_sided" else excess) / normal_sq
    usable = (normal_sq > VANISHING) & (coordinate + drift + normal_sq + step_sq).isfinite()
    coefficient = torch.where(usable, coefficient, 0)
    factor = -rule.correction_scale * coefficient
    limit = rule.max_correction_ratio * (step_sq / normal_sq).sqrt()  # NaN compares as no cap
    capped = factor.abs() > limit
    return coefficient, torch.where(capped, limit.copysign(factor), factor), capped.double()
