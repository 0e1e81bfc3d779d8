"""What holds for the nine methods whatever the gradients are."""

import math

import pytest
import torch

import rgkernels
from rgkernels import optim
from tests.accuracy import relative_error
from tests.optim.method_runs import BARE, Run, direction, each_method, gaussians
from tests.optim.stepping import assert_same, through_a_file


def change_with_scale(method, scale, device, dtype, **options):
    start, *gradients = gaussians(5, 18, 35, device=device, dtype=dtype)
    plain, scaled = (
        Run(method, start, lr=0.1, eps=0, **options).feed(*(factor * g for g in gradients)) - start
        for factor in (1, scale)
    )
    return relative_error(scaled, plain)


@each_method
@pytest.mark.parametrize("scale", [1e-30, 3e30])
def test_the_gradients_scale_does_not_matter(device, method, scale):
    assert change_with_scale(method, scale, device, torch.float64) < 1e-12
    assert change_with_scale(method, scale, device, torch.float32, precision="float32") < 1e-4


# A sign after polar is left out here: the fast path's rounding can flip it.
@pytest.mark.parametrize("method", ["Muon", "SignSGD", "MuonUSign", "EF21MuonUSign", "NorMuon"])
@pytest.mark.parametrize("scale", [2.0**-90, 2.0**100])
def test_the_gradients_scale_does_not_matter_on_the_fast_path(kernel_device, method, scale):
    assert change_with_scale(method, scale, kernel_device, torch.float32) < 2e-3


@each_method
@pytest.mark.parametrize("nesterov", [False, True])
def test_ema_and_heavy_ball_momentum_give_one_trajectory(device, method, nesterov):
    start, *gradients = gaussians(9, 8, 13, device=device)
    velocity, heavy_ball = torch.zeros_like(start), []
    for gradient in gradients:
        velocity = 0.9 * velocity + gradient
        heavy_ball.append(gradient + 0.9 * velocity if nesterov else velocity)
    torch.testing.assert_close(
        Run(method, start, lr=0.1, momentum=0.9, nesterov=nesterov).feed(*gradients),
        Run(method, start, lr=0.1, momentum=0.0).feed(*heavy_ball),
    )


@each_method
def test_coupled_decay_turns_a_step_without_shortening_it(device, method):
    start, gradient = gaussians(2, 48, 80, device=device)

    def step(decay):
        options = {"weight_decay": decay, "decoupled_weight_decay": False, "precision": "exact"}
        run = Run(method, start, **BARE | options)
        moved = run.feed(gradient) - start
        assert torch.equal(run.param.grad, gradient)
        return moved

    plain, decayed = step(0.0), step(1.0)
    assert (decayed * start).sum() < (plain * start).sum() - 0.3 * plain.norm() * start.norm()
    # The methods that end in C have the length of a mean magnitude, which varies a little.
    tolerance = 0.02 if method in ("EF21SignMuon", "EF21MuonSign") else 1e-9
    assert float(decayed.norm() / plain.norm()) == pytest.approx(1, abs=tolerance)


@each_method
def test_cautious_decay_shrinks_only_what_the_step_shrinks(kernel_device, method):
    start, gradient = gaussians(2, 21, 50, device=kernel_device, dtype=torch.float32)

    def exact_model(**decay):
        run = Run(method, start, lr=0.5, **decay)
        return run.feed(gradient) + run.state.get("exact_residual", 0)

    plain = exact_model(weight_decay=0.0)
    shrinking = (start - plain) * start >= 0
    assert 0.3 < shrinking.float().mean() < 0.7
    torch.testing.assert_close(exact_model(weight_decay=0.2), plain - 0.1 * start)
    torch.testing.assert_close(
        exact_model(weight_decay=0.2, cautious_weight_decay=True), plain - 0.1 * start * shrinking
    )


