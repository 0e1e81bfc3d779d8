"""The batched peers: Muon in plain torch, with the matrices of each shape in one stack."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from rgkernels.bench.contestants import HYPERPARAMETERS
from rgkernels.bench.plain import muon_gain, newton_schulz
from rgkernels.core.buckets import grouped
from rgkernels.core.iteration import Iteration, Triple

# As `newton_schulz`: a stack, the dtype of the products, the steps and the margin.
Polar = Callable[[Tensor, torch.dtype, Sequence[Triple], float], Tensor]
_STEPS_BEFORE_RESTART = 2


class Batched:
    """torch.optim.Muon's step with `_foreach` updates, around any batched `polar`."""

    def __init__(
        self,
        params: list[Parameter],
        polar: Polar,
        products: torch.dtype,
        iteration: Iteration,
        compile: bool,
    ) -> None:
        self._alike = grouped(params, lambda param: param.shape)
        self._options = polar, products, iteration.steps, iteration.margin
        self._buffers: list[list[Tensor]] = []
        self._update: Callable[..., None] = _update
        if compile:
            # Each shape is one more compilation, and past these limits the rest would fail.
            config = torch._dynamo.config
            config.recompile_limit = config.accumulated_recompile_limit = 4096
            self._update = torch.compile(_update, dynamic=False, fullgraph=True)

    @torch.no_grad()
    def step(self) -> None:
        if not self._buffers:
            self._buffers = [[torch.zeros_like(p) for p in params] for params in self._alike]
        for params, buffers in zip(self._alike, self._buffers, strict=True):
            self._update(params, [param.grad for param in params], buffers, *self._options)


def gram_newton_schulz(
    y: Tensor, dtype: torch.dtype, steps: Sequence[Triple], margin: float
) -> Tensor:
    """polar of a stack in the Gram form (Dao AI Lab, 2026), as they and DeepSpeed ship it.

    It restarts once, after two steps, and leaves square matrices to the plain iteration. Tall
    matrices are never transposed, which saves a CPU a tenth of the time.
    """
    rows, cols = y.shape[1:]
    if rows == cols:
        return newton_schulz(y, dtype, steps, margin)
    x = y.to(dtype)
    x = x / (x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7) * margin)
    for run in steps[:_STEPS_BEFORE_RESTART], steps[_STEPS_BEFORE_RESTART:]:
        x = x @ _factor(x.mT @ x, run) if rows > cols else _factor(x @ x.mT, run) @ x
    return x


def _factor(gram: Tensor, steps: Sequence[Triple]) -> Tensor:
    """What `steps` multiply X by, from its Gram matrix alone."""
    for number, (a, b, c) in enumerate(steps, 1):
        terms = gram.baddbmm(gram, gram, beta=b, alpha=c)
        if number < len(steps):
            gram = gram.baddbmm(gram, terms, beta=a)
            gram = gram.baddbmm(terms, gram, beta=a)
        if number == 1:
            factor = terms
            factor.diagonal(dim1=1, dim2=2).add_(a)
        else:
            factor = factor.baddbmm(factor, terms, beta=a)
    return factor


def _update(
    params: list[Tensor],
    grads: list[Tensor],
    buffers: list[Tensor],
    polar: Polar,
    products: torch.dtype,
    steps: Sequence[Triple],
    margin: float,
) -> None:
    lr, momentum = HYPERPARAMETERS["lr"], HYPERPARAMETERS["momentum"]
    rows, cols = params[0].shape[-2:]
    torch._foreach_lerp_(buffers, grads, 1 - momentum)
    stack = torch.stack(torch._foreach_lerp(grads, buffers, momentum))
    stack = polar(stack.view(-1, rows, cols), products, steps, margin).unflatten(
        0, stack.shape[:-2]
    )
    if not stack.is_cpu:  # `_foreach` is one launch only where dtypes and strides agree
        stack = stack.to(params[0].dtype, memory_format=torch.contiguous_format)
    torch._foreach_mul_(params, 1 - lr * HYPERPARAMETERS["weight_decay"])
    torch._foreach_add_(params, stack.unbind(), alpha=-lr * muon_gain(rows, cols))
