"""Small tools for stepping optimizers and comparing what they leave."""

import copy
import io

import pytest
import torch
from torch import nn

from rgkernels import optim

METHODS = list(optim.METHODS.values())
every_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.__name__)


def parameters(*shapes, dtype=torch.float32, device="cpu"):
    """The same values at every call."""
    generator = torch.Generator().manual_seed(1)
    return [nn.Parameter(torch.randn(s, generator=generator).to(device, dtype)) for s in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(params, seed=0):
    """Gradients that depend only on `seed` and the shapes."""
    generator = torch.Generator().manual_seed(100 + seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param.device, param.dtype)


def run(optimizer, seeds):
    for seed in seeds:
        set_gradients(params_of(optimizer), seed)
        optimizer.step()
    return optimizer


def mixed(method, dtype=torch.float32, device="cpu", **options):
    """An optimizer of two named matrices and an auxiliary vector."""
    wide, tall, bias = parameters((6, 10), (12, 4), (5,), dtype=dtype, device=device)
    groups = [
        {"params": [("wide", wide), ("tall", tall)]},
        {"params": [("bias", bias)], "use_muon": False},
    ]
    return method(groups, **{"lr": 0.02, **options})


def snapshot(optimizer):
    """A copy of each parameter and its state."""
    return [
        {"param": p.detach().clone(), **copy.deepcopy(optimizer.state.get(p, {}))}
        for p in params_of(optimizer)
    ]


def assert_same(actual, expected):
    """Bit for bit, dtypes included."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resumed(fresh, saved):
    """`fresh` with the weights and the checkpoint of the optimizer `saved`."""
    with torch.no_grad():
        for mine, theirs in zip(params_of(fresh), params_of(saved), strict=True):
            mine.copy_(theirs)
    fresh.load_state_dict(through_a_file(saved.state_dict()))
    return fresh
