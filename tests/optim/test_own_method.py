"""A method of one's own, and the built-in methods' `direction`s against their kernels."""

import copy

import pytest
import timm.optim
import torch

import rgkernels
from rgkernels import optim
from rgkernels.core.operands import Stage, Stages
from rgkernels.optim import MatrixOptimizer, Muon
from tests.accuracy import relative_error
from tests.optim.method_runs import Run, each_method, gaussians
from tests.optim.own_methods import Damped, unfused
from tests.optim.stepping import assert_same, mixed, parameters, resumed, run, snapshot
from tests.optim.test_methods_oracle import LAYOUTS
from tests.test_docs import ROOT, python_blocks


@each_method
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_direction_is_what_its_kernels_compute(device, method, layout, monkeypatch):
    shape, group, _ = LAYOUTS[layout]
    start, *gradients = gaussians(4, *shape, device=device)
    if layout == "channels_last":
        start = start.to(memory_format=torch.channels_last)
    options = {"lr": 0.05, "cautious_weight_decay": True, "ns_steps": 4}
    options |= {"equilibrate": True, "renormalize": True} if method == "NorMuon" else {}
    fused = Run(method, start, group, **options)
    monkeypatch.setattr(optim, "Hooked", unfused(optim.METHODS[method]), raising=False)
    hooked = Run("Hooked", start, group, **options)
    assert hooked.optimizer._settings(hooked.optimizer.param_groups[0]).direction
    torch.testing.assert_close(hooked.feed(*gradients), fused.feed(*gradients), rtol=0, atol=1e-9)
    torch.testing.assert_close(hooked.state, fused.state, rtol=0, atol=1e-9)


def test_overriding_a_direction_turns_the_kernels_off_and_nothing_else_does():
    class Reversed(Muon):
        def direction(self, m, state, group):
            return -super().direction(m, state, group)

    class Quiet(Muon):
        pass

    (start,) = parameters((6, 9))
    moves = [
        snapshot(run(method(parameters((6, 9)), weight_decay=0), [0]))[0]["param"] - start
        for method in (Muon, Reversed, Quiet)
    ]
    torch.testing.assert_close(moves[1], -moves[0])
    assert torch.equal(moves[2], moves[0])
    assert [m([start]).param_groups[0]["method"] for m in (Reversed, Quiet)] == ["Reversed", "Muon"]


def test_matrices_of_one_shape_share_a_call_and_step_as_if_alone(device):
    shapes = [(6, 9), (9, 6), (6, 9), (6, 9)]
    together = run(Damped(parameters(*shapes, dtype=torch.float64, device=device), keep=0.9), [])
    alone = [copy.deepcopy(param) for param in together.param_groups[0]["params"]]
    singles = [Damped([param], keep=0.9) for param in alone]
    for seed in range(2):
        run(together, [seed])
        for param, twin, single in zip(
            together.param_groups[0]["params"], alone, singles, strict=True
        ):
            twin.grad = param.grad
            single.step()
    torch.testing.assert_close(snapshot(together), [snapshot(single)[0] for single in singles])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_resumes_exactly_in_any_dtype(dtype, device):
    saved = run(mixed(Damped, dtype, device, keep=0.7), range(2))
    fresh = resumed(mixed(Damped, dtype, device), saved)
    assert_same(snapshot(run(fresh, [2])), snapshot(run(saved, [2])))
    assert snapshot(fresh)[0]["energy"].dtype == torch.float32
    with pytest.raises(ValueError, match="energy, which would be lost"):
        mixed(Muon, dtype, device).load_state_dict(saved.state_dict())


def test_state_that_is_assigned_is_kept():
    class Lagging(MatrixOptimizer):
        buffers = ("last",)

        def direction(self, m, state, group):
            before, state["last"] = state["last"].clone(), m
            return before

    optimizer = run(Lagging(parameters((3, 4), (3, 4), (2, 2)), momentum=0), [0])
    for param in optimizer.param_groups[0]["params"]:
        assert torch.equal(optimizer.state[param]["last"], param.grad)


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        (lambda self, m, state, group: m[0], r"'wide'.*returned \(6, 10\)"),
        (lambda self, m, state, group: None, "returned None"),
        (lambda self, m, state, group: state.setdefault("new", m), "declare it in `buffers`"),
    ],
)
def test_a_faulty_direction_is_named(direction, message):
    with pytest.raises(RuntimeError, match=message):
        run(mixed(type("Faulty", (MatrixOptimizer,), {"direction": direction})), [0])


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"_stages": Stages(polar=False, after=Stage.EF21)}, "do not implement"),
        ({"_stages": Stages(before=Stage.EF21, after=Stage.SIGN)}, "do not implement"),
        ({"family": "spectral"}, "family"),
        ({"buffers": "energy"}, "tuple of names"),
        ({"buffers": ("step",)}, "tuple of names"),
    ],
)
def test_a_declaration_that_cannot_be_stepped_is_refused(declared, message):
    with pytest.raises(TypeError, match=message):
        type("Odd", (MatrixOptimizer,), declared)


def test_a_class_without_a_direction_or_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="define direction"):
        MatrixOptimizer(parameters((2, 2)))
    with pytest.raises(TypeError, match="'kept'"):
        Damped(parameters((2, 2)), kept=0.1)


def test_a_function_gives_lambda_and_stays_out_of_the_checkpoint():
    def build(**options):
        return Muon(parameters((6, 9)), lr=0.1, weight_decay=0, **options)

    saved = run(build(adjust_lr_fn=lambda m, n: m / n), [0])
    plain = run(build(adjust_lr_fn="none"), [0])
    start = parameters((6, 9))[0].detach()
    moves = [snapshot(optimizer)[0]["param"] - start for optimizer in (saved, plain)]
    torch.testing.assert_close(moves[0], moves[1] * 6 / 9)
    fresh = resumed(build(adjust_lr_fn=lambda m, n: m / n), saved)
    assert_same(snapshot(run(fresh, [1])), snapshot(run(saved, [1])))
    with pytest.raises(ValueError, match="function as its adjust_lr_fn"):
        resumed(build(), saved)


def test_the_manuals_adamuon_is_timms():
    namespace = {}
    (block,) = (b for b in python_blocks(ROOT / "docs" / "own-method.md") if "class AdaMuon" in b)
    exec(block, namespace)
    options = {"lr": 0.01, "weight_decay": 0.1, "momentum": 0.9, "nesterov": True}
    options["adjust_lr_fn"] = "match_rms_adamw"
    shapes = [(48, 96), (96, 32)]
    ours = namespace["AdaMuon"](parameters(*shapes), beta2=0.95, **options)
    theirs = timm.optim.Muon(
        parameters(*shapes), algo="adamuon", ns_coefficients="original", eps=1e-8, **options
    )
    # timm iterates in bfloat16, whose errors a first step, being a sign, would magnify.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            timm.optim.muon, "zeropower_via_newtonschulz", lambda g, *_, **__: rgkernels.polar(g)
        )
        results = [snapshot(run(optimizer, range(6))) for optimizer in (ours, theirs)]
    for mine, other, start in zip(*results, parameters(*shapes), strict=True):
        assert relative_error(mine["param"] - start, other["param"] - start) < 0.01
