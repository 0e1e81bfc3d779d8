"""Methods that go through the `direction` hook."""

import rgkernels
from rgkernels.optim import MatrixOptimizer


class Damped(MatrixOptimizer):
    buffers = ("energy",)
    hyperparameters = {"keep": 0.5}  # noqa: RUF012

    def direction(self, m, state, group):
        o = rgkernels.polar(m)
        return o / (1 + state["energy"].mul_(group["keep"]).add_(o * o))


def unfused(method):
    """The same mathematics, through the hook."""
    return type(f"Unfused{method.__name__}", (method,), {"direction": method.direction})
