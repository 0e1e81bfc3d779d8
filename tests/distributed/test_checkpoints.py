"""Checkpoints across numbers of ranks, and those that belong to one rank."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.distributed import models
from tests.distributed.models import assert_same_run, feed, optimizer, through_a_file, whole, zoo

NAMES = ["EF21MuonSign", "NorMuon"]  # between them, every kind of state
DTYPES = [torch.float32, torch.bfloat16]
KINDS = [((18, 12), {}), ((2, 9), {}), ((5, 6, 8), {"batch_dims": 1}), ((7,), {"use_muon": False})]


def build(name, dtype, mode, group):
    params = zoo(dtype, KINDS)
    if mode == "fsdp":
        return models.sharded(params, models.mesh_of(group)), optimizer(name, params, KINDS)
    options = {"alone": {}, "ddp": {"process_group": group}}.get(
        mode, {"process_group": group, "gradients": "local"}
    )
    return params, optimizer(name, params, KINDS, **options)


def save_distributed(params, opt, folder, group):
    state = dict(zip(("model", "optimizer"), get_state_dict(params, opt), strict=True))
    dcp.save(state, checkpoint_id=folder, process_group=group)


def load_distributed(params, opt, folder, group):
    state = dict(zip(("model", "optimizer"), get_state_dict(params, opt), strict=True))
    dcp.load(state, checkpoint_id=folder, process_group=group)
    set_state_dict(
        params, opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def _save(group, mode, folder):
    for name, dtype in zip(NAMES, DTYPES, strict=True):
        params, opt = build(name, dtype, mode, group)
        feed(opt, params, range(2))
        save_distributed(params, opt, folder / name, group)
        saved = opt.state_dict()
        saved["state"] = {
            number: {key: whole(value) for key, value in state.items()}
            for number, state in saved["state"].items()
        }
        saved = [list(map(whole, params)), saved]
        if group.rank() == group.size() - 1:
            torch.save(saved, folder / f"{name}.pt")


def _resume(group, mode, folder):
    for name, dtype in zip(NAMES, DTYPES, strict=True):
        alone, single = build(name, dtype, "alone", group)
        feed(single, alone, range(4))
        for distributed in True, False:
            params, opt = build(name, dtype, mode, group)
            if distributed:
                load_distributed(params, opt, folder / name, group)
            else:
                weights, saved = torch.load(folder / f"{name}.pt", weights_only=True)
                for param, weight in zip(params, weights, strict=True):
                    param.detach().copy_(models.placed_like(weight, param))
                opt.load_state_dict(saved)
            feed(opt, params, range(2, 4))
            assert_same_run(opt, params, single, alone)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_checkpoint_of_two_ranks_resumes_on_three_and_on_one(on_ranks, tmp_path, mode):
    on_ranks(2, _save, mode, tmp_path)
    on_ranks(3, _resume, mode, tmp_path)
    on_ranks(1, _resume, mode, tmp_path)


def _gathered(group):
    params, opt = build("NorMuon", torch.float32, "fsdp", group)
    feed(opt, params, [0])
    options = StateDictOptions(full_state_dict=True)
    weights, saved = through_a_file(get_state_dict(params, opt, options=options))
    twins, twin = build("NorMuon", torch.float32, "fsdp", group)
    set_state_dict(twins, twin, model_state_dict=weights, optim_state_dict=saved, options=options)
    feed(opt, params, [2])
    feed(twin, twins, [2])
    assert_same_run(twin, twins, opt, params)


def test_torchs_full_state_dict_resumes_shards(on_ranks):
    on_ranks(4, _gathered)


def _shards(group):
    params, opt = build("Muon", torch.float32, "fsdp", group)
    feed(opt, params, [0])
    saved = through_a_file(opt.state_dict())
    twins, twin = build("Muon", torch.float32, "fsdp", group)
    twin.load_state_dict(saved)
    models.assert_same(map(twin.state.get, twins), map(opt.state.get, params))
    with pytest.raises(ValueError, match="a shard for other ranks"):
        build("Muon", torch.float32, "alone", group)[1].load_state_dict(saved)


def test_a_state_dict_of_shards_loads_only_into_the_same_shards(on_ranks):
    on_ranks(2, _shards)


def _local(group, folder):
    rank = group.rank()
    for name, dtype in zip(["EF21MuonSign", "SignMuon"], DTYPES, strict=True):
        params, opt = build(name, dtype, "local", group)
        feed(opt, params, range(2), rank)
        torch.save(opt.state_dict(), folder / f"{name}{rank}.pt")
        save_distributed(params, opt, folder / name, group)
        weights = through_a_file(params.state_dict())
        feed(opt, params, range(2, 4), rank)
        for distributed in True, False:
            twins, twin = build(name, dtype, "local", group)
            if distributed:
                load_distributed(twins, twin, folder / name, group)
            else:
                twins.load_state_dict(weights)
                twin.load_state_dict(torch.load(folder / f"{name}{rank}.pt", weights_only=True))
            feed(twin, twins, range(2, 4), rank)
            assert_same_run(twin, twins, opt, params)


def _refused(group, folder):
    def refuses(mode, saved, message):
        opt = build("EF21MuonSign", torch.float32, mode, group)[1]
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(saved)
        assert not opt.state

    other = (group.rank() + 1) % 2
    saved = torch.load(folder / f"EF21MuonSign{other}.pt", weights_only=True)
    mine = f"rank {group.rank()} of {group.size()}"
    refuses("local", saved, f"state of rank {other} of 2.*this is {mine}")
    refuses("ddp", saved, "this is an optimizer with averaged gradients")
    params, opt = build("EF21MuonSign", torch.float32, "ddp", group)
    feed(opt, params, [0])
    refuses("local", opt.state_dict(), "checkpoint has none for it")
    params, opt = build("EF21MuonSign", torch.float32, "local", group)
    with pytest.raises(TypeError, match="save its state_dict"):
        pickle.dumps(opt)
    if group.size() != 2:
        with pytest.raises(dcp.CheckpointException, match=mine):
            load_distributed(params, opt, folder / "EF21MuonSign", group)


def test_local_state_resumes_exactly_on_its_own_rank_and_on_no_other(on_ranks, tmp_path):
    on_ranks(2, _local, tmp_path)
    on_ranks(2, _refused, tmp_path)
    on_ranks(3, _refused, tmp_path)


def _pickled(group):
    params, opt = build("Muon", torch.float32, "ddp", group)
    feed(opt, params, [0])
    twins, twin = pickle.loads(pickle.dumps((params, opt)))
    feed(opt, params, [2])
    feed(twin, twins, [2])
    assert_same_run(twin, twins, opt, params)


def test_a_pickle_from_ddp_takes_the_same_steps_alone(on_ranks):
    on_ranks(2, _pickled)
