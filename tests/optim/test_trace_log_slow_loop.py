import pytest
import torch
from torch import nn

from rgkernels.optim import TraceLogRG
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


def test_analyses_keep_their_cadence_across_a_resume(monkeypatch):
    def start():
        model = network()
        return model, wrap(
            model, ranks=None, watch_every_steps=5, apply_every_steps=2, warmup_steps=2
        )

    refresh, analysed_before = TraceLogRG.refresh_ranks, []
    monkeypatch.setattr(
        TraceLogRG, "refresh_ranks", lambda opt: (analysed_before.append(number), refresh(opt))
    )
    model, opt = start()
    for number in range(1, 17):
        train(model, opt, 1)
        if number == 7:
            saved = model.state_dict(), opt.state_dict()
            model, opt = start()
            model.load_state_dict(saved[0]), opt.load_state_dict(saved[1])
    assert analysed_before == [4, 10, 16]
    train(*(whole := start()), 16)
    assert_same(model, whole[0])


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


def test_only_the_bases_layers_are_covered_and_new_groups_join():
    model = network()
    opt = TraceLogRG(torch.optim.SGD(model[2].parameters()), model.named_parameters())
    assert list(opt.refresh_ranks().index) == ["2.weight"]
    opt.add_param_group({"params": model[0].parameters()})
    table = opt.refresh_ranks()
    assert opt.get_supports() == table.midpoint_rank.to_dict()
    assert set(table.index) == {"0.weight", "2.weight"}
