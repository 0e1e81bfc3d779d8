"""What release 0.1.0 stored opens whole, with the routes that it was saved with, and continues."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from rgkernels import optim
from tests.optim.release import CASES, build, network, train
from tests.optim.stepping import assert_same, params_of

RUNS = torch.load(Path(__file__).parents[1] / "data" / "release.pt", weights_only=True)
PINNED = {"head.weight": {"use_muon": True}, "blocks.2.weight": {"use_muon": False}}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def routes(groups):
    return [(group["use_muon"], group["param_names"]) for group in groups]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize("from_model", [False, True])
def test_a_run_of_the_release_continues(name, dtype, from_model, monkeypatch):
    monkeypatch.setenv("RGKERNELS_CPU_ISA", "portable")
    halfway, final = copy.deepcopy(RUNS[name, dtype])
    model = network(dtype)
    optimizer, scheduler = build(name, model)
    if from_model:
        optimizer = optim.METHODS[name](model, lr=0.5)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    assert routes(optimizer.param_groups) != routes(halfway[1]["param_groups"])
    for part, saved in zip((model, optimizer, scheduler), halfway, strict=True):
        part.load_state_dict(saved)
    assert routes(optimizer.param_groups) == routes(halfway[1]["param_groups"])
    assert_same(optimizer.state_dict()["state"], halfway[1]["state"])

    train(model, optimizer, scheduler, range(2, 4))
    for param, (key, expected) in zip(model.parameters(), final.items(), strict=True):
        # AdamW now rounds 16-bit parameters stochastically, so those may be a neighbour each step.
        steps = (
            0 if "momentum_buffer" in optimizer.state.get(param, {}) or dtype == "float32" else 2
        )
        spacing = steps * torch.finfo(param.dtype).eps
        torch.testing.assert_close(
            param.data, expected, rtol=spacing, atol=1e-3 if steps else 1e-4, msg=key
        )


def test_a_layer_that_the_checkpoint_left_out_trains_once_it_is_unfrozen():
    model = network("float32")
    optimizer = optim.Muon(model)
    optimizer.load_state_dict(copy.deepcopy(RUNS["Muon", "float32"][0][1]))
    layer = model.blocks[0].requires_grad_()
    before = copy.deepcopy(layer.state_dict())
    layer(torch.ones(6)).sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, layer.parameters(), before.values()))
    resumed = optim.Muon(model)
    resumed.load_state_dict(optimizer.state_dict())
    assert routes(resumed.param_groups) == routes(optimizer.param_groups)


def test_a_layer_that_the_checkpoint_left_out_joins_the_schedule():
    model = network("float32")
    parts = model, *build("Muon", model)
    for part, saved in zip(parts, copy.deepcopy(RUNS["Muon", "float32"][0]), strict=True):
        part.load_state_dict(saved)
    model.requires_grad_()
    train(*parts, range(2, 4))
    rates = [group["lr"] / 0.9**4 for group in parts[1].param_groups]
    assert rates == pytest.approx([0.02, 3e-4, 3e-4, 0.02, 3e-4])


def test_a_scheduler_fits_where_the_checkpoint_has_more_groups():
    model = network("float32").blocks[1:]
    halves = optim.param_groups(model, exclude=["1.weight"])
    saved = optim.Muon(halves, lr=0.02)
    schedules = [torch.optim.lr_scheduler.LambdaLR(saved, lambda step: 0.5**step)]
    fresh = optim.Muon(model, lr=0.02)
    schedules.append(torch.optim.lr_scheduler.LambdaLR(fresh, lambda step: 0.5**step))
    assert len(fresh.param_groups) < len(saved.param_groups)
    fresh.load_state_dict(saved.state_dict())
    schedules[1].load_state_dict(schedules[0].state_dict())
    for optimizer, scheduler in zip((saved, fresh), schedules, strict=True):
        train(model, optimizer, scheduler, range(2))
    assert [g["lr"] for g in fresh.param_groups] == [0.005, 7.5e-5, 7.5e-5]


@pytest.fixture
def distributed_checkpoint(tmp_path):
    """The release's checkpoint as `get_optimizer_state_dict` gave it, saved by DCP."""
    saved = copy.deepcopy(RUNS["Muon", "float32"][0][1])
    names = [name for group in saved["param_groups"] for name in group["param_names"]]
    by_name = {
        "state": {names[index]: state for index, state in saved["state"].items()},
        "param_groups": [g | {"params": g["param_names"]} for g in saved["param_groups"]],
    }
    dcp.save({"optimizer": by_name}, checkpoint_id=tmp_path / "run")
    return tmp_path / "run", by_name["state"]


def load_distributed(model, optimizer, folder, **options):
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id=folder, **options)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])


def states_by_name(model, optimizer):
    return {name: optimizer.state[p] for name, p in model.named_parameters() if p.requires_grad}


def test_a_distributed_checkpoint_loads_with_the_options_that_the_error_gives(
    distributed_checkpoint,
):
    folder, expected = distributed_checkpoint
    model = network("float32")
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(ValueError, match="options=") as caught:
        load_distributed(model, optim.Muon(optim.param_groups(model)), folder, planner=partial)
    options = eval(str(caught.value).partition("options=")[2])
    assert options == PINNED
    optimizer = optim.Muon(optim.param_groups(model, options=options))
    load_distributed(model, optimizer, folder)
    assert_same(states_by_name(model, optimizer), expected)
    assert len(params_of(optimizer)) == len(list(model.parameters()))


def test_a_distributed_checkpoint_converted_to_a_file_brings_its_routes(distributed_checkpoint):
    folder, expected = distributed_checkpoint
    dcp_to_torch_save(folder, folder / "whole.pt")
    model = network("float32")
    optimizer = optim.Muon(model)
    optimizer.load_state_dict(torch.load(folder / "whole.pt", weights_only=True)["optimizer"])
    assert_same(states_by_name(model, optimizer), expected)
