"""How the CPU kernels take an iteration: which steps go together, and where the Gram form restarts.

A step multiplies X by a + bR + cR^2, where R = X X^T. A *factor* is that polynomial, or the one
that does two steps at once, and a *plan* is a list of factors.
"""

import math
import struct
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from rgkernels.backends.cpu.pairs import PAIR_SIZE, Pair, pairs_of
from rgkernels.core.iteration import Iteration, Triple

# These cut the default schedule into 3 + 2 steps, and Polar Express into 2 + 2 + 1. Later runs
# start from many large singular values, whose errors add up: as 2 + 3, Polar Express overshoots
# by a tenth where a third of them are equal.
_INT16_GAINS = 200, 100
_FLOAT64_GAIN = 1e9
# The kernels' guard on going without a restart holds for schedules no steeper than the default,
# whose slope is 3.44 in a step and 485 in all.
_MAX_STEP_SLOPE, _MAX_SLOPE = 3.5, 500


class Restart(IntEnum):
    NEVER = 0
    IF_NEEDED = 1
    ALWAYS = 2


class Factor(NamedTuple):
    restart: Restart  # before this factor
    step: Triple
    pair: Pair | None  # takes this step and the next

    def packed(self) -> bytes:
        """As the struct of csrc/cpu/kernels.h."""
        numbers = (*self.step, *(self.pair or [0.0] * PAIR_SIZE))
        return struct.pack(f"2i{len(numbers)}d", self.restart, bool(self.pair), *numbers)


@lru_cache(maxsize=64)
def iteration_row(iteration: Iteration) -> tuple[list[bytes], float, float]:
    """`iteration` as `read_iteration` in csrc/cpu/binding.cpp takes it."""
    packed = [b"".join(map(Factor.packed, plan)) for plan in plans(iteration)]
    return packed, iteration.margin, iteration.eps


def plans(iteration: Iteration) -> list[list[Factor]]:
    """The plans for square, oblong, elongated and thin matrices."""
    steps, pairs = iteration.steps, pairs_of(iteration)

    def run(
        first: int, end: int, paired: bool = True, restart: Restart = Restart.ALWAYS
    ) -> list[Factor]:
        """Only a run's last steps pair up, since later ones would amplify a pair's larger error."""
        pair = pairs[end - 2] if paired and end - first > 1 else None
        last = end - 2 if pair else end - 1
        return [
            Factor(restart if i == first else Restart.NEVER, steps[i], pair if i == last else None)
            for i in range(first, last + 1)
        ]

    # Near square a restart costs no more than going on, so each factor is a run.
    square, first = [], 0
    while first < len(steps):
        end = first + (2 if pairs[first] else 1)
        square += run(first, end)
        first = end

    runs = _spans(iteration, *_INT16_GAINS)
    oblong = [factor for span in runs for factor in run(*span)]
    elongated = []  # for a schedule that always needs its restarts
    slopes = [max(abs(a), 2) for a, _, _ in steps]
    if len(runs) == 2 and max(slopes) <= _MAX_STEP_SLOPE and math.prod(slopes) <= _MAX_SLOPE:
        cut = len(steps) - (2 if oblong[-1].pair else 1)
        elongated = run(0, cut, paired=False) + run(cut, len(steps), restart=Restart.IF_NEEDED)
    thin = [factor for span in _spans(iteration, _FLOAT64_GAIN) for factor in run(*span, False)]
    return [square, oblong, elongated, thin]


def _spans(iteration: Iteration, *gains: float) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(map(len, iteration.segments(*gains)), initial=0)))
