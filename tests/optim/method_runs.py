"""Short runs of an optimizer on given gradients, for the tests of the nine methods."""

import pytest
import torch

from rgkernels import optim
from rgkernels.bench.methods import OPTIMIZERS

each_method = pytest.mark.parametrize("method", OPTIMIZERS)

# One step from zero weights then leaves -D in them.
BARE = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0, "adjust_lr_fn": "none"}


class Run:
    """One parameter, which starts as a copy of `weight`, and its optimizer."""

    def __init__(self, method, weight, group=None, **options):
        self.param = torch.nn.Parameter(weight.clone())
        self.optimizer = getattr(optim, method)(
            [{"params": self.param, **(group or {})}], **options
        )

    @property
    def weight(self):
        return self.param.detach().clone()

    @property
    def state(self):
        return self.optimizer.state[self.param]

    def feed(self, *gradients):
        """Take a step for each gradient, and return the weights."""
        for gradient in gradients:
            self.param.grad = gradient.to(self.param, copy=True)
            self.optimizer.step()
        return self.weight


def direction(method, gradient, **options):
    """lambda D in the first step."""
    return -Run(method, torch.zeros_like(gradient), **BARE | options).feed(gradient)


def gaussians(count, *shape, device, dtype=torch.float64):
    """The same values on every device."""
    return torch.randn(count, *shape, dtype=dtype).to(device).unbind()
