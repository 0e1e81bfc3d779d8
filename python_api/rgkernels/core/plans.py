"""How an engine takes an iteration: which steps go together, and where the Gram form restarts.

A step multiplies X by a + bR + cR^2, where R = X X^T. A *factor* is that polynomial, or the one
that takes a pair of steps at once. A *run* forms R, multiplies its factors together on that small
matrix, and then multiplies X once (Gram Newton-Schulz, Dao AI Lab, 2026). A *plan* is a series of
runs, and one whose runs are single steps is the plain iteration.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rgkernels.core.iteration import Iteration, Triple
from rgkernels.core.pairs import Pair, pairs_of


class Factor(NamedTuple):
    steps: tuple[Triple, ...]  # one, or the two of `pair`
    pair: Pair | None = None


Run = tuple[Factor, ...]
Plan = tuple[Run, ...]


class Arithmetic(NamedTuple):
    """What an engine's products can bear, and what they cost.

    Each step multiplies the rounding error in R by a^2, and a run ends once that has passed a
    gain. Later runs start from many large singular values, whose errors add up.
    """

    first_gain: float
    later_gain: float
    pairs: bool = False  # a pair's terms cancel, and must be added up in float32
    halves: bool = False  # it computes only half of a symmetric product


PLAIN = Arithmetic(0, 0)
# With 11 bits or more, the default schedule runs as 3 + 2 and Polar Express as 2 + 2 + 1. bfloat16
# takes 2 + 1 + 1 + 1, since even 2 + 2 + 1 doubles the contract's error on Gaussian matrices.
ARITHMETIC = {
    "int16": Arithmetic(200, 100, pairs=True, halves=True),
    "triton": Arithmetic(200, 100, pairs=True, halves=True),
    "float16": Arithmetic(200, 100),
    "bfloat16": Arithmetic(20, 0),
    "float32": Arithmetic(2e3, 2e3),
    "float64": Arithmetic(2e3, 2e3),
}


def best_plan(iteration: Iteration, arithmetic: Arithmetic, rows: int, cols: int) -> Plan:
    """The plan with the fewest operations. Near square, a restart costs less than going on."""
    return _best_plan(iteration, arithmetic, max(rows, cols) / min(rows, cols))


@lru_cache(maxsize=1024)
def _best_plan(iteration: Iteration, arithmetic: Arithmetic, aspect: float) -> Plan:
    plans = short_runs(iteration, arithmetic), long_runs(iteration, arithmetic)
    return min(plans, key=lambda plan: operations(plan, arithmetic, aspect))


@lru_cache(maxsize=256)
def short_runs(iteration: Iteration, arithmetic: Arithmetic) -> Plan:
    """The plan that restarts after each factor."""
    runs, first = [], 0
    while first < len(iteration.steps):
        end = first + (2 if _pair_at(iteration, arithmetic, first) else 1)
        runs.append(_run(iteration, arithmetic, range(first, end)))
        first = end
    return tuple(runs)


@lru_cache(maxsize=256)
def long_runs(iteration: Iteration, arithmetic: Arithmetic) -> Plan:
    """The plan that restarts only where `arithmetic` needs it."""
    return tuple(_run(iteration, arithmetic, span) for span in _spans(iteration, arithmetic))


def operations(plan: Plan, arithmetic: Arithmetic, aspect: float) -> float:
    """What `plan` costs on an n x (aspect n) matrix, in units of n^3."""
    symmetric = 1 if arithmetic.halves else 2
    return sum((symmetric + 2) * aspect + symmetric * small_products(run) for run in plan)


def small_products(run: Run) -> int:
    """The factors' own products; and between two factors, two that update R and one for Q."""
    return sum(4 if factor.pair else 1 for factor in run) + 3 * (len(run) - 1)


def steps_of(*runs: Run) -> list[Triple]:
    return [step for run in runs for factor in run for step in factor.steps]


def growth(*runs: Run) -> float:
    """The most that `runs` multiply a singular value by."""
    return math.prod((max(abs(a), 1.0) for a, _, _ in steps_of(*runs)), start=1.0)


def plan_text(plan: Plan) -> str:
    """The steps of each run, such as 3+2p, where p marks a run that ends in a pair."""
    return "+".join(f"{len(steps_of(run))}{'p' * bool(run[-1].pair)}" for run in plan) or "0"


def _spans(iteration: Iteration, arithmetic: Arithmetic) -> Iterator[range]:
    first, gain = 0, 1.0
    for end, (a, _, _) in enumerate(iteration.steps, 1):
        gain *= max(a * a, 2.0)  # errors add up even where no step amplifies them
        limit = arithmetic.later_gain if first else arithmetic.first_gain
        if gain > limit or end == len(iteration.steps):
            yield range(first, end)
            first, gain = end, 1.0


def _run(iteration: Iteration, arithmetic: Arithmetic, span: range) -> Run:
    """Only a run's last steps pair up, since later ones would amplify a pair's larger error."""
    steps = iteration.steps[span.start : span.stop]
    pair = _pair_at(iteration, arithmetic, span.stop - 2) if len(steps) > 1 else None
    singles = [Factor((step,)) for step in (steps[:-2] if pair else steps)]
    return (*singles, Factor(steps[-2:], pair)) if pair else tuple(singles)


def _pair_at(iteration: Iteration, arithmetic: Arithmetic, first: int) -> Pair | None:
    return pairs_of(iteration)[first] if arithmetic.pairs else None
