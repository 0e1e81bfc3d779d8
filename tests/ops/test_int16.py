"""The CPU kernels' short cuts: int16 products, the Gram form, and two steps at once."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rgkernels
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS
from tests.accuracy import (
    assert_contract,
    degenerate_matrices,
    plain_iteration,
    real_gradients,
    relative_error,
    spiked_matrix,
)


@pytest.fixture(autouse=True)
def _compiled():
    with rgkernels.use_backend("cpu"):
        yield


def quintic(peak, slope):
    """The step with this slope at 0 whose first maximum is at `peak`, shaped as the default is."""
    _, b, c = DEFAULT_COEFFICIENTS
    stretch = 0.5545 / peak
    height = slope / DEFAULT_COEFFICIENTS[0]
    return slope, b * height * stretch**2, c * height * stretch**4


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0.56, 0.9), st.floats(0.4, 1)), min_size=2, max_size=7))
def test_contract_holds_for_any_bounded_schedule(shapes):
    schedule = tuple(quintic(peak, height * 1.91 / peak) for peak, height in shapes)
    torch.manual_seed(0)
    for y in (torch.randn(40, 40), real_gradients()[5], spiked_matrix(100, 300, [1, 0.8])):
        result = rgkernels.polar(y, schedule, ns_steps=len(schedule))
        assert_contract(result, y, schedule, len(schedule))


@pytest.mark.parametrize("coefficients", [DEFAULT_COEFFICIENTS, "polar_express"], ids=str)
@pytest.mark.parametrize("shape", [(96, 400), (600, 200), (150, 150)], ids=str)
def test_contract_holds_on_spikes_over_noise(coefficients, shape):
    for spikes in ([1], [1, 0.4], [1, 0.6], [1, 0.5, 0.4], [1] * 3, [1] * 12, [1] * 30):
        y = spiked_matrix(*shape, spikes)
        assert_contract(rgkernels.polar(y, coefficients), y, coefficients)


@pytest.mark.parametrize("coefficients", [DEFAULT_COEFFICIENTS, "polar_express"], ids=str)
@pytest.mark.parametrize("count", [48, 64, 85, 128])
def test_contract_holds_where_many_singular_values_are_large(coefficients, count):
    y = spiked_matrix(256, 640, torch.linspace(0.5, 1, count).tolist(), bulk=0.0018)
    assert_contract(rgkernels.polar(y, coefficients), y, coefficients)


def test_the_restart_keeps_a_matrix_of_few_directions_accurate():
    y = degenerate_matrices(64, 256)["rank 3"]
    assert relative_error(rgkernels.polar(y), plain_iteration(y)) < 0.01  # 0.03 without


def test_equal_entries_do_not_all_round_one_way():
    y = degenerate_matrices(768, 1536)["two levels"]
    assert relative_error(rgkernels.polar(y), plain_iteration(y)) < 0.002
