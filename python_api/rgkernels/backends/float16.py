"""Keeping an iteration within float16's range, for the engines that multiply in it.

A matrix whose norm is far below `eps` stays small when it is normalised, and float16 would flush
it to zero. It is stored at a *floor* instead, where the iteration is still linear, and the factor
that it *owes* is applied to the result.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from rgkernels.core.iteration import Iteration
from rgkernels.core.pairs import largest_term
from rgkernels.core.plans import ARITHMETIC, PLAIN, Plan, growth, long_runs, short_runs, steps_of

# What stands for 1. It lifts the entries of a large normalised matrix clear of the subnormals.
UNIT = 64.0
_LARGEST = 512.0
# Up to this, a singular value has grown in proportion to within a few parts in a thousand.
_LINEAR = 0.1
# How much a matrix may grow from the floor before it pays what it owes.
_MAX_GROWTH = 1000.0


@lru_cache(maxsize=64)
def floor_of(iteration: Iteration) -> float:
    return _LINEAR / min(growth(*short_runs(iteration, PLAIN)), _MAX_GROWTH)


def iterate_in_range(
    take: Callable[[Plan], Sequence[Tensor]], plan: Plan, owed: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Call `take`, which returns the stacks, on each stretch of `plan`. Five steps are one."""
    *earlier, last = stretches(plan)
    for stretch in earlier:
        for stack, debts in zip(take(stretch), owed, strict=True):
            paid = debts.clamp(min=1 / growth(*stretch))
            stack *= paid.view(-1, 1, 1)
            debts /= paid
    return take(last)


def stretches(plan: Plan) -> Iterator[Plan]:
    """`plan` in pieces that amplify about as much as five default steps, at most."""
    stretch: Plan = ()
    for run in plan:
        if stretch and growth(*stretch, run) > _MAX_GROWTH:
            yield stretch
            stretch = ()
        stretch += (run,)
    yield stretch


@lru_cache(maxsize=64)
def fits_float16(iteration: Iteration) -> bool:
    """False for a schedule that grows, shrinks or cancels beyond what the engines can hold."""
    plans = (runs(iteration, ARITHMETIC["triton"]) for runs in (short_runs, long_runs))
    return all(_fits(plan, 1 / iteration.margin) for plan in plans)


def _fits(plan: Plan, largest: float) -> bool:
    x = np.linspace(0.0, largest, 4097)
    for run in plan:
        q = np.ones_like(x)
        for factor in run:
            if factor.pair and largest_term(factor.pair, x * x) >= _LARGEST:
                return False
            for a, b, c in steps_of((factor,)):
                z = a + b * x**2 + c * x**4
                q, x = q * z, x * z
                in_range = max(abs(q).max(), abs(b), abs(c)) < _LARGEST / 2
                if not (in_range and 0.25 < abs(x).max() < 2.5) or abs(z).max() > max(abs(a), 1):
                    return False
    return True
