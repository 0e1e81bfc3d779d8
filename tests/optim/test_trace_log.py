import copy
import io
import math

import pytest
import torch
from torch import nn

import rgkernels.optim
from rgkernels.optim import TraceLogRG
from rgkernels.optim.trace_log import records
from tests import trace_log_reference as reference
from tests.accuracy import relative_error
from tests.trace_log_reference import WORKED

METHODS = list(rgkernels.optim.METHODS.values())
BASES = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, fused=True),
    "LBFGS": lambda model: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3),
    **{
        kind.__name__: lambda model, kind=kind: kind(rgkernels.optim.param_groups(model), lr=0.01)
        for kind in METHODS
    },
}
RANKS = {"0": 5, "2.weight": 7}


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    layers = [nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 3)]
    return nn.Sequential(*layers).to(device, dtype)


def loss_of(model):
    inputs = torch.randn(32, 12, generator=torch.Generator().manual_seed(2)).to(model[0].weight)
    return (model(inputs) - inputs[:, :3]).square().mean()


def wrap(model, base="SGD", ranks=RANKS, **options):
    opt = TraceLogRG(BASES[base](model), model, **{"watch_every_steps": None, **options})
    if ranks:
        opt.set_supports(ranks)
    return opt


def train(model, opt, steps, scheduler=None):
    def closure():
        opt.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    for _ in range(steps):
        loss = opt.step(closure)
        if scheduler:
            scheduler.step()
    return loss


def displaced(weight, step, rank, **options):
    """The weight and its row after the base has moved it by `step`."""
    param = nn.Parameter(weight.clone())
    base = torch.optim.SGD([param], lr=1.0)
    opt = TraceLogRG(base, [("w", param)], watch_every_steps=None, **options)
    opt.set_supports({"w": rank})
    param.grad = -step
    opt.step()
    (row,) = opt.pop_step_stats()
    return param.detach(), row


def roughly(row, tolerance):
    return {
        key: pytest.approx(x, tolerance) if isinstance(x, float) else x for key, x in row.items()
    }


def assert_same(model, other):
    for one, two in zip(model.parameters(), other.parameters(), strict=True):
        assert torch.equal(one, two)


