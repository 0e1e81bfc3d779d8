"""An iteration's plans, as csrc/cpu/plans.h takes them."""

import struct
from functools import lru_cache

from rgkernels.backends.cpu.extension import extension
from rgkernels.core.iteration import Iteration
from rgkernels.core.plans import ARITHMETIC, Arithmetic, Factor, Plan, long_runs, short_runs

_THIN_ARITHMETIC = Arithmetic(1e9, 1e9)  # float64


def plans(iteration: Iteration) -> tuple[Plan, Plan, Plan]:
    """The plans for square, oblong and thin matrices."""
    int16, thin = ARITHMETIC["int16"], long_runs(iteration, _THIN_ARITHMETIC)
    return short_runs(iteration, int16), long_runs(iteration, int16), thin


def plan_of(iteration: Iteration, rows: int, cols: int) -> Plan:
    kind: int = extension().plan_kind(rows, cols)
    return plans(iteration)[kind]


@lru_cache(maxsize=64)
def iteration_row(iteration: Iteration) -> tuple[list[bytes], float, float]:
    """`iteration` as `read_iteration` in csrc/cpu/binding.cpp takes it."""
    return [*map(_packed_plan, plans(iteration))], iteration.margin, iteration.eps


def _packed_plan(plan: Plan) -> bytes:
    return b"".join(_packed_factor(factor, not n) for run in plan for n, factor in enumerate(run))


def _packed_factor(factor: Factor, restart: bool) -> bytes:
    pair = factor.pair
    numbers = (pair.t, *pair.b, *pair.u, *pair.v, *pair.p) if pair else (0.0,) * 15
    return struct.pack("2i18d", restart, bool(pair), *factor.steps[0], *numbers)
