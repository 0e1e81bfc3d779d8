"""The polar step on torch's matrix products."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, reduce

import torch
from torch import Tensor

from rgkernels.core.buckets import grouped
from rgkernels.core.iteration import Iteration, Triple
from rgkernels.core.operands import COMPUTE_DTYPE

# How far the Gram form may amplify rounding error before it restarts.
_MAX_GAIN = 2e3
# Up to this side float32 costs no more than bfloat16, whose errors no longer average out.
_MAX_FLOAT32_SIDE = 64
_MAX_STACKED_ENTRIES = 1 << 17
# From here, leaving out a quarter of a Gram matrix saves more than the second product costs.
_MIN_HALVED_ENTRIES = 1 << 20


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    alike = grouped(
        zip(sources, targets, strict=True), lambda pair: (pair[0].shape[1:], pair[0].dtype)
    )
    kind = sources[0].device.type
    has_autocast = torch.amp.is_autocast_available(kind)
    with torch.autocast(kind, enabled=False) if has_autocast else nullcontext():
        for pairs in alike:
            inputs, outputs = zip(*pairs, strict=True)
            result = _polar(torch.cat(inputs) if len(inputs) > 1 else inputs[0], iteration)
            torch._foreach_copy_(outputs, result.split([len(stack) for stack in outputs]))


def unit_norm(stack: Tensor, eps: float = 0.0, margin: float = 1.0) -> Tensor:
    """Y / (margin max(|Y|, eps)) for each matrix, with no overflow or underflow in the norm."""
    if stack.is_cpu:  # where looking at the norm waits for nothing
        norm = _norm(stack)
        if ((norm > 1e-12) & (norm < 1e18)).all():
            return stack / (norm.clamp_(min=eps) * margin)
    tiny = torch.finfo(stack.dtype).tiny
    peak = torch.maximum(stack.amax((1, 2), keepdim=True), -stack.amin((1, 2), keepdim=True))
    # A power of two rounds nothing, so both ways give the same bits.
    peak = peak.log2_().floor_().sub_(1).exp2_().clamp_(min=tiny)
    scaled = stack / peak
    return scaled.div_(torch.maximum(_norm(scaled), eps / peak).clamp_(min=tiny) * margin)


def _norm(stack: Tensor) -> Tensor:
    # Row by row, since one long float32 sum loses digits.
    rows = torch.linalg.vector_norm(stack, dim=2, keepdim=True)
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _polar(stack: Tensor, iteration: Iteration) -> Tensor:
    stack = stack.to(COMPUTE_DTYPE[stack.dtype])
    if iteration.precision == "exact":
        return _exact(stack)
    x = unit_norm(stack, iteration.eps, iteration.margin)
    rows, cols = x.shape[1:]
    aspect = max(rows, cols) / min(rows, cols)
    automatic = iteration.precision == "auto" and x.dtype == torch.float32
    if automatic and min(rows, cols) > _MAX_FLOAT32_SIDE and aspect < _bfloat16_aspect(x.device):
        x = x.bfloat16()
    # The Gram form saves arithmetic on oblong matrices, but needs every bit of float32.
    if aspect > 1.25 and _has_full_precision(x):
        runs = iteration.segments(_MAX_GAIN)
    else:
        runs = [(step,) for step in iteration.steps]
    # On a CPU, stacked products help small matrices only.
    if x.is_cpu and rows * cols > _MAX_STACKED_ENTRIES:
        results = [reduce(_iterate, runs, matrix) for matrix in x]
        return torch.stack(results) if len(x) > 1 else results[0].unsqueeze(0)
    return reduce(_iterate, runs, x)


def _iterate(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    """Take `steps` on the smaller Gram matrix R of `x`, and then multiply `x` once.

    With one step this is the plain iteration; with more it is Gram Newton-Schulz (Dao AI Lab,
    2026). The factor is kept as scale I + Q, so that no diagonal rounds the rest away.
    """
    addmm = torch.addmm if x.ndim == 2 else torch.baddbmm
    wide = x.shape[-2] <= x.shape[-1]
    r = _gram(x if wide else x.mT)
    q, scale = r, 1.0
    for number, (a, b, c) in enumerate(steps):
        z = addmm(r, r, r, beta=b, alpha=c)
        q = addmm(q, q, z, beta=a).add_(z, alpha=scale) if number else z
        scale *= a
        if number + 1 < len(steps):
            p = addmm(r, r, z, beta=a)
            r = addmm(p, z, p, beta=a)
    return addmm(x, q, x, beta=scale) if wide else addmm(x, x, q, beta=scale)


def _gram(x: Tensor) -> Tensor:
    if x.ndim > 2 or x.numel() < _MIN_HALVED_ENTRIES:
        return x @ x.mT
    half = len(x) // 2
    lower = x[half:] @ x.T
    return torch.cat([torch.cat([x[:half] @ x[:half].T, lower[:, :half].T], dim=1), lower])


def _exact(stack: Tensor) -> Tensor:
    """U V^T, without the singular values that rounding alone could have made."""
    # MPS has no float64.
    x = unit_norm((stack.cpu() if stack.is_mps else stack).double())
    poison = x[:, :1, :1] * 0  # NaN for a matrix that is not finite, which the SVD would refuse
    u, s, vh = torch.linalg.svd(x.nan_to_num_(0.0), full_matrices=False)
    noise = max(4 * torch.finfo(stack.dtype).eps, max(x.shape[1:]) * torch.finfo(x.dtype).eps)
    return ((u * (s > noise).unsqueeze(1)) @ vh + poison).to(stack.dtype).to(stack.device)


def _has_full_precision(x: Tensor) -> bool:
    """False for bfloat16, and where `set_float32_matmul_precision` shortens float32."""
    if x.dtype != torch.float32:
        return x.dtype == torch.float64
    matmul = torch.backends.mkldnn.matmul if x.is_cpu else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return matmul.fp32_precision in ("none", "ieee")


@cache
def _bfloat16_aspect(device: torch.device) -> float:
    """The aspect ratio below which the plain bfloat16 iteration beats the float32 Gram form."""
    if device.type == "cuda":
        return torch.inf if torch.cuda.get_device_capability(device)[0] >= 8 else 0.0
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return 0.0
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return 0.0
    features = torch.cpu.get_capabilities()
    if features.get("amx_bf16"):
        return torch.inf
    # Without these instructions bfloat16 is emulated. With them it is 2 to 4 times float32.
    return 12.0 if features.get("avx512_bf16") or features.get("bf16") else 0.0