@pytest.mark.parametrize("case", WORKED["cases"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_it_matches_the_published_implementation(device, case, dtype, tolerance):
    weight, step, expected = (
        torch.tensor(x, dtype=dtype, device=device)
        for x in (WORKED["weight"], WORKED["displacement"], case["after"])
    )
    options = {key: case[key] for key in ("mode", "normalization")}
    after, row = displaced(weight, case["sign_of_displacement"] * step, WORKED["rank"], **options)
    assert relative_error(after - weight, expected - weight) < tolerance
    assert {key: row[key] for key in case["row"]} == roughly(case["row"], tolerance)


@pytest.mark.parametrize("normalization", ["raw", "weightwatcher"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("mode", ["tangent", "one_sided", "tracking"])
def test_each_mode_has_its_first_order_effect(device, mode, sign, normalization):
    weight, step = torch.randn(2, 14, 30, dtype=torch.float64, device=device)
    step = step * sign * 1e-6
    options = {"normalization": normalization, "gamma": 1e-7, "max_correction_ratio": None}
    after, row = displaced(weight, step, 6, mode=mode, **options)
    start, free, end = (
        float(reference.coordinate(w, 6, normalization)) for w in (weight, weight + step, after)
    )
    target = {"tangent": start, "one_sided": max(start, free), "tracking": (1 - 1e-7) * start}[mode]
    assert abs(end - target) < 1e-3 * abs(free - start)
    assert row["predicted_trace_log_after"] == pytest.approx(end, abs=1e-10)


def test_the_scale_comes_before_the_cap(device):
    weight = torch.randn(20, 10, device=device)
    step = -reference.normal(weight, 4).to(weight)  # a full correction would undo it
    for scale, cap, ratio in ((1.0, None, 1.0), (0.5, 0.6, 0.5), (0.5, 0.25, 0.25)):
        after, row = displaced(weight, step, 4, correction_scale=scale, max_correction_ratio=cap)
        assert relative_error(after - weight - step, -ratio * step) < 1e-4
        assert row["dose_value"] == row["correction_ratio"] == pytest.approx(ratio, rel=1e-4)
        assert row["correction_capped"] is (ratio == cap)


@pytest.mark.parametrize(
    ("weight", "step", "status", "reason"),
    [
        (torch.zeros(8, 6), 0.1, "skipped", "all zeros"),
        (torch.eye(8, 6), 0.1, "skipped", "normal vanishes"),
        (torch.eye(8, 6) + 1, 0.0, "skipped", "base step is zero"),
        (torch.eye(8, 6) + 1, math.inf, "geometry_failed", "base step is not finite"),
        (torch.eye(8, 6) / 0, 0.1, "geometry_failed", "weight is not finite"),
    ],
)
def test_the_base_step_stands_where_there_is_no_correction(device, weight, step, status, reason):
    weight, step = weight.to(device), torch.full((8, 6), step, device=device)
    after, row = displaced(weight, step, 6, mode="tracking")
    torch.testing.assert_close(after, weight + step, rtol=0, atol=0, equal_nan=True)
    assert (row["status"], row["dose_value"], row["correction_ratio"]) == (status, None, 0)
    assert reason in row["reason"]
    assert (row["is_first_due"], row["is_first_apply"]) == (True, False)


@pytest.mark.parametrize("base", BASES)
def test_it_corrects_the_completed_step_of_any_optimizer(device, base):
    model, plain = network(device), network(device)
    before = model[2].weight.detach().clone()
    loss = train(model, wrap(model, base, mode="tangent", max_correction_ratio=None), 1)
    assert loss == train(plain, BASES[base](plain), 1)
    step, normal = (plain[2].weight - before).cpu(), reference.normal(before, 7)
    correction = -normal * (normal * step).sum() / normal.square().sum()
    assert relative_error(model[2].weight - plain[2].weight, correction) < 1e-2
    assert torch.equal(model[4].weight, plain[4].weight)


@pytest.mark.parametrize(
    ("base", "dtype"), [*((base, torch.float32) for base in BASES), ("Muon", torch.bfloat16)]
)
def test_a_resume_is_exact(device, base, dtype):
    def start(ranks):
        model = network(device, dtype)
        opt = wrap(model, base, ranks, mode="tracking", apply_every_steps=2, warmup_steps=1)
        return model, opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)

    model, opt, scheduler = whole = start(RANKS)
    train(model, opt, 3, scheduler)
    opt.pop_step_stats()
    torch.save([part.state_dict() for part in whole], file := io.BytesIO())
    resumed = start(None)
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    for run in (whole, resumed):
        train(run[0], run[1], 3, run[2])
    assert_same(model, resumed[0])
    assert opt.pop_step_stats() == resumed[1].pop_step_stats() != []
    assert resumed[1].param_groups is resumed[1].base.param_groups
    assert resumed[1].state is resumed[1].base.state


def test_checkpoints_pass_between_the_wrapper_and_its_base():
    model = network()
    train(model, plain := BASES["AdamW"](model), 2)
    opt = wrap(model, "AdamW")
    opt.load_state_dict(plain.state_dict())
    train(model, opt, 1)
    assert opt.get_supports() == {"0.weight": 5, "2.weight": 7}
    plain.load_state_dict(opt.state_dict())
    assert plain.state[model[0].weight]["step"] == 3


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    saved = wrap(network(), ranks={"2": 16}).state_dict()
    saved["param_groups"][0]["lr"] = 9.0
    narrow = network()
    narrow[2] = nn.Linear(24, 8)
    opt = wrap(narrow)
    with pytest.raises(ValueError, match=r"'2.weight'.*from 1 to 8, not 16"):
        opt.load_state_dict(saved)
    assert (opt.param_groups[0]["lr"], opt.get_supports()["2.weight"]) == (0.05, 7)


def test_a_base_that_replaces_a_parameters_data_is_corrected_too():
    class Replacing(torch.optim.SGD):
        def step(self, closure):
            closure()
            for param in self.param_groups[0]["params"]:
                param.data = param.data.add(param.grad, alpha=-0.05)

    model, plain = network(), network()
    opt = TraceLogRG(Replacing(model.parameters()), model, "tangent", watch_every_steps=None)
    opt.set_supports(RANKS)
    train(model, opt, 1), train(plain, wrap(plain, mode="tangent"), 1)
    assert_same(model, plain)


def test_a_layer_that_shrank_below_its_rank_is_refused():
    opt = wrap(model := network())
    model[2].weight.data = torch.randn(4, 24)
    with pytest.raises(ValueError, match=r"2.weight.*from 1 to 4, not 7"):
        opt.step()


def test_a_weight_whose_storage_was_freed_is_refused():
    opt = wrap(model := network())
    model[2].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"storage of 2.weight was freed"):
        opt.step()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_it_exactly(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, _):
            return loss_of(self.model)

        def configure_optimizers(self):
            self.opt = wrap(self.model, "AdamW", mode="tracking", apply_every_steps=2)
            return [self.opt], [torch.optim.lr_scheduler.ExponentialLR(self.opt, 0.5)]

    def fit(epochs, **resume):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(task := Task(), torch.utils.data.DataLoader(range(3)), **resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return task

    fit(1)
    resumed = fit(2, ckpt_path=tmp_path / "1.ckpt")
    assert_same(resumed, fit(2))
    assert [row["global_step"] for row in resumed.opt.pop_step_stats()] == [4, 4, 6, 6]


def test_a_deep_copy_trains_on_alike():
    opt = wrap(model := network(), "AdamW", mode="tangent")
    torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)
    train(model, opt, 1)
    twin = copy.deepcopy((model, opt))
    train(model, opt, 2), train(*twin, 2)
    assert_same(model, twin[0])


def test_only_due_steps_differ_from_the_bases():
    model, plain = network(), network()
    opt = wrap(model, mode="tangent", warmup_steps=3, apply_every_steps=3)
    train(model, opt, 5), train(plain, BASES["SGD"](plain), 5)
    assert_same(model, plain)
    assert opt.pop_step_stats() == []
    train(model, opt, 5)
    rows = [row for row in opt.pop_step_stats() if row["parameter"] == "0.weight"]
    flags = [(row["global_step"], row["is_first_due"], row["is_first_apply"]) for row in rows]
    assert flags == [(6, True, True), (9, False, False)]


def test_a_row_is_plain_and_has_every_field():
    weight = torch.randn(12, 9)
    _, row = displaced(weight, -reference.normal(weight, 4, "raw").float(), 4, normalization="raw")
    values = torch.linalg.svdvals(weight).tolist()
    size, value = sum((2 / 4 / s) ** 2 for s in values[:4]), reference.coordinate(weight, 4, "raw")
    assert {type(field) for field in row.values()} == {str, int, float, bool}
    assert row == roughly(
        {
            "global_step": 1,
            "parameter": "w",
            "status": "ok",
            "reason": "",
            "mode": "one_sided",
            "normalization": "raw",
            "retained_rank": 4,
            "trace_log_residual_before": float(value),
            "base_trace_log_drift": -size,
            "corrected_trace_log_drift": -0.75 * size,
            "predicted_trace_log_after": float(value) - 0.75 * size,
            "coefficient": -1.0,
            "correction_ratio": 0.25,
            "correction_capped": True,
            "gradient_norm_sq": size,
            "gradient_radial_inner_product": 2.0,
            "smallest_retained_singular_value": values[3],
            "largest_retained_singular_value": values[0],
            "actuator_id": "trace_log_rg",
            "ecs_backend": "manual",
            "dose_definition": "correction_frobenius_over_base_step_frobenius",
            "dose_value": 0.25,
            "is_first_due": True,
            "is_first_apply": True,
        },
        1e-4,
    )


def test_only_the_newest_unread_rows_are_kept(monkeypatch):
    monkeypatch.setattr(records, "MAX_UNREAD_ROWS", 4)
    opt = wrap(model := network(), mode="tangent")
    train(model, opt, 5)
    rows = opt.pop_step_stats()
    assert [row["global_step"] for row in rows] == [4, 4, 5, 5]
    assert not any(row["is_first_apply"] for row in rows)


@pytest.mark.parametrize("base", ["AdamW", "fused AdamW", "Muon"])
def test_gradscaler_skips_an_overflow_whole(device, base):
    model, plain = network(device), network(device)
    opt, scaler = wrap(model, base, mode="tangent"), torch.amp.GradScaler(device.type, 1024.0)
    for overflow in (1.0, math.inf, 1.0):
        opt.zero_grad()
        scaler.scale(loss_of(model) * overflow).backward()
        scaler.step(opt)
        scaler.update()
    train(plain, wrap(plain, base, mode="tangent"), 2)
    assert_same(model, plain)
    assert [row["global_step"] for row in opt.pop_step_stats()] == [1, 1, 2, 2]


def test_every_kind_of_hook_runs_once():
    opt, calls = wrap(model := network()), []
    kinds = [f"{a}_{b}" for a in ("step", "state_dict", "load_state_dict") for b in ("pre", "post")]
    for kind in kinds:
        getattr(opt, f"register_{kind}_hook")(lambda own, *_, kind=kind: calls.append((own, kind)))
    train(model, opt, 1)
    opt.load_state_dict(opt.state_dict())
    assert calls == [(opt, kind) for kind in kinds]


def test_a_schedule_free_base_is_switched_through_the_wrapper():
    schedulefree = pytest.importorskip("schedulefree")
    model = network()
    base = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01)
    opt = TraceLogRG(base, model, "tangent", watch_every_steps=None)
    opt.set_supports(RANKS)
    opt.train()
    train(model, opt, 3)
    stepped = model[0].weight.detach().clone()
    opt.eval()
    assert not torch.allclose(model[0].weight, stepped)
    opt.train()
    torch.testing.assert_close(model[0].weight, stepped)
    assert not hasattr(wrap(model), "train")


def test_the_exact_model_is_reached_and_is_corrected_with_the_parameters():
    def exact(model, opt):
        with opt.using_exact():
            return model[2].weight.detach().clone()

    model, plain = network(), network()
    opt, base = wrap(model, "EF21MuonSign", mode="tangent"), BASES["EF21MuonSign"](plain)
    train(model, opt, 1), train(plain, base, 1)
    correction = model[2].weight - plain[2].weight
    assert correction.any()
    wanted = exact(model, opt)
    assert not torch.allclose(wanted, model[2].weight)
    torch.testing.assert_close(wanted, exact(plain, base) + correction)
    opt.restore_exact()
    assert torch.equal(model[2].weight, wanted)


def test_stepping_in_the_backward_pass_is_refused():
    with pytest.raises(RuntimeError, match="completed step"):
        wrap(network(), "Muon").in_backward()


@pytest.mark.parametrize("named", [False, True])
def test_parameters_that_a_framework_replaces_keep_their_ranks(named):
    model, plain = network(), network()
    base = BASES["SGD"](model)
    opt = TraceLogRG(
        base, model.named_parameters() if named else model, "tangent", watch_every_steps=None
    )
    opt.set_supports(RANKS)
    model.load_state_dict(network().state_dict(), assign=True)
    base.param_groups[0]["params"] = list(model.parameters())
    train(model, opt, 2), train(plain, wrap(plain, mode="tangent"), 2)
    assert_same(model, plain)


def test_a_parameter_that_moves_to_another_group_keeps_its_rank():
    model, plain = network(), network()
    opt = wrap(model, mode="tangent")
    opt.add_param_group({"params": opt.param_groups[0]["params"].pop(0)})
    train(model, opt, 2), train(plain, wrap(plain, mode="tangent"), 2)
    assert_same(model, plain)


def test_a_correction_is_seen_by_autograd(device):
    model = network(device)
    opt = wrap(model, mode="tracking", max_correction_ratio=None)
    loss = loss_of(model)
    opt.step()  # there is no gradient, so only the wrapper writes
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_frozen_and_low_rank_layers_are_left_alone_and_say_so():
    model, plain = network(), network()
    opt = wrap(model, ranks={"0": 2, "2": 7}, mode="tracking", max_correction_ratio=None)
    for each in (model, plain):
        each[2].requires_grad_(False)
    with pytest.warns(RuntimeWarning, match="can correct no layer.*min_retained=3.*frozen"):
        train(model, opt, 1)
    train(plain, BASES["SGD"](plain), 1)
    assert_same(model, plain)
    assert [row["status"] for row in opt.pop_step_stats()] == ["skipped", "skipped"]


def test_supports_are_updated_whole_or_not_at_all():
    opt = wrap(network())
    for ranks, message in (
        ({"4": 3, "fc9": 3}, "'fc9' names no parameter"),
        ({"4": 3, "0": 13}, "from 1 to 12, not 13"),
        ({"0.bias": 1}, "must be a matrix"),
    ):
        with pytest.raises(ValueError, match=message):
            opt.set_supports(ranks)
    opt.set_supports({"0": None})
    assert opt.get_supports() == {"2.weight": 7}


def test_a_due_step_without_ranks_raises_before_anything_moves():
    opt = wrap(model := network(), ranks=None)
    with pytest.raises(RuntimeError, match="no layer has a rank"):
        train(model, opt, 1)
    assert_same(model, network())


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "both"},
        {"normalization": None},
        {"gamma": 2},
        {"correction_scale": -1},
        {"max_correction_ratio": 0},
        {"ridge_relative": "small"},
        {"min_retained": 0},
        {"apply_every_steps": 1.5},
        {"warmup_steps": -1},
        {"watch_every_steps": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        wrap(network(), **options)


def test_a_wrong_model_or_base_is_explained():
    model, table = network(), nn.Embedding(20, 10)
    base = BASES["SGD"](model)
    with pytest.raises(TypeError, match="wraps another optimizer"):
        TraceLogRG(model.parameters(), model)
    with pytest.raises(TypeError, match="named_parameters"):
        TraceLogRG(base, model.parameters())
    with pytest.raises(ValueError, match="holds none of the model's parameters"):
        TraceLogRG(base, network())
    with pytest.raises(ValueError, match="no Linear, convolution or attention weight"):
        TraceLogRG(BASES["SGD"](table), table)
