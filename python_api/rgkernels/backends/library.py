"""The library engine: a plan on torch's own batched products, in the dtype of the stacks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rgkernels.core.plans import Plan, Run, steps_of

# Below this side, float16's errors no longer average out, and float32 costs little more.
MIN_FLOAT16_SIDE = 64
# A CPU takes a symmetric product in strips that end at the diagonal, which saves up to 3/8 of it.
# Thinner strips, more of them, or a smaller operand lose as much in their rate and in the copies.
_MIN_STRIP, _MAX_STRIPS, _STRIP_GRAIN, _MIN_STRIPPED_BYTES = 256, 4, 32, 1 << 20


def iterate(
    stacks: Sequence[Tensor],
    spares: Sequence[Tensor],
    plan: Plan,
    unit: float = 1.0,
    inspect: Callable[[Tensor], None] | None = None,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Take `plan` on stacks that share their shorter side, and in which `unit` stands for 1.

    Each run writes to the `spares`, which then change places with the stacks. Returns the two.
    `inspect` is shown the first Gram matrices.
    """
    first = stacks[0]
    side, batches = min(first.shape[1:]), [len(stack) for stack in stacks]
    widens = first.dtype == torch.float16 and side < MIN_FLOAT16_SIDE
    dtype = torch.float32 if widens and has_full_float32(first.device) else first.dtype
    # Some libraries round a product before they scale it, so even that must not overflow.
    r_unit = max(1.0, unit / 2)
    r = first.new_empty((sum(batches), side, side), dtype=dtype)
    for run in plan:
        sources = [stack.to(dtype) for stack in stacks]
        for x, gram in zip(sources, r.split_with_sizes(batches), strict=True):
            lines = x if _is_wide(x) else x.mT
            _symmetric_product(gram, lines, lines.mT, 0, r_unit / unit**2)
        if inspect:
            inspect(r)
            inspect = None
        product, scale = _factors(r, run, r_unit)
        for x, q, y in zip(sources, product.split_with_sizes(batches), spares, strict=True):
            operands = (q, x) if _is_wide(x) else (x, q)
            if dtype == y.dtype:
                torch.baddbmm(x, *operands, beta=scale, out=y)
            else:
                y.copy_(torch.baddbmm(x, *operands, beta=scale))
        stacks, spares = spares, stacks
    return stacks, spares


def has_full_float32(device: torch.device) -> bool:
    """False where `set_float32_matmul_precision` shortens float32 products."""
    matmul = torch.backends.mkldnn.matmul if device.type == "cpu" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return matmul.fp32_precision in ("none", "ieee")


def _factors(r: Tensor, run: Run, unit: float) -> tuple[Tensor, float]:
    """The product of a run's factors as Q + scale I, so that no diagonal rounds the rest away."""
    steps = steps_of(run)
    q, scale = r, 1.0
    for number, (a, b, c) in enumerate(steps):
        z = _symmetric_product(r.clone(), r, r, b / unit, c / unit**2)
        if not number:
            q = z
        elif scale:
            q = z.add(q, alpha=a / scale).baddbmm_(q, z, beta=scale)
        else:
            q = torch.baddbmm(q, q, z, beta=a)
        scale *= a
        if number + 1 < len(steps):
            half = torch.baddbmm(r, r, z, beta=a)
            r = torch.baddbmm(half, z, half, beta=a)
    return q, scale


def _symmetric_product(out: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> Tensor:
    """out <- beta out + alpha x y, where y is the transpose of x."""
    side = out.shape[1]
    strips = min(side // _MIN_STRIP, _MAX_STRIPS)
    is_large = strips > 1 and x[0].nbytes >= _MIN_STRIPPED_BYTES
    if not (is_large and out.is_cpu) or out.dtype == torch.float16:
        return out.baddbmm_(x, y, beta=beta, alpha=alpha)
    height = -(-side // (strips * _STRIP_GRAIN)) * _STRIP_GRAIN
    # One matrix at a time, since the batched product copies a strided result.
    for square, left, right in zip(out, x, y, strict=True):
        for top in range(0, side, height):
            end = top + height
            square[top:end, :end].addmm_(left[top:end], right[:, :end], beta=beta, alpha=alpha)
            square[:top, top:end] = square[top:end, :top].T
    return out


def _is_wide(stack: Tensor) -> bool:
    return stack.shape[1] <= stack.shape[2]
