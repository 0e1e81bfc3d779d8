"""The polar step as a function."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients, make_iteration
from rgkernels.ops.checks import check_dense_float, dense, public_op
from rgkernels.ops.dispatch import backend_on


@overload
def polar(x: Tensor, *args: Any, **options: Any) -> Tensor: ...
@overload
def polar(x: Sequence[Tensor], *args: Any, **options: Any) -> list[Tensor]: ...
@public_op
def polar(
    x: Tensor | Sequence[Tensor],
    ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS,
    eps: float = 1e-7,
    ns_steps: int = 5,
    *,
    precision: str = "auto",
) -> Tensor | list[Tensor]:
    """X = Y / max(|Y|_F, eps); then `ns_steps` times, X <- aX + (bA + cA^2) X with A = X X^T.

    This pushes every singular value of Y toward 1. The result has no autograd history.

    Args:
        x: a matrix, a stack (..., m, n), or a list of them. It is left untouched.
        ns_coefficients: one triple (a, b, c), a triple for each step, or `"polar_express"`.
        eps: the floor of the norm.
        ns_steps: the number of steps.
        precision: `"auto"` is the fast path, `"float32"` iterates in float32, and `"exact"`
            returns U V^T from an SVD. float64 input is always computed in float64.

    Returns:
        The same shapes and dtypes.
    """
    iteration = make_iteration(ns_coefficients, ns_steps, eps, precision)
    inputs: list[Any] = list(x) if isinstance(x, list | tuple) else [x]
    outputs = []
    by_device: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for number, tensor in enumerate(inputs):
        name = "x" if tensor is x else f"x[{number}]"
        check_dense_float(tensor, name)
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be a matrix or a stack, not {tuple(tensor.shape)}")
        # polar commutes with transposition, so a transposed view needs no copy.
        flipped = not tensor.is_contiguous() and tensor.mT.is_contiguous()
        source = dense(tensor.mT if flipped else tensor)
        target = torch.empty_like(source)
        outputs.append(target.mT if flipped else target)
        if source.numel():
            sources, targets = by_device[source.device]
            sources.append(_as_stack(source))
            targets.append(_as_stack(target))
    for device, (sources, targets) in by_device.items():
        backend_on(device).polar(sources, targets, iteration)
    return outputs[0] if isinstance(x, Tensor) else outputs


def _as_stack(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.ndim == 2 else x.flatten(0, -3)
