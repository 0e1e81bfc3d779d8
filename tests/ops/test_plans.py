"""The planner that every engine shares."""

import numpy as np
import pytest

from rgkernels.backends.float16 import fits_float16
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, make_iteration
from rgkernels.core.pairs import pairs_of
from rgkernels.core.plans import ARITHMETIC, best_plan, operations, plan_text, steps_of

SCHEDULES = [DEFAULT_COEFFICIENTS, "polar_express"]


def iteration(coefficients=DEFAULT_COEFFICIENTS, steps=5):
    return make_iteration(coefficients, steps, 1e-7, "auto")


@pytest.mark.parametrize("coefficients", SCHEDULES, ids=str)
def test_a_pair_is_the_polynomial_of_its_two_steps(coefficients):
    schedule = iteration(coefficients, 6)
    r = np.linspace(0, 1.4, 30)
    steps = schedule.steps
    for first, second, pair in zip(steps, steps[1:], pairs_of(schedule), strict=False):
        t = r * r + pair.t * r
        b = np.dot(pair.b, [t * r, t, r, r**0])
        u, v = (b * b + np.dot(weights, [b, t, r, r**0]) for weights in (pair.u, pair.v))
        h = np.polyval(first[::-1], r)
        expected = h * np.polyval(second[::-1], r * h * h)
        np.testing.assert_allclose(u * v + pair.p[0] * t + pair.p[1], expected, atol=1e-6)


@pytest.mark.parametrize(
    "step", [(1.5, -0.5, 0), (1.5, -0.5, 1e-9), (1, 0, 0), (0, 0, 0), (1e200, 5, 5)], ids=str
)
def test_steps_that_would_lose_accuracy_together_stay_apart(step):
    assert not any(pairs_of(iteration(step)))


@pytest.mark.parametrize("engine", ARITHMETIC)
def test_every_plan_takes_every_step_in_order(engine):
    rows = [(3.0, -3.2, 1.2), DEFAULT_COEFFICIENTS, (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)] * 3
    for steps in range(1, 12):
        for cols in (64, 100, 640):
            plan = best_plan(iteration(rows[:steps], steps), ARITHMETIC[engine], 64, cols)
            assert steps_of(*plan) == rows[:steps]


@pytest.mark.parametrize(
    ("engine", "schedule", "aspect", "text", "cost"),
    [
        ("float16", DEFAULT_COEFFICIENTS, 4, "3+2", 60),
        ("float16", DEFAULT_COEFFICIENTS, 1, "1+1+1+1+1", 30),
        ("float16", "polar_express", 4, "2+2+1", 70),
        ("bfloat16", DEFAULT_COEFFICIENTS, 4, "2+1+1+1", 80),
        ("triton", DEFAULT_COEFFICIENTS, 4, "3p+2p", 36),
        ("triton", DEFAULT_COEFFICIENTS, 1, "2p+2p+1", 18),
        ("int16", "polar_express", 4, "2p+2p+1", 45),
    ],
)
def test_the_plans_and_their_costs(engine, schedule, aspect, text, cost):
    plan = best_plan(iteration(schedule), ARITHMETIC[engine], 64 * aspect, 64)
    assert (plan_text(plan), operations(plan, ARITHMETIC[engine], aspect)) == (text, cost)


@pytest.mark.parametrize("coefficients", [*SCHEDULES, (1.5, -0.5, 0.0)], ids=str)
def test_the_usual_schedules_fit_float16_at_any_length(coefficients):
    assert fits_float16(iteration(coefficients, 100))


def test_more_than_a_thousand_steps_are_refused_at_once():
    assert len(iteration(steps=1000).steps) == 1000
    with pytest.raises(ValueError, match="from 0 to 1000"):
        iteration(steps=10**12)
