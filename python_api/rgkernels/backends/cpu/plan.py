"""An iteration's plans, as the CPU kernels take them."""

import math
import struct
from enum import IntEnum
from functools import lru_cache

from rgkernels.core.iteration import Iteration
from rgkernels.core.plans import ARITHMETIC, Arithmetic, Factor, Plan, long_runs, short_runs

# The kernels' guard on going without a restart holds for schedules no steeper than the default,
# whose slope is 3.44 in a step and 485 in all.
_MAX_STEP_SLOPE, _MAX_SLOPE = 3.5, 500


class Restart(IntEnum):
    NEVER = 0
    IF_NEEDED = 1
    ALWAYS = 2


def plan_of(iteration: Iteration, rows: int, cols: int) -> Plan:
    return plans(iteration)[0 if 8 * max(rows, cols) <= 9 * min(rows, cols) else 1]


@lru_cache(maxsize=64)
def iteration_row(iteration: Iteration) -> tuple[list[bytes], float, float]:
    """`iteration` as `read_iteration` in csrc/cpu/binding.cpp takes it."""
    packed = [
        b"".join(
            _packed(
                f,
                Restart.NEVER
                if i and not (k == 2 and i == len(run) - 1)
                else Restart.IF_NEEDED
                if i
                else Restart.ALWAYS,
            )
            for run in plan
            for i, f in enumerate(run)
        )
        for k, plan in enumerate(plans(iteration))
    ]
    return packed, iteration.margin, iteration.eps


def plans(iteration: Iteration) -> list[Plan]:
    """The plans for square, oblong, elongated and thin matrices."""
    int16 = ARITHMETIC["int16"]
    oblong = long_runs(iteration, int16)
    elongated: Plan = ()
    slopes = [max(abs(a), 2) for a, _, _ in iteration.steps]
    if len(oblong) == 2 and max(slopes) <= _MAX_STEP_SLOPE and math.prod(slopes) <= _MAX_SLOPE:
        elongated = long_runs(iteration, int16._replace(first_gain=math.inf))
    return [
        short_runs(iteration, int16),
        oblong,
        elongated,
        long_runs(iteration, Arithmetic(1e9, 1e9)),
    ]


def _packed(factor: Factor, restart: Restart) -> bytes:
    pair = factor.pair
    numbers = (pair.t, *pair.b, *pair.u, *pair.v, *pair.p) if pair else (0.0,) * 15
    return struct.pack("2i18d", restart, bool(pair), *factor.steps[0], *numbers)
