"""What takes part in a benchmark, and the same tensors in the form that each one takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from rgkernels import optim
from rgkernels.bench.plain import Eager
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients, Iteration, make_iteration

# Every contestant does this work: five steps, Nesterov momentum and decoupled decay.
HYPERPARAMETERS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95}


class Stepper(Protocol):
    def step(self) -> Any: ...


class Contestant(NamedTuple):
    name: str
    build: Callable[[list[Parameter]], Stepper]
    takes_stacks: bool = False  # if not, each matrix of a stack is a parameter of its own
    products: torch.dtype = torch.bfloat16  # the dtype of its matrix products
    coefficients: Coefficients = DEFAULT_COEFFICIENTS
    gram_form: bool = False


class Entry:
    """A contestant on a workload's tensors.

    Entries share the weights and the gradients' memory, so that many fit beside a large model.
    """

    def __init__(
        self, contestant: Contestant, weights: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> None:
        def pieces(tensors: Sequence[Tensor]) -> list[Tensor]:
            if contestant.takes_stacks:
                return list(tensors)
            return [matrix for t in tensors for matrix in t.view(-1, *t.shape[-2:])]

        self._params = [Parameter(weight) for weight in pieces(weights)]
        self._grads = pieces(grads)
        self.attach_gradients()
        self.step = contestant.build(self._params).step

    def attach_gradients(self) -> None:
        """Some peers take the gradients away in each step."""
        for param, grad in zip(self._params, self._grads, strict=True):
            param.grad = grad


def five_steps(coefficients: Coefficients = DEFAULT_COEFFICIENTS) -> Iteration:
    return make_iteration(coefficients, 5, 1e-7, "auto")


def ours(method: str, coefficients: Coefficients = DEFAULT_COEFFICIENTS) -> Contestant:
    options = {} if coefficients == DEFAULT_COEFFICIENTS else {"ns_coefficients": coefficients}

    def build(params: list[Parameter]) -> Stepper:
        groups = [
            {"params": alike, "batch_dims": ndim - 2}
            for ndim in (2, 3)
            if (alike := [param for param in params if param.ndim == ndim])
        ]
        optimizer: Stepper = getattr(optim, method)(groups, **HYPERPARAMETERS, **options)
        return optimizer

    return Contestant(f"rgkernels.{method}", build, takes_stacks=True, coefficients=coefficients)


def eager(method: str, products: torch.dtype, name: str | None = None) -> Contestant:
    def build(params: list[Parameter]) -> Stepper:
        return Eager(params, method, products, **HYPERPARAMETERS)

    name = name or ("eager-f32" if products == torch.float32 else "eager")
    return Contestant(name, build, products=products)
