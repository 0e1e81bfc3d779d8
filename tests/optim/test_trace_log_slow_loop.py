import pandas as pd
import pytest
import torch
from torch import nn

from rgkernels.optim import TraceLogRG
from rgkernels.optim.trace_log import records
from rgkernels.spectral import analyze
from tests.optim.test_trace_log import assert_same, network, train, wrap
from tests.trace_log_reference import needs_weightwatcher

pytestmark = needs_weightwatcher


def test_one_line_corrects_at_weightwatchers_midpoints(device):
    model = network(device)
    expected = analyze(model, randomize=False).midpoint_rank.dropna().to_dict()
    opt = TraceLogRG(torch.optim.AdamW(model.parameters()), model, mode="tangent")
    train(model, opt, 1)
    assert opt.get_supports() == expected
    rows = opt.pop_step_stats()
    assert [row["status"] for row in rows] == ["ok", "ok", "skipped"]
    assert {row["ecs_backend"] for row in rows} == {"weightwatcher_midpoint"}
    assert "fewer than 8 eigenvalues" in rows[2]["reason"]


def test_analyses_keep_their_cadence_across_a_resume():
    def start():
        model = network()
        return model, wrap(
            model, ranks=None, watch_every_steps=5, apply_every_steps=2, warmup_steps=2
        )

    model, opt = start()
    train(model, opt, 7)
    assert list(opt.pop_spectra().step.unique()) == [3]
    saved = model.state_dict(), opt.state_dict()
    model, opt = start()
    model.load_state_dict(saved[0]), opt.load_state_dict(saved[1])
    train(model, opt, 9)
    assert list(opt.pop_spectra().step.unique()) == [9, 15]
    train(*(whole := start()), 16)
    assert_same(model, whole[0])


def test_the_popped_spectra_are_those_of_the_weights_at_each_step():
    opt = wrap(model := network(), ranks=None, watch_every_steps=2)
    expected = []
    for _ in range(2):
        expected.append(analyze(model, randomize=False))
        train(model, opt, 2)
    expected.append(opt.refresh_ranks())
    table = opt.pop_spectra()
    assert table.step.tolist() == [0, 0, 0, 2, 2, 2, 4, 4, 4]
    assert table.drop(columns="step").equals(pd.concat(expected))
    assert opt.pop_spectra().equals(table.iloc[:0])


def test_only_the_newest_unread_spectra_are_kept(monkeypatch):
    monkeypatch.setattr(records, "MAX_UNREAD_ROWS", 4)
    opt = wrap(model := network(), ranks=None, watch_every_steps=1)
    train(model, opt, 3)
    assert opt.pop_spectra().step.tolist() == [1, 2, 2, 2]


def test_the_users_ranks_outlast_the_automatic_analyses_but_not_a_refresh():
    opt = wrap(model := network(), ranks={"0": 11, "4": None}, watch_every_steps=2)
    train(model, opt, 3)
    watched = opt.pop_spectra().query("step == 2").midpoint_rank
    assert watched["0.weight"] != 11
    assert opt.get_supports() == {"0.weight": 11, "2.weight": watched["2.weight"]}
    sources = {row["parameter"]: row["ecs_backend"] for row in opt.pop_step_stats()}
    assert sources == {"0.weight": "manual", "2.weight": "weightwatcher_midpoint"}
    assert opt.refresh_ranks().midpoint_rank.dropna().to_dict() == opt.get_supports()


def test_a_layer_is_corrected_from_the_step_at_which_it_thaws_or_joins():
    model = network()
    model[0].requires_grad_(False)
    model[4] = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 3))
    opt = TraceLogRG(torch.optim.SGD(model[:3].parameters(), lr=0.1), model, "tangent")
    train(model, opt, 2)
    assert opt.pop_spectra().status.to_dict() == {"0.weight": "frozen", "2.weight": "ok"}
    assert opt.pop_step_stats()[0]["reason"] == "it is frozen"
    model[0].requires_grad_(True)
    opt.add_param_group({"params": model[4][0].parameters()})
    train(model, opt, 1)
    assert opt.pop_spectra().step.to_dict() == {"0.weight": 2, "4.0.weight": 2}
    assert [row["status"] for row in opt.pop_step_stats()] == ["ok"] * 3


def test_a_step_refused_inside_using_exact_leaves_no_ranks_of_the_exact_model():
    runs = [(model := network(), wrap(model, "EF21MuonSign", None, watch_every_steps=1))]
    runs.append((plain := network(), wrap(plain, "EF21MuonSign", None, watch_every_steps=1)))
    for run in runs:
        train(*run, 1)
    with runs[0][1].using_exact(), pytest.raises(RuntimeError, match="using_exact"):
        train(*runs[0], 1)
    for run in runs:
        train(*run, 1)
    assert runs[0][1].pop_spectra().equals(runs[1][1].pop_spectra())


@pytest.mark.parametrize("watch", [500, None])
def test_a_layer_of_zeros_is_analysed_once_it_has_moved(watch):
    model = network()
    nn.init.zeros_(model[2].weight)
    opt = wrap(model, "AdamW", ranks=None, watch_every_steps=watch)
    opt.refresh_ranks()
    train(model, opt, 2)
    first, second = (row for row in opt.pop_step_stats() if row["parameter"] == "2.weight")
    assert (first["status"], first["retained_rank"]) == ("skipped", None)
    assert "all zeros" in first["reason"]
    assert (second["retained_rank"] is None) == (watch is None)


def test_only_the_bases_layers_are_covered():
    model = network()
    opt = TraceLogRG(torch.optim.SGD(model[2].parameters()), model.named_parameters())
    assert list(opt.refresh_ranks().index) == ["2.weight"]
    opt.add_param_group({"params": model[0].parameters()})
    table = opt.refresh_ranks()
    assert opt.get_supports() == table.midpoint_rank.to_dict()
    assert set(table.index) == {"0.weight", "2.weight"}