@pytest.mark.parametrize("method", ["EF21SignMuon", "EF21MuonUSign", "EF21MuonSign"])
def test_the_ef21_error_contracts(kernel_device, method):
    """Each step takes |R|_1^2 / size from |R|^2, where R is the error."""
    (gradient,) = gaussians(1, 24, 40, device=kernel_device, dtype=torch.float32)
    after_polar = method == "EF21SignMuon"
    target = direction("Muon", gradient) if after_polar else gradient
    run, error = Run(method, torch.zeros_like(gradient), **BARE), target
    for _ in range(8):
        promised = error.square().sum() - error.abs().sum() ** 2 / error.numel()
        run.feed(gradient)
        error = target - run.state["dir_estimator" if after_polar else "grad_estimator"]
        assert float(error.square().sum()) == pytest.approx(float(promised), rel=1e-4)


@pytest.mark.parametrize("shape", [(64, 256), (200, 50), (96, 144)])
@pytest.mark.parametrize(
    ("coefficients", "band"),
    [((3.4445, -4.775, 2.0315), (0.67, 1.21)), ("polar_express", (0.85, 1.15))],
)
def test_five_steps_give_the_direction_with_singular_values_in_a_band(
    device, shape, coefficients, band
):
    (gradient,) = gaussians(1, *shape, device=device, dtype=torch.float32)
    result = direction("Muon", gradient, ns_coefficients=coefficients)
    exact = rgkernels.polar(gradient, precision="exact")
    assert torch.cosine_similarity(result.flatten(), exact.flatten(), dim=0) > 0.97
    values = torch.linalg.svdvals(result)
    assert band[0] < values.min() < values.max() < band[1]


@each_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_resume_is_exact(device, method, dtype):
    start, *gradients = gaussians(7, 12, 20, device=device, dtype=dtype)
    whole = Run(method, start, lr=0.01, seed=5)
    halfway = whole.feed(*gradients[:3])
    resumed = Run(method, halfway)
    resumed.optimizer.load_state_dict(through_a_file(whole.optimizer.state_dict()))
    assert torch.equal(resumed.feed(*gradients[3:]), whole.feed(*gradients[3:]))
    assert_same(resumed.state, whole.state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_row_with_no_gradient_does_not_move_under_signsgd(kernel_device, dtype):
    start, *gradients = gaussians(5, 9, 37, device=kernel_device, dtype=dtype)
    for gradient in gradients:
        gradient[4] = 0
    result = Run("SignSGD", start, lr=1.0, weight_decay=0).feed(*gradients)
    assert (result != start).any(dim=1).tolist() == [row != 4 for row in range(9)]


@each_method
def test_a_zero_gradient_leaves_only_the_decay(kernel_device, method):
    (start,) = gaussians(1, 9, 37, device=kernel_device, dtype=torch.float32)
    run = Run(method, start, lr=0.5, weight_decay=0.2)
    result = run.feed(torch.zeros_like(start))
    torch.testing.assert_close(result + run.state.get("exact_residual", 0), 0.9 * start)
    assert all(value.isfinite().all() for value in run.state.values())


@each_method
def test_weights_loaded_in_mid_run_stay_loaded(device, method):
    start, loaded, *gradients = gaussians(10, 12, 20, device=device)
    edited, untouched = (Run(method, start, lr=0.01, weight_decay=0) for _ in range(2))
    edited.feed(*gradients[:4])
    replaced = untouched.feed(*gradients[:4])
    edited.param.data.copy_(loaded)
    torch.testing.assert_close(
        edited.feed(*gradients[4:]) - loaded, untouched.feed(*gradients[4:]) - replaced
    )


@each_method
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_not_finite_never_becomes_a_sign(kernel_device, method, poison, dtype):
    start, gradient = gaussians(2, 20, 33, device=kernel_device, dtype=dtype)

    def outcome(value):
        params = [torch.nn.Parameter(start.clone()) for _ in range(3)]
        for param in params:
            param.grad = gradient.clone()
        params[1].grad[19, 32] = value
        getattr(optim, method)(params, lr=0.1).step()
        return params

    clean, poisoned = outcome(1.0), outcome(poison)
    assert (poisoned[1][19, 32] if method == "SignSGD" else poisoned[1]).isnan().all()
    assert torch.equal(poisoned[0], clean[0])
    assert torch.equal(poisoned[2], clean[2])
