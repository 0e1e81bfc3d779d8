"""Ranks that disagree, die or stall, and arguments that make no sense."""

import os
import signal
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Shard

from rgkernels import optim
from rgkernels.core.overrides import overriding
from rgkernels.core.tables import Table, architecture
from rgkernels.optim import Muon
from tests.distributed import models
from tests.distributed.models import assert_same, feed, slow, zoo
from tests.distributed.pool import Pool

MODES = ["averaged", "local", "fsdp"]


def build(group, mode, shapes, **options):
    params = zoo(kinds=[(shape, {}) for shape in shapes])
    if mode == "fsdp":
        return models.sharded(params, models.mesh_of(group)), optim.SignMuon(params, **options)
    return params, optim.SignMuon(params, process_group=group, gradients=mode, **options)


def _different(group, mode):
    def first_step(shapes, **options):
        params, opt = build(group, mode, shapes, **options)
        assert mode == "fsdp"  # which has no group to ask until it steps
        feed(opt, params, [0])

    odd = group.rank() == 2
    with pytest.raises(RuntimeError, match=r"rank 0 has .*\(6, 4\).*rank 2 has .*\(6, 5\)"):
        first_step([(3, 3), (6, 4 + odd)])
    with pytest.raises(RuntimeError, match="rank 0 has nothing more, rank 2 has parameter 1"):
        first_step([(3, 3)] * (1 + odd))
    with pytest.raises(RuntimeError, match=r"rank 0 has group 0 .*seed=0.*rank 2 .*seed=1"):
        first_step([(3, 3)], seed=int(odd))


@pytest.mark.parametrize("mode", MODES)
def test_ranks_whose_models_differ_all_get_an_error_at_the_start(on_ranks, mode):
    on_ranks(3, _different, mode)


def _drifting(group):
    params, opt = build(group, "local", [(3, 3)])
    with pytest.raises(RuntimeError, match="differ"):
        opt.add_param_group({"params": [nn.Parameter(torch.ones(2, 2 + group.rank()))]})
    feed(opt, params, [0])
    opt.param_groups[0]["lr"] = 0.5 + group.rank()
    with pytest.raises(RuntimeError, match=r"lr=0\.5.*lr=1\.5"):
        opt.step()


def test_groups_and_rates_that_come_to_differ_are_refused(on_ranks):
    on_ranks(2, _drifting)


def _without_ddp(group):
    params, opt = build(group, "averaged", [(4, 4)])
    params[0].grad = torch.full_like(params[0], 1.0 + group.rank() / 100)
    with pytest.raises(RuntimeError, match="gradients differ"):
        opt.step()
    assert not opt.state


def test_a_forgotten_ddp_wrapper_is_refused(on_ranks):
    on_ranks(2, _without_ddp)


def _not_averaged(group, mode):
    params, opt = build(group, mode, [(4, 4), (6, 4)])
    before = [models.whole(param).clone() for param in params]
    for param in params[: 1 + group.rank()]:
        param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0.*only some ranks"):
        opt.step()
    assert not opt.state
    assert_same(params, before)


@pytest.mark.parametrize("mode", ["averaged", "fsdp"])
def test_an_averaged_gradient_that_some_ranks_lack_raises_and_changes_nothing(on_ranks, mode):
    on_ranks(2, _not_averaged, mode)


def _losing_a_rank(group, mode, how):
    params, opt = build(group, mode, [(8, 8)] * 4)
    feed(opt, params, [0])
    if group.rank() == 2:  # midway through the next step, when the ranks have agreed
        opt._slots.work = lambda *_: os.kill(os.getpid(), how)
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out"):
        feed(opt, params, [2, 3])
    os._exit(7)


@pytest.mark.parametrize("how", [signal.SIGKILL, slow(signal.SIGSTOP)])
@pytest.mark.parametrize("mode", MODES)
def test_a_rank_that_dies_or_stalls_makes_the_others_raise(tmp_path, mode, how):
    pool = Pool(3, tmp_path, timeout=10)
    try:
        pool.start(3, _losing_a_rank, mode, how)
        for process in pool.processes[:2]:
            process.join(60)
            assert process.exitcode == 7
    finally:
        pool.close()


def _unusable(group):
    mesh = models.mesh_of(group)
    for use_orig_params in False, True:
        model = FullyShardedDataParallel(
            nn.Linear(4, 4), group, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(ValueError, match="FSDP1"):
            optim.Muon(model.named_parameters())
        with pytest.raises(ValueError, match="FSDP1"):
            optim.Muon(optim.param_groups(model))
    with pytest.raises(ValueError, match="has DTensors"):
        optim.Muon(models.sharded(zoo()[:1], mesh), process_group=group, gradients="local")
    with pytest.raises(ValueError, match="on one device, not on cpu and meta"):
        optim.Muon([torch.ones(2, 2), torch.ones(2, 2, device="meta")], process_group=group)
    uneven = torch.ones(1 + 2 * group.rank(), 4)
    for message, tensor in [
        ("use Shard and Replicate", DTensor.from_local(torch.ones(4, 4), mesh, [Partial()])),
        ("torch.chunk", DTensor.from_local(uneven, mesh, [Shard(0)], shape=(4, 4), stride=(4, 1))),
    ]:
        param = nn.Parameter(tensor)
        param.grad = tensor.clone()
        with pytest.raises(ValueError, match=message):
            optim.Muon([param]).step()


def test_parameters_that_cannot_be_made_whole_are_refused_by_name(on_ranks):
    on_ranks(2, _unusable)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gradients": "summed"}, ValueError, '"averaged" or "local"'),
        ({"gradients": "local"}, ValueError, "needs a process_group"),
        ({"process_group": -100}, TypeError, "that this rank is in"),
    ],
)
def test_bad_arguments_say_what_is_wanted(options, error, message):
    with pytest.raises(error, match=message):
        optim.Muon(zoo()[:1], **options)


def _zero_gradients_first(group):
    params, opt = build(group, "averaged", [(4, 4), (6, 4)])
    for scales in ((0, 0), (0, 1)):  # as with a zero head; and then as with LoRA's first matrix
        for param, scale in zip(params, scales, strict=True):
            param.grad = torch.full_like(param, scale * (1 + group.rank()))
        with pytest.raises(RuntimeError, match="not averaged") if any(scales) else nullcontext():
            opt.step()


def test_a_forgotten_ddp_wrapper_is_refused_at_the_first_step_that_can_show_it(on_ranks):
    on_ranks(2, _zero_gradients_first)


def _other_kernels(group, mode, override):
    params, opt = build(group, mode, [(4, 4)])
    with (
        overriding(**override if group.rank() else {}),
        pytest.raises(RuntimeError, match="kernels differ"),
    ):
        feed(opt, params, [0])
    assert not opt.state


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("override", ["backend", "engine", "table"])
def test_ranks_on_other_kernels_all_get_an_error(on_ranks, mode, override):
    table = Table("cpu", architecture(torch.device("cpu")), "a test", {})
    choices = {"backend": "torch", "engine": "float32", "table": table}
    on_ranks(2, _other_kernels, mode, {override: choices[override]})


def _seeded_apart(group):
    torch.manual_seed(group.rank())
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    model[0].requires_grad_(False)
    Muon(model, process_group=group, gradients="local")
    models.assert_replicas_identical(model.parameters(), group)


def test_frozen_layers_become_the_first_ranks_too(on_ranks):
    on_ranks(2, _seeded_apart)
