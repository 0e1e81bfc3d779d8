"""The polar step in plain torch: it stacks and normalises matrices for the library engine."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rgkernels.backends import Engine, library
from rgkernels.backends.fallback.engine_rule import engines
from rgkernels.backends.float16 import UNIT, floor_of, iterate_in_range
from rgkernels.core.buckets import grouped
from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import COMPUTE_DTYPE
from rgkernels.core.plans import Plan

# On a CPU, stacked products help small matrices only.
_MAX_STACKED_ENTRIES = 1 << 19
# Between these, the squares of a matrix's entries add up in float32 with no care.
_SAFE_NORMS = 1e-12, 1e18
# The share is just above that of a Gaussian matrix at the largest aspect ratio for bfloat16.
_FEW_VALUES, _MOST_OF_A_ROW = 8, 0.95


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    with without_autocast(sources[0].device):
        for stack, outputs in stacked(sources, targets):
            (engine,) = engines([stack], iteration)
            result = _polar(stack, stack if len(outputs) > 1 else outputs[0], engine, iteration)
            torch._foreach_copy_(outputs, result.split([len(output) for output in outputs]))


def stacked(
    sources: Sequence[Tensor], targets: Sequence[Tensor]
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """The sources of each shape and dtype as one stack, and their targets."""
    pairs = zip(sources, targets, strict=True)
    for alike in grouped(pairs, lambda pair: (pair[0].shape[1:], pair[0].dtype)):
        inputs, outputs = zip(*alike, strict=True)
        if inputs[0].is_cpu and inputs[0].shape[1:].numel() > _MAX_STACKED_ENTRIES:
            for source, target in alike:
                yield from ((x, [y]) for x, y in zip(source.split(1), target.split(1), strict=True))
        else:
            yield torch.cat(inputs) if len(inputs) > 1 else inputs[0], list(outputs)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


def narrowed(stack: Tensor, iteration: Iteration) -> tuple[Tensor, Tensor]:
    """Float32 matrices as the float16 engines take them, not yet rounded, and what each owes."""
    scaled, norm, peak = _measured(stack)
    # A quotient, since neither `eps` nor the norm itself need be in float32's range.
    level = 1 / (iteration.eps / peak / norm).nan_to_num_(1.0, torch.inf).clamp_(min=1)
    stored = level.clamp(min=floor_of(iteration))
    gain = stored * (UNIT / iteration.margin) / norm.clamp_(min=torch.finfo(norm.dtype).tiny ** 0.5)
    return scaled * gain, level.div_(stored).flatten()


def unit_norm(
    stack: Tensor, eps: float = 0.0, margin: float = 1.0, out: Tensor | None = None
) -> Tensor:
    """Y / (margin max(|Y|, eps)) for each matrix, with no overflow or underflow in the norm."""
    scaled, norm, peak = _measured(stack)
    norm.clamp_(min=eps / peak).clamp_(min=torch.finfo(norm.dtype).tiny)
    return torch.div(scaled, norm * margin, out=out)


def _measured(stack: Tensor) -> tuple[Tensor, Tensor, Any]:
    """The matrices over powers of two, which round nothing; the norms of those; and the powers."""
    if stack.is_cpu and _are_safe(norm := _norm(stack)):  # where looking waits for nothing
        return stack, norm, 1.0
    peak = torch.linalg.vector_norm(stack, torch.inf, dim=(1, 2), keepdim=True)
    peak = peak.log2_().floor_().sub_(1).exp2_().clamp_(min=torch.finfo(stack.dtype).tiny)
    scaled = stack / peak
    return scaled, _norm(scaled), peak


def _norm(stack: Tensor) -> Tensor:
    # Row by row, since one long float32 sum loses digits.
    rows = torch.linalg.vector_norm(stack, dim=2, keepdim=True)
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _are_safe(norms: Tensor) -> bool:
    return all(_SAFE_NORMS[0] < norm < _SAFE_NORMS[1] for norm in norms.flatten().tolist())


def _polar(stack: Tensor, spent: Tensor, engine: Engine, iteration: Iteration) -> Tensor:
    """`spent` may be overwritten, which spares a CPU the page faults of a fresh tensor."""
    stack = stack.to(COMPUTE_DTYPE[stack.dtype])
    if engine.name == "svd":
        return _exact(stack)
    if engine.name == "float16":
        return _in_float16(stack, engine.plan, iteration)
    out = spent if spent.dtype == stack.dtype and spent.is_contiguous() else None
    x = unit_norm(stack, iteration.eps, iteration.margin, out)
    if engine.name == "bfloat16":
        return _in_bfloat16(x, engine.plan, iteration)
    return _iterated(x, engine.plan)


def _iterated(x: Tensor, plan: Plan) -> Tensor:
    return library.iterate([x], [torch.empty_like(x)], plan)[0][0]


def _in_bfloat16(x: Tensor, plan: Plan, iteration: Iteration) -> Tensor:
    narrow, found = x.bfloat16(), []
    (result,), _ = library.iterate(
        [narrow],
        [torch.empty_like(narrow)],
        plan,
        inspect=lambda gram: found.append(_rounds_coherently(gram)),
    )
    if not found or not (coherent := found[0]).any():
        return result
    (precise,) = engines([x], iteration._replace(precision="float32"))
    return result.float().index_put_((coherent,), _iterated(x[coherent], precise.plan))


def _rounds_coherently(gram: Tensor) -> Tensor:
    """Whether a few distinct values make up the heaviest row of each Gram matrix.

    bfloat16 is accurate enough only because its errors average out. Those of equal entries, or of
    a few large ones, do not: on a constant matrix Polar Express would be off by up to 0.3.
    """
    heaviest = gram.diagonal(dim1=1, dim2=2).argmax(1).view(-1, 1, 1)
    energies = gram.take_along_dim(heaviest, 1).squeeze(1).float().square_()
    energies = energies.sort(descending=True).values
    distinct = (energies.diff(prepend=energies[:, :1]) != 0).cumsum(1)
    return (energies * (distinct < _FEW_VALUES)).sum(1) > _MOST_OF_A_ROW * energies.sum(1)


def _in_float16(stack: Tensor, plan: Plan, iteration: Iteration) -> Tensor:
    wide, owed = narrowed(stack, iteration)
    stacks: Sequence[Tensor] = [wide.half()]
    spares: Sequence[Tensor] = [torch.empty_like(stacks[0])]

    def take(runs: Plan) -> Sequence[Tensor]:
        nonlocal stacks, spares
        stacks, spares = library.iterate(stacks, spares, runs, UNIT)
        return stacks

    (result,) = iterate_in_range(take, plan, [owed])
    return torch.mul(result, owed.view(-1, 1, 1) / UNIT, out=wide)


def _exact(stack: Tensor) -> Tensor:
    """U V^T, without the singular values that rounding alone could have made."""
    # MPS has no float64.
    x = unit_norm((stack.cpu() if stack.is_mps else stack).double())
    poison = x[:, :1, :1] * 0  # NaN for a matrix that is not finite, which the SVD would refuse
    u, s, vh = torch.linalg.svd(x.nan_to_num_(0.0), full_matrices=False)
    noise = max(4 * torch.finfo(stack.dtype).eps, max(x.shape[1:]) * torch.finfo(x.dtype).eps)
    return ((u * (s > noise).unsqueeze(1)) @ vh + poison).to(stack.dtype).to(stack.device)
