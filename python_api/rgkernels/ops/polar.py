"""The polar step as a function, and as the torch operator `rgkernels::polar`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rgkernels.core.iteration import (
    DEFAULT_COEFFICIENTS,
    Coefficients,
    Iteration,
    make_iteration,
    plain_coefficients,
)
from rgkernels.ops.checks import check_dense_float, dense, public_op
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.polar_gradient import polar_gradient


@overload
def polar(x: Tensor, *args: Any, **options: Any) -> Tensor: ...
@overload
def polar(x: Sequence[Tensor], *args: Any, **options: Any) -> list[Tensor]: ...
def polar(
    x: Tensor | Sequence[Tensor],
    ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS,
    eps: float = 1e-7,
    ns_steps: int = 5,
    *,
    precision: str = "auto",
) -> Tensor | list[Tensor]:
    """X = Y / max(|Y|_F, eps); then `ns_steps` times, X <- aX + (bA + cA^2) X with A = X X^T.

    This pushes every singular value of Y toward 1. It works under `torch.compile` and `vmap`, and
    has the iteration's gradient.

    Args:
        x: a matrix, a stack (..., m, n), or a list of them. It is left untouched.
        ns_coefficients: one triple (a, b, c), a triple for each step, or `"polar_express"`.
        eps: the floor of the norm.
        ns_steps: the number of steps.
        precision: `"auto"` is the fast path, `"float16"` takes torch's float16 products,
            `"float32"` iterates in float32, and `"exact"` returns U V^T from an SVD. float64 input
            is always computed in float64.

    Returns:
        The same shapes and dtypes.
    """
    inputs: list[Any] = list(x) if isinstance(x, list | tuple) else [x]
    names = [f"x[{n}]" for n in range(len(inputs))] if isinstance(x, list | tuple) else ["x"]
    if not torch.compiler.is_compiling():
        iteration = make_iteration(ns_coefficients, ns_steps, eps, precision)
        if not _needs_operator(inputs):  # whose dispatch would cost more than a small matrix
            outputs = _eager(inputs, names, iteration)
            return outputs[0] if isinstance(x, Tensor) else outputs
    for tensor, name in zip(inputs, names, strict=True):
        _check_shape(tensor, name)
    options = *_flattened(ns_coefficients), ns_steps, eps, precision
    if torch.compiler.is_compiling():
        outputs = _operator(inputs, *options)
    else:
        outputs = list(_Differentiable.apply(options, *inputs))
    return outputs[0] if isinstance(x, Tensor) else outputs


def _needs_operator(inputs: list[Any]) -> bool:
    """Whether autograd, a transform or a tracer has to see the call."""
    if not all(isinstance(x, Tensor) for x in inputs):
        return False
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and any(x.requires_grad for x in inputs))
    )


def _check_shape(tensor: Tensor, name: str) -> None:
    if tensor.ndim < 2:
        raise ValueError(f"{name} must be a matrix or a stack, not {tuple(tensor.shape)}")


@public_op
def _eager(inputs: Sequence[Tensor], names: Sequence[str], iteration: Iteration) -> list[Tensor]:
    outputs = []
    by_device: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for tensor, name in zip(inputs, names, strict=True):
        check_dense_float(tensor, name)
        _check_shape(tensor, name)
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
    return outputs


def _as_stack(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.ndim == 2 else x.flatten(0, -3)


def _flattened(coefficients: Any) -> tuple[str, list[float]]:
    """As an operator's schema can hold them: the schedule's name or its kind, and its numbers."""
    if isinstance(coefficients, str):
        return coefficients, []
    if len(coefficients) and hasattr(coefficients[0], "__len__"):
        return "each", [float(number) for row in coefficients for number in row]
    return "one", [float(number) for number in coefficients]


def _iteration(kind: str, numbers: Sequence[float], *options: Any) -> Iteration:
    rows = [numbers[first : first + 3] for first in range(0, len(numbers), 3)]
    given = rows if kind == "each" else numbers if kind == "one" else kind
    return make_iteration(plain_coefficients(given), *options)


@torch.library.custom_op("rgkernels::polar", mutates_args=())
def _operator(
    x: list[Tensor], kind: str, numbers: list[float], steps: int, eps: float, precision: str
) -> list[Tensor]:
    iteration = _iteration(kind, numbers, steps, eps, precision)
    return [result.contiguous() for result in _eager(x, ["x"] * len(x), iteration)]


@_operator.register_fake
def _fake(x: list[Tensor], *options: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in x]


@_operator.register_vmap
def _batched(
    info: Any, dims: tuple[Any, ...], x: list[Tensor], *options: Any
) -> tuple[list[Tensor], list[int | None]]:
    stacks = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(x, dims[0], strict=True)]
    return _operator(stacks, *options), [None if dim is None else 0 for dim in dims[0]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.options = inputs[1:]


def _gradients(ctx: Any, grads: Sequence[Tensor]) -> list[Tensor]:
    iteration = _iteration(*ctx.options)
    return [polar_gradient(*pair, iteration) for pair in zip(ctx.saved_tensors, grads, strict=True)]


_operator.register_autograd(
    lambda ctx, grads: (_gradients(ctx, grads), *[None] * len(ctx.options)), setup_context=_remember
)


class _Differentiable(torch.autograd.Function):
    """The operator's gradient again, since `torch.func` cannot use the one that is registered."""

    generate_vmap_rule = True

    @staticmethod
    def forward(options: tuple[Any, ...], *x: Tensor) -> tuple[Tensor, ...]:
        return tuple(_operator(list(x), *options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, (inputs[1:], *inputs[0]), output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads)
