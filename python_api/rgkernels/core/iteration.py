"""The Newton-Schulz iteration that `polar` runs: its coefficients and options."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

Triple = tuple[float, float, float]
Coefficients = Sequence[float] | Sequence[Sequence[float]] | str

DEFAULT_COEFFICIENTS: Triple = (3.4445, -4.775, 2.0315)
PRECISIONS = ("auto", "float16", "float32", "exact")
MAX_STEPS = 1000

# Polar Express (Amsel, Persson, Musco and Gower, 2025), for five steps.
POLAR_EXPRESS: tuple[Triple, ...] = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
POLAR_EXPRESS_MARGIN = 1.01


class Iteration(NamedTuple):
    """X = Y / (margin max(|Y|, eps)); then X <- aX + (bA + cA^2) X, A = X X^T, for each step."""

    steps: tuple[Triple, ...]
    margin: float
    eps: float
    precision: str


def make_iteration(coefficients: Coefficients, steps: int, eps: float, precision: str) -> Iteration:
    """Check the user's options for `polar`."""
    if not isinstance(steps, Integral) or not 0 <= int(steps) <= MAX_STEPS:
        raise ValueError(f"ns_steps must be an integer from 0 to {MAX_STEPS}, not {steps!r}")
    if not 0.0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and >= 0, not {eps!r}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    margin = POLAR_EXPRESS_MARGIN if isinstance(coefficients, str) else 1.0
    return Iteration(_schedule(plain_coefficients(coefficients), steps), margin, eps, precision)


def plain_coefficients(coefficients: Any) -> Any:
    """`coefficients` as nested tuples of floats: hashable, and loadable with `weights_only`."""
    if isinstance(coefficients, str):
        return coefficients
    try:
        return tuple(map(float, coefficients))
    except (TypeError, ValueError):
        pass
    try:
        return tuple(tuple(map(float, row)) for row in coefficients)
    except (TypeError, ValueError):
        raise ValueError(_bad_coefficients(coefficients)) from None


@lru_cache(maxsize=64)
def _schedule(coefficients: Any, steps: int) -> tuple[Triple, ...]:
    if coefficients == "polar_express":
        if steps < len(POLAR_EXPRESS):
            raise ValueError(
                f"ns_coefficients='polar_express' needs ns_steps >= 5, not {steps}: "
                "with fewer the singular values overshoot"
            )
        return POLAR_EXPRESS + POLAR_EXPRESS[-1:] * (steps - len(POLAR_EXPRESS))
    if isinstance(coefficients, str) or not coefficients:
        raise ValueError(_bad_coefficients(coefficients))
    per_step = isinstance(coefficients[0], tuple)
    rows = coefficients if per_step else (coefficients,)
    if any(len(row) != 3 or not all(map(math.isfinite, row)) for row in rows):
        raise ValueError(_bad_coefficients(coefficients))
    if per_step and len(rows) != steps:
        raise ValueError(
            f"ns_coefficients has {len(rows)} triples but ns_steps is {steps}: "
            f"pass ns_steps={len(rows)}"
        )
    return rows if per_step else rows * steps


def _bad_coefficients(coefficients: object) -> str:
    return (
        "ns_coefficients must be a tuple of exactly 3 finite values, one such triple for each "
        f"step, or 'polar_express', not {coefficients!r}"
    )
