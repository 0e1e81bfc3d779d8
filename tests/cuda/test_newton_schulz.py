"""Every Triton kernel, in each of its forms, under the accuracy contract."""

import pytest
import torch

import rgkernels
from rgkernels.backends import fallback
from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.schedule import fits_float16, runs
from rgkernels.backends.cuda.tiles import LONGEST_SIDE, form_of, padded
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, make_iteration
from tests.accuracy import (
    assert_bounded,
    assert_contract,
    degenerate_matrices,
    plain_iteration,
    real_gradients,
    relative_error,
    spiked_matrix,
)
from tests.ops.test_polar import polar_on, schedules

# Each whole tile; then wide, tall and square in one family, and in families of 2 and 3 tiles.
SHAPES = [(1, 1), (31, 17), (33, 64), (127, 65), (3, 130), (200, 61), (70, 190), (130, 129)]


def assert_contracts(device, matrices, schedule=DEFAULT_COEFFICIENTS, **options):
    for result, matrix in zip(polar_on(device, matrices, schedule), matrices, strict=True):
        assert_contract(result, matrix, schedule, **options)


@schedules
def test_a_mixed_batch_is_the_iteration_in_float64_and_the_fallbacks(gpu, schedule):
    matrices = [torch.randn(shape) for shape in [*SHAPES, (3, 130), (31, 17)]]
    with rgkernels.use_backend("torch"):
        references = rgkernels.polar(matrices, schedule, precision="float32")
    results = polar_on(gpu, matrices, schedule)
    for result, reference, matrix in zip(results, references, matrices, strict=True):
        assert_contract(result, matrix, schedule)
        assert relative_error(result, reference) < 0.02


def test_contract_holds_on_real_gradients(gpu):
    assert_contracts(gpu, [real_gradients()[i] for i in (0, 1, 3, 9)])


@schedules
def test_contract_holds_on_degenerate_matrices_in_the_gram_form(gpu, schedule):
    assert_contracts(gpu, list(degenerate_matrices(40, 130).values()), schedule, degenerate=True)


@schedules
def test_contract_holds_where_many_singular_values_are_large(gpu, schedule):
    spikes = torch.linspace(0.5, 1, 128).tolist()
    assert_contracts(gpu, [spiked_matrix(256, 384, spikes, bulk=0.0018)], schedule)


@pytest.mark.slow
@schedules
def test_contract_holds_in_the_large_tiles(gpu, schedule):
    real = real_gradients()[2].repeat(1, 4) * torch.rand(520, 768)
    assert_contracts(gpu, [real, torch.randn(700, 513)], schedule)


@pytest.mark.slow
@schedules
@pytest.mark.parametrize("cols", [20, 129])
def test_contract_holds_where_no_rounding_error_averages_out(gpu, schedule, cols):
    assert_contracts(gpu, [torch.randn(1 + i % 4, cols) for i in range(24)], schedule)


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "steps"), [(DEFAULT_COEFFICIENTS, 30), ("polar_express", 20)])
def test_a_long_schedule_stays_bounded_in_the_gram_form(gpu, schedule, steps):
    matrices = [*degenerate_matrices(40, 130).values(), real_gradients()[0]]
    for result in polar_on(gpu, matrices, schedule, ns_steps=steps):
        assert_bounded(result, schedule, steps)


@pytest.mark.parametrize(
    ("schedule", "steps"), [(DEFAULT_COEFFICIENTS, 1), ((1.5, -0.5, 0.0), 7)], ids=["1", "cubic"]
)
def test_other_schedules_end_in_the_right_half_of_the_workspace(gpu, schedule, steps):
    matrices = [torch.randn(shape) for shape in [(9, 20), (9, 130)]]
    results = polar_on(gpu, matrices, schedule, ns_steps=steps)
    for result, matrix in zip(results, matrices, strict=True):
        assert (
            relative_error(result, plain_iteration(matrix, torch.float64, schedule, steps)) < 0.01
        )


def test_a_norm_far_below_eps_is_not_flushed_to_zero(gpu):
    scales = [1e-9, 1e-11, 1e-30]
    assert_contracts(gpu, [torch.randn(9, cols) * scale for cols in (20, 130) for scale in scales])


def test_a_result_does_not_depend_on_its_batch(gpu):
    matrices = [torch.randn(shape) for shape in [(130, 9), (9, 20), (9, 130), (20, 7)]]
    matrices[0][0, 0] = matrices[1][0, 0] = torch.nan
    together = polar_on(gpu, matrices)
    assert all(result.isnan().all() for result in together[:2])
    for result, matrix in zip(together[2:], matrices[2:], strict=True):
        assert torch.equal(result, polar_on(gpu, [matrix])[0])


def test_both_built_in_schedules_restart_after_two_steps():
    for schedule, lengths in ((DEFAULT_COEFFICIENTS, [2, 3]), ("polar_express", [2, 2, 1])):
        iteration = make_iteration(schedule, 5, 1e-7, "auto")
        assert [len(run) for run in runs(iteration, square=False)] == lengths
        assert fits_float16(make_iteration(schedule, 100, 1e-7, "auto"))


@pytest.mark.parametrize(
    ("shape", "schedule"),
    [((4, 9), (300.0, 0, 0)), ((4, 9), (0.01, 0, 0)), ((1, LONGEST_SIDE), DEFAULT_COEFFICIENTS)],
)
def test_what_the_workspace_cannot_hold_is_left_to_torch(gpu, monkeypatch, shape, schedule):
    monkeypatch.setattr(runtime, "triton_kernels", None)
    y = torch.randn(1, *shape, device=gpu)
    result = rgkernels.polar(y, schedule, ns_steps=2)
    fallback.polar([y], [y], make_iteration(schedule, 2, 1e-7, "auto"))
    assert torch.equal(result, y)


def test_padding_keeps_a_matrix_in_its_form():
    sides = [1, 32, 33, 64, 65, 128, 129, 192, 511, 512, 513, 640, 641]
    for shape in ((rows, cols) for rows in sides for cols in sides):
        assert form_of(*padded(*shape)) == form_of(*shape)
        assert padded(*padded(*shape)) == padded(*shape)
