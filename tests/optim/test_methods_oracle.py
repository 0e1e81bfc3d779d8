"""Each method against its plain torch form, and its fused kernels against its definition."""

import pytest
import torch

import rgkernels
from rgkernels.core.iteration import POLAR_EXPRESS
from tests.accuracy import real_gradients, relative_error
from tests.optim.method_runs import BARE, Run, direction, each_method, gaussians
from tests.optim.oracle import Oracle

OPTIONS = {"lr": 0.05, "weight_decay": 0.5, "momentum": 0.8}

# A stored shape, its group's keys, and the logical matrices of such a tensor.
LAYOUTS = {
    "wide": ((7, 19), {}, lambda t: [t]),
    "tall": ((19, 7), {}, lambda t: [t]),
    "stack": ((2, 3, 6, 9), {"batch_dims": 2}, lambda t: t.flatten(0, 1)),
    "conv1d": ((6, 3, 5), {"batch_dims": 0}, lambda t: [t.flatten(1)]),
    "split": ((20, 8), {"split": (12, 5, 3)}, lambda t: t.split((12, 5, 3))),
    "transposed": ((7, 19), {"transposed": True}, lambda t: [t.T]),
    "transposed split": ((6, 18), {"transposed": True, "split": 3}, lambda t: t.T.chunk(3)),
    "split stack": ((2, 10, 4), {"batch_dims": 1, "split": 2}, lambda t: t.reshape(4, 5, 4)),
    "channels_last": ((6, 4, 3, 3), {}, lambda t: [t.flatten(1)]),
}


def assert_follows_oracle(method, device, layout="wide", ours=None, theirs=None, **options):
    shape, group, matrices = LAYOUTS[layout]
    start, *gradients = gaussians(6, *shape, device=device)
    if layout == "channels_last":
        start, *gradients = (t.to(memory_format=torch.channels_last) for t in (start, *gradients))
    options = OPTIONS | options
    result = Run(method, start, group, **options, **ours or {}).feed(*gradients)

    expected = [matrix.clone() for matrix in matrices(start)]
    oracle = Oracle(expected, method, **options, **theirs or {})
    for gradient in gradients:
        for param, part in zip(expected, matrices(gradient), strict=True):
            param.grad = part
        oracle.step()
    torch.testing.assert_close(list(matrices(result)), expected, rtol=0, atol=1e-9)


@each_method
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_logical_matrix_moves_as_if_alone(device, method, layout):
    assert_follows_oracle(method, device, layout)


@each_method
@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": False},
        {"momentum": 0.0},
        {"momentum": 0.0, "nesterov": False},
        {"weight_decay": 0.0},
        {"decoupled_weight_decay": False},
        {"cautious_weight_decay": True},
    ],
    ids=str,
)
def test_each_kind_of_momentum_and_decay_is_as_defined(device, method, options):
    assert_follows_oracle(method, device, **options)


@each_method
def test_polar_express_reaches_every_method(device, method):
    theirs = {"steps": POLAR_EXPRESS, "margin": 1.01}
    assert_follows_oracle(method, device, ours={"ns_coefficients": "polar_express"}, theirs=theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("equilibrate", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
def test_normuon_options_are_as_defined(device, layout, equilibrate, renormalize):
    options = {"equilibrate": equilibrate, "renormalize": renormalize, "beta2": 0.6}
    assert_follows_oracle("NorMuon", device, layout, cautious_weight_decay=True, **options)


@pytest.fixture(params=["real", "with zeros"])
def gradient(request, kernel_device):
    if request.param == "real":
        return real_gradients()[0].to(kernel_device)
    sparse = torch.randn(37, 83) * (torch.rand(37, 83) < 0.7)
    sparse[5], sparse[:, 9] = 0.0, -0.0
    return sparse.to(kernel_device)


def compressed(y):
    return y.abs().mean() * y.sign()


def test_the_fused_stages_are_those_of_the_definitions(gradient):
    """A sign magnifies polar's rounding, so each stage is given the same back end's polar."""

    def polar(y):
        return direction("Muon", y)

    signs = gradient.sign()
    assert torch.equal(direction("SignSGD", gradient), signs)
    assert torch.equal(direction("SignMuon", gradient), polar(gradient).sign())
    assert torch.equal(direction("MuonUSign", gradient), polar(signs))
    assert torch.equal(direction("MuonSign", gradient), polar(signs).sign())
    torch.testing.assert_close(direction("EF21SignMuon", gradient), compressed(polar(gradient)))

    run = Run("EF21MuonUSign", torch.zeros_like(gradient), **BARE)
    moved = -run.feed(gradient)
    assert relative_error(run.state["grad_estimator"], compressed(gradient)) < 1e-6
    assert torch.equal(moved, polar(run.state["grad_estimator"]))
    torch.testing.assert_close(direction("EF21MuonSign", gradient), compressed(moved))

    o = polar(gradient)
    rms = o.square().mean(int(o.shape[0] >= o.shape[1]), keepdim=True).mul(0.1).clamp(min=1e-10)
    even = o / rms.sqrt()
    torch.testing.assert_close(direction("NorMuon", gradient), even * o.norm() / even.norm())


@each_method
@pytest.mark.parametrize(
    "decay", [{}, {"decoupled_weight_decay": False}, {"cautious_weight_decay": True}], ids=str
)
def test_kernels_and_fallback_agree_on_identical_inputs(gradient, method, decay):
    """With no Newton-Schulz step, all that is left is the stages that must agree closely."""

    def outcome():
        run = Run(method, gradient.roll(1, 0), ns_steps=0, precision="float32", **OPTIONS, **decay)
        return run.feed(gradient, gradient.flip(1)), run.state

    result = outcome()
    with rgkernels.use_backend("torch"):
        torch.testing.assert_close(result, outcome(), rtol=1e-4, atol=1e-6)
