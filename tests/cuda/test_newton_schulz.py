"""Every Triton kernel, and the library engine between our stages, under the accuracy contract."""

from dataclasses import replace

import pytest
import torch

import rgkernels
from rgkernels.backends import cuda, fallback
from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.families import gram_pieces
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, make_iteration
from rgkernels.core.overrides import overriding
from rgkernels.core.tables import Choice, shipped_tables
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

pytestmark = pytest.mark.usefixtures("engine")
# Each whole tile; then wide, tall and square in one family, and in families of 2 and 3 tiles.
SHAPES = [(1, 1), (31, 17), (33, 64), (127, 65), (3, 130), (200, 61), (70, 190), (130, 129)]


def assert_contracts(device, matrices, schedule=DEFAULT_COEFFICIENTS, **options):
    for result, matrix in zip(polar_on(device, matrices, schedule), matrices, strict=True):
        assert_contract(result, matrix, schedule, **options)


@schedules
def test_a_mixed_batch_is_the_iteration_in_float64_and_the_fallbacks(gpu, schedule):
    matrices = [torch.randn(shape) for shape in [*SHAPES, (3, 130), (31, 17)]]
    with overriding(backend="torch", engine=None):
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
    matrices = [real, torch.randn(700, 513)]
    shapes = {tuple(sorted(matrix.shape)): Choice("triton", 128) for matrix in matrices}
    with overriding(table=replace(shipped_tables()["sm_90"], device=gpu.type, shapes=shapes)):
        assert_contracts(gpu, matrices, schedule)


@pytest.mark.parametrize("shape", [(9, 2200), (2200, 70)], ids=str)
def test_contract_holds_where_the_gram_product_is_summed_in_pieces(gpu, engine, shape):
    assert gram_pieces((128, 2240)) == (3, 1024)
    matrix = torch.randn(shape) * torch.linspace(0, 1, shape[1])
    (ran,) = cuda.engines(
        [matrix[None].to(gpu)], make_iteration(DEFAULT_COEFFICIENTS, 5, 0, "auto")
    )
    assert ran.name == engine
    assert_contracts(gpu, [matrix])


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


def test_a_long_schedule_pays_what_a_tiny_matrix_owes(gpu):
    matrices = [torch.randn(9, cols) * scale for cols in (20, 130) for scale in (1e-13, 1e-16)]
    for result, matrix in zip(polar_on(gpu, matrices, ns_steps=11), matrices, strict=True):
        assert relative_error(result, plain_iteration(matrix, steps=11)) < 0.02


@pytest.mark.parametrize(
    ("shape", "schedule"),
    [((4, 9), (300.0, 0, 0)), ((4, 9), (0.01, 0, 0))],
)
def test_what_the_workspace_cannot_hold_is_left_to_torch(gpu, monkeypatch, shape, schedule):
    monkeypatch.setattr(runtime, "triton_kernels", None)
    y = torch.randn(1, *shape, device=gpu)
    result = rgkernels.polar(y, schedule, ns_steps=2)
    fallback.polar([y], [y], make_iteration(schedule, 2, 1e-7, "auto"))
    assert torch.equal(result, y)
