"""From a parameter group's keys to checked settings and layouts."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.adamw import AdamWSettings
from rgkernels.core.iteration import Iteration, make_iteration, plain_coefficients
from rgkernels.core.layout import Layout, flat_layout, matrix_layout
from rgkernels.core.operands import Settings, Stage, Stages
from rgkernels.core.rate_rules import Family, Multiplier, multiplier
from rgkernels.optim.state import Method

Group = dict[str, Any]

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
    if group.get("maximize"):
        raise ValueError("maximize is not supported for matrices: negate the loss instead")
    options = method.family, plain_coefficients(group["ns_coefficients"]), *_fixed_options(group)
    try:
        iteration, coupled, cautious, seed = _fixed_settings(*options)
    except TypeError:  # an option cannot be hashed
        iteration, coupled, cautious, seed = _fixed_settings.__wrapped__(*options)
    stages = method.stages
    neurons: tuple[Any, ...] = ()
    if stages.after == Stage.NEURONS:
        stages = stages._replace(before=Stage.NEURONS if group["equilibrate"] else Stage.NONE)
        neurons = check_fraction("beta2", group["beta2"]), bool(group["renormalize"])
    return Settings(
        stages if method.is_fused else Stages(downlink=stages.downlink),
        iteration,
        _rate(group),
        check_amount("weight decay", group["weight_decay"]),
        check_fraction("momentum", group["momentum"]),
        bool(group["nesterov"]),
        coupled,
        cautious,
        seed,
        *neurons,
    )


def adamw_settings(group: Group) -> AdamWSettings:
    betas = group["betas"]
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"betas must be two numbers, not {betas!r}")
    return AdamWSettings(
        _rate(group),
        check_fraction("betas[0]", betas[0]),
        check_fraction("betas[1]", betas[1]),
        check_amount("eps", group["eps"]),
        check_amount("weight decay", group["weight_decay"]),
        bool(group.get("maximize")),
        _seed(group.get("seed", 0)),
    )


@lru_cache(maxsize=64, typed=True)
def _fixed_settings(
    family: Family,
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
    _multiplier(rule, family)
    iteration = make_iteration(coefficients, steps, eps, precision)
    return iteration, not decoupled, bool(cautious), _seed(seed)


def _seed(seed: int) -> int:
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be an integer, not {seed!r}")
    return int(seed) % 2**64


def _rate(group: Group) -> float | Tensor:
    lr, ratio = group["lr"], check_amount("lr_ratio", group.get("lr_ratio", 1.0))
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        if not lr.is_cpu:  # reading it would make the step wait for the GPU
            return lr if ratio == 1 else lr * ratio
    return check_amount("Learning rate", float(lr)) * ratio


def checked_momentum_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """It may be a name, as in a config file."""
    for allowed in (torch.bfloat16, torch.float32):
        if str(allowed) in (str(dtype), f"torch.{dtype}"):
            return allowed
    raise ValueError(
        f"momentum_dtype must be torch.bfloat16 or torch.float32, not {dtype!r}: float16 would "
        "flush small gradients to zero"
    )


def check_amount(name: str, value: float) -> float:
    if not 0.0 <= value < math.inf:
        raise ValueError(f"{name} should be >= 0 but is: {value}")
    return float(value)


def check_fraction(name: str, value: float) -> float:
    if check_amount(name, value) >= 1.0:
        raise ValueError(f"{name} should be < 1, or its average never moves, but is: {value}")
    return float(value)


def names_of(group: Group) -> Sequence[str]:
    """Empty if it has none. ZeroRedundancyOptimizer shares out the parameters but not the names."""
    names = group.get("param_names", ())
    return names if len(names) == len(group["params"]) else ()


def layout_options(group: Group) -> tuple[Any, ...]:
    """A snapshot of all that the layouts and the state in `group` depend on, besides the shapes."""
    split = group.get("split")
    if split is not None and isinstance(split, Sequence):
        split = tuple(split)
    layout = group["adjust_lr_fn"], group.get("batch_dims"), split, group.get("transposed")
    return *layout, group.get("momentum_dtype")


def group_layout(group: Group, method: Method, shape: torch.Size) -> Layout:
    """How a parameter of `shape` in `group` divides into matrices."""
    rule, batch_dims, split, transposed, _ = layout_options(group)
    scale = _multiplier(rule, method.family)
    return _layout(shape, scale, batch_dims, split, bool(transposed), method.stages.polar)


def _multiplier(rule: Any, family: Family) -> Multiplier:
    return rule if callable(rule) else multiplier(rule if rule is None else str(rule), family)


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
