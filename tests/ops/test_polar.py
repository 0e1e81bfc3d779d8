import pytest
import torch

import rgkernels
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, POLAR_EXPRESS
from tests.accuracy import (
    assert_bounded,
    assert_contract,
    degenerate_matrices,
    plain_iteration,
    real_gradients,
    relative_error,
)

schedules = pytest.mark.parametrize(
    "schedule", [DEFAULT_COEFFICIENTS, "polar_express"], ids=["default", "express"]
)
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# Around every edge of the kernels: thin, a tile, square, a chunk and a slab.
ODD_SHAPES = [
    *[(1, 1), (1, 7), (9, 1), (2, 2), (4, 3), (3, 20000), (17001, 4), (5, 5), (5, 33), (47, 6)],
    *[(16, 16), (17, 15), (31, 33), (32, 64), (100, 37), (65, 130), (129, 127), (7, 40001)],
    *[(40, 1025), (7000, 41), (260, 1100)],
]


def polar_on(device, matrices, *args, **options):
    return [x.cpu() for x in rgkernels.polar([m.to(device) for m in matrices], *args, **options)]


@schedules
def test_contract_holds_on_random_matrices_of_mixed_shapes(kernel_device, schedule):
    matrices = [torch.randn(shape) for shape in ODD_SHAPES]
    for result, matrix in zip(polar_on(kernel_device, matrices, schedule), matrices, strict=True):
        assert_contract(result, matrix, schedule)


@schedules
def test_contract_holds_on_real_gradients(kernel_device, schedule):
    matrices = real_gradients()
    for result, matrix in zip(polar_on(kernel_device, matrices, schedule), matrices, strict=True):
        assert_contract(result, matrix, schedule)


@schedules
@pytest.mark.parametrize("shape", [(3, 50), (8, 5), (64, 64), (48, 200), (300, 90)], ids=str)
def test_contract_holds_on_degenerate_matrices(kernel_device, schedule, shape):
    for matrix in degenerate_matrices(*shape).values():
        result = rgkernels.polar(matrix.to(kernel_device), schedule)
        assert_contract(result, matrix, schedule, degenerate=True)


@pytest.mark.slow
@schedules
@pytest.mark.parametrize("shape", [(1100, 1090), (2500, 1030)], ids=str)
def test_contract_holds_on_large_degenerate_matrices(device, schedule, shape):
    for name in ("constant", "two levels", "rank 3", "huge column"):
        matrix = degenerate_matrices(*shape)[name]
        result = rgkernels.polar(matrix.to(device), schedule)
        assert_contract(result, matrix, schedule, degenerate=True)


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [(DEFAULT_COEFFICIENTS, n) for n in (0, 1, 2, 3, 4, 7, 12, 40)]
    + [("polar_express", 6), ("polar_express", 30), ((1.5, -0.5, 0.0), 30)],
    ids=str,
)
def test_any_number_of_steps_stays_bounded(device, schedule, steps):
    matrices = [*degenerate_matrices(24, 90).values(), *degenerate_matrices(2, 9).values()]
    for result in polar_on(device, [*matrices, real_gradients()[0]], schedule, ns_steps=steps):
        assert_bounded(result, schedule, steps)


@pytest.mark.parametrize("steps", [0, 1, 2, 4, 7])
def test_each_step_takes_its_own_coefficients(device, steps):
    schedule = ([(3.0, -3.2, 1.2), (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)] * 3)[:steps] or (1, 0, 0)
    matrices = [torch.randn(shape) for shape in [(20, 90), (30, 30), (50, 3)]]
    results = polar_on(device, matrices, schedule, ns_steps=steps)
    for result, matrix in zip(results, matrices, strict=True):
        assert (
            relative_error(result, plain_iteration(matrix, torch.float64, schedule, steps)) < 0.02
        )


def test_polar_express_is_its_table_after_a_margin(device):
    y = torch.randn(9, 30, dtype=torch.float64, device=device)
    table = [*POLAR_EXPRESS, POLAR_EXPRESS[-1]]
    by_hand = rgkernels.polar(y, table, eps=1.01 * float(y.norm()), ns_steps=6)
    torch.testing.assert_close(rgkernels.polar(y, "polar_express", ns_steps=6), by_hand)


