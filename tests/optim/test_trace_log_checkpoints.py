"""`TraceLogRG` through torch.distributed.checkpoint, regrouping bases and older checkpoints."""

import copy
import json
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from rgkernels.optim import Muon, TraceLogRG, param_groups
from tests.optim.test_trace_log import RANKS, assert_same, network, train, wrap
from tests.trace_log_reference import needs_weightwatcher

RELEASED = Path(__file__).parents[1] / "data" / "trace_log_0.1.0.pt"


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("base", ["AdamW", "Muon"])
def test_a_distributed_checkpoint_resumes_exactly(tmp_path, base, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    settings = {"mode": "tracking", "apply_every_steps": 2}
    opt = wrap(model := network(), base, **settings)
    train(model, opt, 3)
    opt.pop_step_stats()
    dcp.save(get_optimizer_state_dict(model, opt, options=options), checkpoint_id=tmp_path)

    resumed = wrap(twin := network(), base, None, **settings)
    twin.load_state_dict(model.state_dict())
    saved = get_optimizer_state_dict(twin, resumed, options=options)
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, saved, options=options)
    train(model, opt, 3), train(twin, resumed, 3)
    assert_same(twin, model)
    assert resumed.pop_step_stats() == opt.pop_step_stats() != []


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_reading_the_state_of_a_new_optimizer_changes_nothing(momentum):
    def run(read):
        model = network()
        base = torch.optim.SGD(model.parameters(), lr=0.05, momentum=momentum)
        opt = TraceLogRG(base, model, "tracking", max_correction_ratio=None, watch_every_steps=None)
        opt.set_supports(RANKS)
        if read:
            assert bool(get_optimizer_state_dict(model, opt)["state"]) == bool(momentum)
        train(model, opt, 2)
        return model, opt.pop_step_stats()

    (model, rows), (plain, expected) = run(True), run(False)
    assert_same(model, plain)
    assert rows == expected


def test_reading_the_state_of_a_new_muon_changes_nothing():
    runs = [(model, wrap(model, "Muon", mode="tracking")) for model in (network(), network())]
    assert get_optimizer_state_dict(*runs[0])["state"]
    for run in runs:
        train(*run, 2)
    assert_same(runs[0][0], runs[1][0])


def test_a_checkpoint_made_inside_using_exact_resumes_that_model():
    opt = wrap(model := network(), "EF21MuonSign", mode="tangent")
    train(model, opt, 3)
    with opt.using_exact():
        exact, saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
    resumed = wrap(twin := network(), "EF21MuonSign", None, mode="tangent")
    twin.load_state_dict(exact), resumed.load_state_dict(saved)
    assert resumed.get_supports() == opt.get_supports()
    with resumed.using_exact():
        torch.testing.assert_close(twin.state_dict(), exact)


def test_a_real_first_step_at_a_rate_of_zero_counts():
    opt = wrap(model := network())
    opt.param_groups[0]["lr"] = 0.0
    nn.functional.mse_loss(model(torch.randn(4, 12)), torch.ones(4, 3)).backward()
    opt.step()
    assert [row["global_step"] for row in opt.pop_step_stats()] == [1, 1]


@pytest.mark.parametrize("renamed", [False, True])
def test_ranks_find_their_layers_in_a_base_that_regroups_as_it_loads(renamed):
    class Regrouping(torch.optim.SGD):
        def load_state_dict(self, saved):
            self.param_groups[0]["params"].reverse()
            super().load_state_dict(saved)

    saved = wrap(network()).state_dict()
    model = network()
    if renamed:
        model = nn.Sequential(OrderedDict(zip("abcde", model, strict=True)))
    opt = TraceLogRG(Regrouping(list(model.parameters())[::-1]), model, watch_every_steps=None)
    opt.load_state_dict(saved)
    names = ["a.weight", "c.weight"] if renamed else ["0.weight", "2.weight"]
    assert opt.get_supports() == dict(zip(names, [5, 7], strict=True))


def test_ranks_are_matched_by_name_through_wrappers():
    model = nn.DataParallel(network())
    opt = TraceLogRG(torch.optim.SGD(list(model.parameters())[::-1]), model, watch_every_steps=None)
    opt.load_state_dict(wrap(network()).state_dict())
    assert opt.get_supports() == {"module.0.weight": 5, "module.2.weight": 7}


def test_a_checkpoint_of_a_later_version_is_refused():
    saved = (opt := wrap(network())).state_dict()
    saved["param_groups"][0]["trace_log_rg"] = json.dumps({"version": 3})
    with pytest.raises(ValueError, match="later rgkernels"):
        opt.load_state_dict(saved)


def released_run(case, saved_groups=None):
    """The run that release 0.1.0 saved after three steps, and then took three steps further."""
    torch.manual_seed(0)
    layers = [nn.Linear(10, 10), nn.Linear(10, 12), nn.Linear(12, 9), nn.Linear(9, 2)]
    model = nn.Sequential(*layers)
    if case == "watched AdamW":
        base = torch.optim.AdamW(model.parameters(), lr=0.01)
        return model, TraceLogRG(base, model, "tracking", watch_every_steps=4)
    model[0].requires_grad_(False)
    model.experts = nn.Module()
    model.experts.stack = nn.Parameter(torch.randn(4, 3, 5))
    groups = param_groups(model)  # which has other routes now, and lists the frozen layer
    if saved_groups:
        groups = [
            {**group, "params": list(map(model.get_parameter, group["param_names"]))}
            for group in saved_groups
        ]
    return model, TraceLogRG(Muon(groups, lr=0.01), model, "tangent", watch_every_steps=None)


def released_steps(model, opt, steps):
    for step in steps:
        for param in model.parameters():
            if param.requires_grad:
                param.grad = (torch.arange(param.numel()) ** 2 + step).sin().view_as(param)
        opt.step()


@pytest.mark.parametrize(
    ("case", "grouped_as_saved", "tolerance"),
    [
        pytest.param("watched AdamW", True, 1e-4, marks=needs_weightwatcher),
        ("manual Muon", True, 2e-2),
        pytest.param(
            "manual Muon",
            False,
            2e-2,
        ),
    ],
)
def test_a_checkpoint_of_the_first_release_loads_and_continues(case, grouped_as_saved, tolerance):
    released = torch.load(RELEASED, weights_only=True)[case]
    model, opt = released_run(case, grouped_as_saved and released["optimizer"]["param_groups"])
    model.load_state_dict(released["model"])
    opt.load_state_dict(released["optimizer"])
    assert opt.get_supports() == released["supports"]
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))  # and through today's version
    released_steps(model, opt, range(3, 6))
    rows = [row for row in opt.pop_step_stats() if row["reason"] != "it is frozen"]
    assert [{key: row[key] for key in released["rows"][0]} for row in rows] == released["rows"]
    for name, param in model.named_parameters():
        start, end = released["model"][name], released["continued"][name]
        assert (param - end).norm() <= tolerance * (end - start).norm(), name
