"""`rgkernels.polar` under torch's compiler, transforms and autograd."""

import pytest
import torch

import rgkernels
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS
from tests.accuracy import plain_iteration, relative_error

OPTIONS = [
    {},
    {"ns_coefficients": "polar_express"},
    {"ns_coefficients": [(3.0, -3.2, 1.2), (1.5, -0.5, 0.0)], "ns_steps": 2, "eps": 50.0},
    {"precision": "exact"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(3, 5), (2, 4, 3)], ids=str)
def test_the_gradient_is_the_derivative(options, shape):
    y = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda y: rgkernels.polar(y, **options), [y])
    assert torch.autograd.gradgradcheck(
        lambda y: rgkernels.polar(y, **options), [y], fast_mode=True
    )


@pytest.mark.parametrize("scale", [1.0, 1e25])
def test_the_fast_paths_gradient_is_that_of_the_iteration(device, scale):
    y, weights = (torch.randn(30, 70) * scale).to(device).requires_grad_(), torch.randn(30, 70)
    exact = y.detach().cpu().double().requires_grad_()
    (rgkernels.polar(y).cpu() * weights).sum().backward()
    (plain_iteration(exact) * weights).sum().backward()
    assert relative_error(y.grad, exact.grad) < 1e-3


def test_a_list_and_zeros_have_gradients():
    inputs = [torch.zeros(3, 4, requires_grad=True), torch.randn(5, 2).bfloat16().requires_grad_()]
    sum(x.sum() for x in rgkernels.polar([*inputs, torch.ones(2, 2)])).backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in inputs)


def test_opcheck():
    for x in ([torch.randn(4, 6, requires_grad=True)], [torch.randn(2, 5, 3).mT, torch.ones(2, 2)]):
        arguments = (x, "one", list(DEFAULT_COEFFICIENTS), 5, 1e-7, "auto")
        torch.library.opcheck(torch.ops.rgkernels.polar, arguments)


def test_vmap_and_func_grad():
    stack, weights = torch.randn(6, 3, 9), torch.randn(6, 9)
    mapped = torch.vmap(rgkernels.polar, in_dims=1)(stack)
    assert torch.equal(mapped, rgkernels.polar(stack.movedim(1, 0).contiguous()))
    per_sample = torch.vmap(torch.func.grad(lambda y: (rgkernels.polar(y) * weights).sum()), 1)(
        stack
    )
    whole = stack.movedim(1, 0).clone().requires_grad_()
    (rgkernels.polar(whole) * weights).sum().backward()
    torch.testing.assert_close(per_sample, whole.grad)


def test_forward_mode_is_refused_and_not_silently_zero():
    with pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
        torch.func.jvp(rgkernels.polar, (torch.randn(3, 4),), (torch.ones(3, 4),))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_optimizer_of_ones_own_compiles_whole_and_runs_the_kernels(backend):
    def update(weights, grads):
        for weight, direction in zip(weights, rgkernels.polar(grads, "polar_express"), strict=True):
            weight.sub_(direction + rgkernels.polar(direction.T).T * 0)

    compiled = torch.compile(update, fullgraph=True, backend=backend)
    for rows in (9, 20):
        grads = [torch.randn(rows, 30), torch.randn(40, 8)]
        weights = [torch.zeros_like(grad) for grad in grads]
        compiled(weights, grads)
        assert all(map(torch.equal, weights, (-d for d in rgkernels.polar(grads, "polar_express"))))


def test_a_compiled_function_has_the_gradient():
    y = torch.randn(5, 9, requires_grad=True)
    function = lambda y: rgkernels.polar(y, ns_steps=3).sin().sum()  # noqa: E731
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(y), y) for f in (function, compiled)))
