"""From a parameter group's keys to checked settings and layouts."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.iteration import Iteration, make_iteration, plain_coefficients
from rgkernels.core.layout import Layout, flat_layout, matrix_layout
from rgkernels.core.operands import Method, Settings, Stage
from rgkernels.core.rate_rules import Multiplier, multiplier

Group = dict[str, Any]

LAYOUT_KEYS = ("batch_dims", "split", "transposed")


# The keys that no scheduler moves, as `_fixed_settings` takes them after the coefficients.
_fixed_options = itemgetter(
    "ns_steps",
    "eps",
    "precision",
    "decoupled_weight_decay",
    "cautious_weight_decay",
    "seed",
    "adjust_lr_fn",
)


def group_settings(group: Group, method: Method) -> Settings:
    """Check the hyperparameters that `group` holds now; a scheduler may have changed any."""
    if group.get("maximize"):
        raise ValueError("maximize is not supported for matrices: negate the loss instead")
    options = method, plain_coefficients(group["ns_coefficients"]), *_fixed_options(group)
    try:
        iteration, coupled, cautious, seed = _fixed_settings(*options)
    except TypeError:  # an option cannot be hashed
        iteration, coupled, cautious, seed = _fixed_settings.__wrapped__(*options)
    return Settings(
        method,
        iteration,
        check_rate(group["lr"]),
        check_amount("weight decay", group["weight_decay"]),
        check_fraction("momentum", group["momentum"]),
        bool(group["nesterov"]),
        coupled,
        cautious,
        seed,
    )


@lru_cache(maxsize=64, typed=True)
def _fixed_settings(
    method: Method,
    coefficients: Any,
    steps: int,
    eps: float,
    precision: str,
    decoupled: bool,
    cautious: bool,
    seed: int,
    rule: object,
) -> tuple[Iteration, bool, bool, int]:
    if cautious and not decoupled:
        raise ValueError(
            "cautious_weight_decay masks the decoupled decay, so it needs "
            "decoupled_weight_decay=True"
        )
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be an integer, not {seed!r}")
    _multiplier(rule, method)
    iteration = make_iteration(coefficients, steps, eps, precision)
    return iteration, not decoupled, bool(cautious), int(seed) % 2**64


def check_rate(lr: float | Tensor) -> float | Tensor:
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        if not lr.is_cpu:  # reading it would make the step wait for the GPU
            return lr
    return check_amount("Learning rate", float(lr))


def check_amount(name: str, value: float) -> float:
    if not 0.0 <= value < math.inf:
        raise ValueError(f"{name} should be >= 0 but is: {value}")
    return float(value)


def check_fraction(name: str, value: float) -> float:
    if check_amount(name, value) >= 1.0:
        raise ValueError(f"{name} should be < 1, or its average never moves, but is: {value}")
    return float(value)


def layout_options(group: Group) -> tuple[Any, ...]:
    """A snapshot of all that the layouts in `group` depend on, besides the shapes."""
    split = group.get("split")
    if isinstance(split, list):
        split = tuple(split)
    return group["adjust_lr_fn"], group.get("batch_dims"), split, group.get("transposed")


def group_layout(group: Group, method: Method, shape: torch.Size) -> Layout:
    """How a parameter of `shape` in `group` divides into matrices."""
    rule, batch_dims, split, transposed = layout_options(group)
    scale = _multiplier(rule, method)
    return _layout(shape, scale, batch_dims, split, bool(transposed), method.polar)


def _multiplier(rule: object, method: Method) -> Multiplier:
    return multiplier(
        rule if rule is None else str(rule), "sign" if method.after == Stage.SIGN else "lmo"
    )


@lru_cache(maxsize=4096)
def _layout(
    shape: torch.Size,
    scale: Multiplier,
    batch_dims: int | None,
    split: int | Sequence[int] | None,
    transposed: bool,
    needs_matrix: bool,
) -> Layout:
    if not needs_matrix and len(shape) < 2:
        return flat_layout(shape.numel())
    if not needs_matrix and batch_dims is None:
        batch_dims = 0
    return matrix_layout(shape, scale, batch_dims, split, transposed)
