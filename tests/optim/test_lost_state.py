"""Inputs on which a step once went silently wrong, or a resume lost state."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import rgkernels
from rgkernels.optim import EF21MuonSign, Muon
from tests.optim.stepping import (
    assert_same,
    every_method,
    mixed,
    parameters,
    params_of,
    resumed,
    run,
    snapshot,
)


@every_method
@pytest.mark.parametrize("steps", [0, 1])
def test_a_lazily_negated_gradient_steps_as_if_resolved(method, steps, device):
    plain, lazy = (run(mixed(method, device=device), range(steps)) for _ in range(2))
    run(plain, [5])
    for param, twin in zip(params_of(lazy), params_of(plain), strict=True):
        param.grad = torch._neg_view(-twin.grad)
    lazy.step()
    assert_same(snapshot(lazy), snapshot(plain))


def test_zeros_packed_with_no_seed_do_not_lean_one_way():
    x = torch.cat([torch.zeros(256), torch.ones(8)])
    state = torch.get_rng_state()
    total = sum(rgkernels.unpack_signs(rgkernels.pack_signs(x)) for _ in range(400))
    assert total[:256].abs().max() < 100  # five standard deviations
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_made_inside_using_exact_resumes_as_after_restore_exact(dtype):
    saved, restored, untouched = (run(mixed(EF21MuonSign, dtype), range(3)) for _ in range(3))
    with saved.using_exact():
        fresh = resumed(mixed(EF21MuonSign, dtype), saved)
    restored.restore_exact()
    assert_same(snapshot(run(fresh, [3])), snapshot(run(restored, [3])))
    assert_same(snapshot(saved), snapshot(untouched))


@every_method
def test_reading_the_state_before_the_first_step_changes_nothing(method):
    models = [nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2)).bfloat16()]
    models.append(copy.deepcopy(models[0]))
    read, unread = (method(model, lr=0.02) for model in models)
    assert len(get_optimizer_state_dict(models[0], read)["state"]) == 6
    assert_same(snapshot(run(read, range(2))), snapshot(run(unread, range(2))))


def test_a_real_step_at_a_rate_of_zero_counts():
    assert snapshot(run(mixed(Muon, lr=0.0), [0]))[0]["momentum_buffer"].any()
    optimizer = Muon([{"params": parameters((3,)), "use_muon": False, "lr": 0.0}])
    assert snapshot(run(optimizer, [0]))[0]["step"] == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@every_method
def test_a_distributed_checkpoint_with_a_layer_that_never_had_a_gradient_resumes(method, tmp_path):
    model, twin = (nn.ModuleList(nn.Linear(5, 5) for _ in range(2)) for _ in range(2))
    saved, fresh = method(model, lr=0.02), method(twin)
    model[0](torch.ones(5)).sum().backward()
    saved.step()
    dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=tmp_path)
    assert len(saved.state) == 2
    state = get_optimizer_state_dict(twin, fresh)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, fresh, state)
    twin.load_state_dict(model.state_dict())
    assert_same(snapshot(run(fresh, [1])), snapshot(run(saved, [1])))
