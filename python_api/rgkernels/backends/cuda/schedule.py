"""How an iteration runs in float16: where it restarts, and whether it stays in range."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rgkernels.core.iteration import Iteration, Triple

# What stands for 1. It lifts the entries of a large normalised matrix clear of the subnormals, and
# leaves room for values up to 511.
UNIT = 128.0
_LARGEST = 256.0
# How far a run of the Gram form may amplify rounding error. The first sees the worst-conditioned
# matrix. Both built-in schedules restart after two of five steps; a third step before the restart
# quadruples the default's error, and makes Polar Express diverge. That schedule restarts after
# the fourth too, or it would overshoot by a tenth where many singular values are large.
_FIRST_GAIN, _LATER_GAIN = 100.0, 150.0

Run = tuple[Triple, ...]


@lru_cache(maxsize=64)
def runs(iteration: Iteration, square: bool) -> list[Run]:
    """The steps between restarts. The Gram form saves nothing on a square matrix."""
    if square:
        return [(step,) for step in iteration.steps]
    return iteration.segments(_FIRST_GAIN, _LATER_GAIN)


def growth(steps: Sequence[Triple]) -> float:
    """The most that `steps` multiply a singular value by, as far as float32 reaches."""
    return min(math.prod((max(abs(a), 1.0) for a, _, _ in steps), start=1.0), 1e38)


@lru_cache(maxsize=64)
def fits_float16(iteration: Iteration) -> bool:
    """False for a schedule that grows, shrinks or cancels beyond what the kernels can hold."""
    x = np.linspace(0.0, 1.0, 4097) / iteration.margin
    for run in runs(iteration, square=False):
        q = np.ones_like(x)
        for a, b, c in run:
            z = a + b * x**2 + c * x**4
            q, x = q * z, x * z
            in_range = max(abs(q).max(), abs(b), abs(c)) < _LARGEST and 0.25 < abs(x).max() < 4
            if not in_range or abs(z).max() > growth([(a, b, c)]):
                return False
    return True
