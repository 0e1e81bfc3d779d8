import os
import sys
from pathlib import Path

import pytest
import torch

import rgkernels
from rgkernels.optim import EF21MuonSign, Muon


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def with_gradients(shapes):
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("method", [Muon, EF21MuonSign])
def test_memory_is_flat_over_100_000_steps_while_the_momentum_dies_away(method):
    params = with_gradients([(24, 40), (3, 50), (16, 16)])
    optimizer = method(params)
    with rgkernels.use_backend("cpu"):
        for step in range(100_000):
            if step == 5_000:
                params[0].grad.zero_()
                before = resident_bytes()
            optimizer.step()
    assert resident_bytes() - before < 2**20
    assert all(param.isfinite().all() for param in params)
    # Left alone it would stick at a few subnormal units, which are slow on some processors.
    momentum = optimizer.state[params[0]]["momentum_buffer"]
    assert momentum.abs().max() < torch.finfo().tiny
    if os.uname().machine == "x86_64":
        assert not momentum.any()