@schedules
@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [(torch.float32, "float32", 1e-3), (torch.float64, "auto", 1e-11)],
)
def test_higher_precisions_are_precise(device, schedule, dtype, precision, tolerance):
    matrices = [gradient.to(dtype) for gradient in real_gradients()]
    results = polar_on(device, matrices, schedule, precision=precision)
    for result, matrix in zip(results, matrices, strict=True):
        assert relative_error(result, plain_iteration(matrix, torch.float64, schedule)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rank", [1, 3, 20])
def test_exact_is_the_polar_factor_without_the_null_space(device, dtype, rank):
    u, v = (torch.linalg.qr(torch.randn(n, rank, dtype=torch.float64)).Q for n in (20, 45))
    y = (u * torch.logspace(0, -2, rank, dtype=torch.float64)) @ v.T
    assert relative_error(rgkernels.polar(y.to(device, dtype), precision="exact"), u @ v.T) < 1e-5


def test_a_lowered_matmul_precision_or_autocast_does_not_break_the_contract(device):
    matrix = real_gradients()[3]
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            result = rgkernels.polar(matrix.to(device))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert result.dtype == torch.float32
    assert_contract(result, matrix)


@pytest.mark.parametrize("shape", [(3, 9), (20, 20), (20, 90)], ids=str)
@pytest.mark.parametrize("scale", [1e-41, 1e-30, 1e-12, 1e4, 1e15, 1e30, 5e37])
def test_the_norm_neither_overflows_nor_underflows(kernel_device, shape, scale):
    y = (torch.randn(shape, dtype=torch.float64) * scale).float()
    assert_contract(rgkernels.polar(y.to(kernel_device), eps=0.0), y.double() / scale)


def test_eps_floors_the_norm(device):
    y = torch.randn(20, 50) * 1e-11
    result = rgkernels.polar(y.to(device))
    assert relative_error(result, plain_iteration(y)) < 0.02
    assert result.norm() < 0.5 * plain_iteration(y * 1e11).norm()


@pytest.mark.parametrize("eps", [0.0, 1e-7])
@pytest.mark.parametrize("precision", ["auto", "float32", "exact"])
def test_zeros_give_zeros(device, eps, precision):
    zeros = [torch.zeros(shape) for shape in [(2, 3), (20, 20), (70, 9)]]
    assert not any(x.any() for x in polar_on(device, zeros, eps=eps, precision=precision))


@pytest.mark.parametrize("shape", [(30, 70), (70, 30), (30, 30)], ids=str)
def test_a_row_or_column_of_zeros_stays_zero(kernel_device, shape):
    y = torch.randn(shape, device=kernel_device)
    y[3], y[:, 5] = 0, 0
    result = rgkernels.polar(y)
    assert not result[3].any()
    assert not result[:, 5].any()


@pytest.mark.parametrize("precision", ["auto", "exact"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("shape", [(1, 5), (20, 20), (70, 9)], ids=str)
def test_a_broken_matrix_becomes_nan_and_spares_its_stack(kernel_device, shape, poison, precision):
    stack = torch.randn(3, *shape, device=kernel_device)
    clean = rgkernels.polar(stack, precision=precision)
    stack[1, 0, 2] = poison
    result = rgkernels.polar(stack, precision=precision)
    assert result[1].isnan().all()
    assert torch.equal(result[::2], clean[::2])


def test_a_diverging_schedule_is_not_laundered_by_the_integers(kernel_device):
    y = torch.randn(20, 50, device=kernel_device)
    assert not rgkernels.polar(y, (30.0, 5.0, 5.0), ns_steps=8).isfinite().any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_dtype_and_strides_come_back_as_given_and_untouched(device, dtype):
    base = torch.randn(2, 3, 40, 66).to(device, dtype)
    views = [base, base.mT, base[0, 1, ::2, 1::3], base[0, 0, :1].expand(9, 66), base[:, :0]]
    before = base.clone()
    for result, view in zip(rgkernels.polar(views), views, strict=True):
        assert (result.shape, result.dtype, result.device) == (view.shape, dtype, view.device)
        matrices = (tensor.reshape(-1, *view.shape[-2:]) for tensor in (result, view))
        for x, y in zip(*matrices, strict=True):
            assert_contract(x, y, degenerate=0 in view.stride())
    assert torch.equal(base, before)


def test_a_lazily_negated_view_is_read_by_its_values(device):
    y = torch.randn(6, 9, device=device)
    assert torch.equal(rgkernels.polar(torch._neg_view(y)), rgkernels.polar(-y))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(3), {}, "matrix or a stack"),
        ([torch.ones(2, 2), "no"], {}, r"x\[1\] must be a tensor"),
        (torch.ones(2, 2, dtype=torch.int64), {}, "int64"),
        (torch.ones(2, 2, dtype=torch.complex64), {}, "complex64"),
        (torch.eye(2).to_sparse(), {}, "sparse"),
        (torch.eye(2), {"ns_steps": -1}, "ns_steps"),
        (torch.eye(2), {"ns_steps": 2.5}, "ns_steps"),
        (torch.eye(2), {"eps": -1.0}, "eps"),
        (torch.eye(2), {"precision": "half"}, "precision"),
        (torch.eye(2), {"ns_coefficients": (1, 2)}, "exactly 3"),
        (torch.eye(2), {"ns_coefficients": (1, 2, torch.nan)}, "finite"),
        (torch.eye(2), {"ns_coefficients": "express"}, "polar_express"),
        (torch.eye(2), {"ns_coefficients": [(1, 2, 3)] * 2}, "pass ns_steps=2"),
        (torch.eye(2), {"ns_coefficients": "polar_express", "ns_steps": 4}, "overshoot"),
    ],
)
def test_bad_input_names_its_cause(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rgkernels.polar(x, **options)
