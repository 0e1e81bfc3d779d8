"""The polar step on torch's matrix products."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from rgkernels.iteration import Iteration, Triple
from rgkernels.operands import COMPUTE_DTYPE

# How far the Gram form may amplify rounding error before it restarts.
_MAX_GAIN = {torch.float32: 2e3, torch.float64: 2e3}
_MAX_GAIN_AUTO = 2e4


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    alike = defaultdict(list)
    for source, target in zip(sources, targets, strict=True):
        alike[source.shape[1:], source.dtype].append((source, target))
    with torch.autocast(sources[0].device.type, enabled=False):
        for pairs in alike.values():
            inputs, outputs = zip(*pairs, strict=True)
            result = _polar(torch.cat(inputs) if len(inputs) > 1 else inputs[0], iteration)
            torch._foreach_copy_(outputs, result.split([len(stack) for stack in outputs]))


def unit_norm(stack: Tensor, eps: float = 0.0, margin: float = 1.0) -> Tensor:
    """Y / (margin max(|Y|, eps)) for each matrix, with no overflow or underflow in the norm."""
    tiny = torch.finfo(stack.dtype).tiny
    peak = torch.maximum(stack.amax((1, 2), keepdim=True), -stack.amin((1, 2), keepdim=True))
    peak.clamp_(min=tiny)
    scaled = stack / peak
    norm = torch.linalg.vector_norm(torch.linalg.vector_norm(scaled, dim=2), dim=1)
    return scaled.div_(torch.maximum(norm.view_as(peak), eps / peak).clamp_(min=tiny) * margin)


def _polar(stack: Tensor, iteration: Iteration) -> Tensor:
    stack = stack.to(COMPUTE_DTYPE[stack.dtype])
    if iteration.precision == "exact":
        return _exact(stack)
    x = unit_norm(stack, iteration.eps, iteration.margin)
    rows, cols = x.shape[1:]
    aspect = max(rows, cols) / min(rows, cols)
    automatic = iteration.precision == "auto" and x.dtype == torch.float32
    if automatic and aspect < _bfloat16_aspect(x.device):
        x = x.bfloat16()
    # The Gram form saves arithmetic on oblong matrices, but needs every bit of float32.
    if aspect > 1.25 and _has_full_precision(x):
        runs = iteration.segments(_MAX_GAIN_AUTO if automatic else _MAX_GAIN[x.dtype])
    else:
        runs = [(step,) for step in iteration.steps]
    for run in runs:
        x = _iterate(x, run)
    return x


def _iterate(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    """Take `steps` on the smaller Gram matrix R of `x`, and then multiply `x` once.

    With one step this is the plain iteration; with more it is Gram Newton-Schulz (Dao AI Lab,
    2026). The factor is kept as scale I + Q, so that no diagonal rounds the rest away.
    """
    wide = x.shape[1] <= x.shape[2]
    r = x @ x.mT if wide else x.mT @ x
    q, scale = r, 1.0
    for number, (a, b, c) in enumerate(steps):
        z = torch.baddbmm(r, r, r, beta=b, alpha=c)
        q = torch.baddbmm(q, q, z, beta=a).add_(z, alpha=scale) if number else z
        scale *= a
        if number + 1 < len(steps):
            p = torch.baddbmm(r, r, z, beta=a)
            r = torch.baddbmm(p, z, p, beta=a)
    return torch.baddbmm(x, q, x, beta=scale) if wide else torch.baddbmm(x, x, q, beta=scale)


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
    # Without these instructions bfloat16 is emulated. With them it is about twice float32.
    return 3.5 if features.get("avx512_bf16") or features.get("bf16") else 0.0
