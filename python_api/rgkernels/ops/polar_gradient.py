"""The gradient of the polar step: that of the plain iteration, in float32 or better."""

import torch
from torch import Tensor

from rgkernels.backends.fallback.polar import without_autocast
from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import COMPUTE_DTYPE


def polar_gradient(y: Tensor, grad: Tensor, iteration: Iteration) -> Tensor:
    """The gradient for `y`, given that for polar(y). It is made of differentiable operations."""
    if not y.numel():
        return torch.zeros_like(y)
    if y.shape[-2] > y.shape[-1]:
        return polar_gradient(y.mT, grad.mT, iteration).mT
    dtype = COMPUTE_DTYPE[y.dtype]
    through = _through_svd if iteration.precision == "exact" else _through_steps
    with without_autocast(y.device):
        return through(y.to(dtype), grad.to(dtype), iteration).to(y.dtype)


def _through_steps(y: Tensor, grad: Tensor, iteration: Iteration) -> Tensor:
    tiny = torch.finfo(y.dtype).tiny
    peak = y.detach().abs().amax((-2, -1), keepdim=True).clamp(min=tiny)  # keeps squares in range
    norm = torch.linalg.vector_norm(y / peak, dim=(-2, -1), keepdim=True)
    floor = (iteration.eps / peak).clamp(min=tiny)
    divisor = torch.maximum(norm, floor)
    unit = y / peak / divisor

    x, taken = unit / iteration.margin, []
    for a, b, c in iteration.steps:
        gram = x @ x.mT
        factor = b * gram + c * gram @ gram
        taken.append((x, gram, factor))
        x = a * x + factor @ x
    for (a, b, c), (x, gram, factor) in zip(iteration.steps[::-1], taken[::-1], strict=True):
        of_factor = grad @ x.mT
        of_factor = of_factor + of_factor.mT
        mixed = gram @ of_factor
        grad = a * grad + factor @ grad + (b * of_factor + c * (mixed + mixed.mT)) @ x

    radial = (grad * unit).sum((-2, -1), keepdim=True) * (norm > floor)
    return (grad - radial * unit) / (divisor * peak * iteration.margin)


def _through_svd(y: Tensor, grad: Tensor, iteration: Iteration) -> Tensor:
    """Of U V^T. A singular value that is zero to rounding stays out, as it does of the result."""
    u, s, vh = torch.linalg.svd(y, full_matrices=False)
    kept = s > 4 * torch.finfo(s.dtype).eps * torch.linalg.vector_norm(s, dim=-1, keepdim=True)
    u, vh, s = u * kept.unsqueeze(-2), vh * kept.unsqueeze(-1), torch.where(kept, s, 1)
    left, right = u.mT @ grad, grad @ vh.mT
    core = left @ vh.mT
    turning = (core - core.mT) / (s.unsqueeze(-1) + s.unsqueeze(-2))
    beyond_rows = (left - core @ vh) / s.unsqueeze(-1)
    beyond_columns = (right - u @ core) / s.unsqueeze(-2)
    return u @ (turning @ vh + beyond_rows) + beyond_columns @ vh
