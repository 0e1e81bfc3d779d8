"""`TraceLogRG` under DDP and FSDP2 against one process."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

from rgkernels import optim
from tests.distributed import models
from tests.distributed.models import assert_same, feed, slow


def run(mode, group, base, supports):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 21), nn.Conv2d(4, 14, 3), nn.Linear(9, 3, bias=False))
    if mode == "fsdp":
        fully_shard(model, mesh=models.mesh_of(group))
    shared = {"process_group": group} if mode == "ddp" else {}
    options = {"mode": "tangent", "watch_every_steps": None if supports else 2}
    if base == "AdamW":
        opt = optim.TraceLogRG(torch.optim.AdamW(model.parameters()), model, **options, **shared)
    else:
        matrices, biases = ([p for p in model.parameters() if (p.ndim > 1) == k] for k in (1, 0))
        groups = [{"params": matrices}, {"params": biases, "use_muon": False}]
        opt = optim.TraceLogRG(optim.Muon(groups, lr=0.01, **shared), model, **options)
    if supports:
        opt.set_supports(supports)
    with models.small_buckets():
        feed(opt, list(model.parameters()), range(3))
    return list(model.parameters()), opt


def _compare(group, supports):
    for base in "Muon", "AdamW":
        alone, single = run("alone", group, base, supports)
        expected = single.pop_step_stats()
        assert sum(row["dose_value"] is not None for row in expected) >= 4
        for mode in "ddp", "fsdp":
            params, opt = run(mode, group, base, supports)
            assert_same(params, alone, 1e-6)
            models.assert_replicas_identical(params, group)
            assert opt.get_supports() == single.get_supports()
            assert_same(opt.pop_step_stats(), expected, 1e-4)


@pytest.mark.parametrize("ranks", [slow(1), slow(2), slow(3), 4])
def test_corrections_and_their_records_equal_those_of_one_process(on_ranks, ranks):
    on_ranks(ranks, _compare, {"0": 8, "1": 5, "2": 3})


@pytest.mark.slow
def test_weightwatcher_gives_every_rank_the_ranks_of_one_process(on_ranks):
    on_ranks(3, _compare, None)


def _scaled(group):
    def wrapped():
        weight = nn.Parameter(torch.randn(12, 9, generator=torch.Generator().manual_seed(0)))
        base = optim.SignMuon([weight], lr=0.01, process_group=group, gradients="local")
        opt = optim.TraceLogRG(base, {"weight": weight}, "tangent", watch_every_steps=None)
        opt.set_supports({"weight": 4})
        return weight, opt

    (weight, opt), (plain, other) = wrapped(), wrapped()
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        loss = (weight * models.gradient(weight, step, 0, group.rank())).sum()
        scaler.scale(loss * (torch.inf if (step, group.rank()) == (1, 1) else 1)).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    feed(other, [plain], [0, 2], group.rank())
    assert_same([weight, opt.state[weight]], [plain, other.state[plain]])
    assert [row["global_step"] for row in opt.pop_step_stats()] == [1, 2]


def test_with_local_gradients_one_ranks_overflow_skips_the_step_on_all(on_ranks):
    on_ranks(2, _scaled)


def _copies(group):
    for base in "Muon", "AdamW":
        _, opt = run("ddp", group, base, {"0": 8})
        twin, alone = copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))
        assert (twin.process_group, alone.process_group) == (group, None)
        results = []
        for each in opt, twin, alone:
            results.append([param for members in each.param_groups for param in members["params"]])
            feed(each, results[-1], range(3, 5))
        assert_same(results[1], results[0], 0)
        assert_same(results[2], results[0], 1e-6)


def test_a_deep_copy_stays_among_the_ranks_and_a_pickle_goes_on_alone(on_ranks):
    on_ranks(4, _copies)


def _sharded(group, sharded=True, **options):
    torch.manual_seed(0)
    model = nn.Linear(9, 12, bias=False)
    model.moe = nn.Module()
    model.moe.experts = nn.Parameter(torch.randn(3, 14, 10))
    base = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    opt = optim.TraceLogRG(base, model, "tracking", watch_every_steps=None, **options)
    opt.set_supports({"weight": 4, "moe.experts": 5})
    if sharded:  # after the optimizer was built, as Accelerate does it
        fully_shard(model, mesh=models.mesh_of(group))
        base.param_groups[0]["params"] = list(model.parameters())
    return model, opt


def _experts(group):
    (model, opt), (plain, single) = _sharded(group), _sharded(group, sharded=False)
    get_optimizer_state_dict(model, opt)
    feed(opt, list(model.parameters()), range(2)), feed(single, list(plain.parameters()), range(2))
    assert_same(list(model.parameters()), list(plain.parameters()), 1e-6)
    assert_same(opt.pop_step_stats(), single.pop_step_stats(), 1e-4)


def test_experts_that_are_sharded_later_and_a_dummy_step_leave_the_run_of_one_process(on_ranks):
    on_ranks(4, _experts)


def _zero_on_one_rank(group):
    model, opt = _sharded(group)
    opt.param_groups[0]["lr"] = 0.0
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
        param.grad.to_local().fill_(group.rank())
    opt.step()
    return len(opt.pop_step_stats())


def test_a_first_step_at_a_rate_of_zero_counts_on_a_rank_that_has_only_zeros(on_ranks):
    assert on_ranks(2, _zero_on_one_rank) == [4, 4]
