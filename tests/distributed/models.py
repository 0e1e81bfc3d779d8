"""Parameters, gradients and comparisons that the tests share."""

import io
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rgkernels import optim
from rgkernels.distributed import schedule

NINE = list(optim.METHODS)
EIGHT = [name for name in NINE if name != "NorMuon"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# Shapes with their group's keys. Four ranks get uneven shards of most, and empty ones of some.
ZOO = [
    ((18, 12), {}),
    ((2, 9), {}),
    ((5, 3, 3, 3), {}),
    ((12, 10), {"split": (7, 5), "adjust_lr_fn": "mishra-analysis"}),
    ((7, 10), {"split": (4, 6), "transposed": True}),
    ((5, 6, 8), {"batch_dims": 1}),
    ((7,), {"use_muon": False}),
]


def zoo(dtype=torch.float32, kinds=ZOO):
    generator = torch.Generator().manual_seed(1)
    return nn.ParameterList(torch.randn(s, generator=generator).to(dtype) for s, _ in kinds)


def optimizer(name, params, kinds=ZOO, **options):
    groups = [{"params": [p], **keys} for p, (_, keys) in zip(params, kinds, strict=True)]
    return getattr(optim, name)(groups, **{"lr": 0.05, **options})


def gradient(param, *keys):
    generator = torch.Generator().manual_seed(hash(keys) % 2**31)
    return torch.randn(param.shape, generator=generator).to(param.dtype)


def feed(opt, params, steps, rank=0):
    """Steps on gradients that depend on `rank`. At step 1 the first parameter has none."""
    for step in steps:
        for number, param in enumerate(params):
            grad = placed_like(gradient(param, step, number, rank), param)
            param.grad = None if (step, number) == (1, 0) else grad
        opt.step()


def placed(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def placed_like(tensor, param):
    if isinstance(param, DTensor):
        return placed(tensor, param.device_mesh, param.placements)
    return tensor


def mesh_of(group):
    return DeviceMesh.from_group(group, "cpu")


def sharded(params, mesh):
    """`params` under FSDP2."""
    model = nn.Module()
    model.weights = params
    fully_shard(model, mesh=mesh)
    return params


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def assert_same(actual, expected, tolerance=0.0):
    """Lists of tensors, or of states, agree; bit for bit unless a `tolerance` is given."""
    for one, other in zip(actual, expected, strict=True):
        if isinstance(one, dict):
            assert one.keys() == other.keys()
            assert_same([one[key] for key in one], [other[key] for key in one], tolerance)
        elif isinstance(one, torch.Tensor):
            torch.testing.assert_close(
                whole(one), whole(other), rtol=tolerance, atol=tolerance, equal_nan=True
            )
        elif isinstance(one, float):
            torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance)
        else:
            assert one == other


def assert_same_run(opt, params, other, others, tolerance=0.0):
    assert_same(params, others, tolerance)
    assert_same([opt.state[p] for p in params], [other.state[p] for p in others], tolerance)


def assert_replicas_identical(params, group):
    mine = torch.cat([whole(p).contiguous().view(-1).view(torch.uint8) for p in params])
    first = mine.clone()
    dist.broadcast(first, group=group, group_src=0)
    assert torch.equal(mine, first)


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@contextmanager
def small_buckets(entries=100):
    """So that tiny models take several buckets."""
    with mock.patch.object(schedule, "CPU_BUCKET", entries):
        yield
