"""16-bit values: conversion, and the stochastic rounding of parameters."""

import pytest
import torch

import rgkernels
from rgkernels.backends import fallback
from rgkernels.ops.dispatch import backend_on
from tests.ops.slots import METHODS, copy_slot, make_settings, make_slot

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
NO_DECAY = make_settings(METHODS["Muon"], weight_decay=0.0)._replace(lr=1.0)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)


def moved(backend, slot, device, options=NO_DECAY):
    slot = copy_slot(slot, device)
    backend.apply([slot], options)
    return slot.param.cpu()


@sixteen_bits
def test_a_step_of_zero_keeps_every_value(kernel_device, dtype):
    slot = make_slot((256, 256), METHODS["Muon"], dtype)
    # The kernels flush what is subnormal in float32, and a decay of zero makes infinity NaN.
    values = every_value(dtype).nan_to_num(torch.nan, 0, 0)
    slot.param = torch.where(values.float().abs() < torch.finfo().tiny, 0, values)
    slot.direction.zero_()
    result = moved(backend_on(kernel_device), slot, kernel_device)
    torch.testing.assert_close(result, slot.param, rtol=0, atol=0, equal_nan=True)


@sixteen_bits
def test_results_round_to_nearest_as_torch_does(kernel_device, dtype):
    y = (torch.randn(4, 3000) * torch.logspace(-7, 0, 3000)).to(kernel_device, dtype)
    options = {"ns_steps": 0, "eps": 0.0}
    assert torch.equal(
        rgkernels.polar(y, **options), rgkernels.polar(y.float(), **options).to(dtype)
    )


@sixteen_bits
@pytest.mark.parametrize("weight", [1.0, -300.0, 3e-6, 0.0])
def test_a_move_far_below_the_spacing_survives_on_average(kernel_device, dtype, weight):
    slot = make_slot((400, 400), METHODS["Muon"], dtype)
    start = slot.param.fill_(weight)[0, 0]
    spacing = max(float(start.nextafter(start + 10).double() - start.double()), 1e-20)
    slot.direction.fill_(-spacing / 16)
    move = moved(backend_on(kernel_device), slot, kernel_device).double() - float(start)
    assert float(move.mean()) == pytest.approx(spacing / 16, rel=0.03, abs=0)
    assert move.min() >= 0
    assert move.max() <= spacing


@sixteen_bits
def test_every_back_end_draws_the_same_bits(kernel_device, dtype):
    slot = make_slot((3, 37, 50), METHODS["Muon"], dtype, index=5, batch_dims=1, split=(30, 7))
    slot.direction /= 1024
    slot.origin = 2**32 - 1000
    options = NO_DECAY._replace(seed=2**63 + 11)
    ours = moved(backend_on(kernel_device), slot, kernel_device, options)
    assert torch.equal(ours, moved(fallback, slot, "cpu", options))


@pytest.mark.parametrize("changed", ["seed", "index", "step"])
def test_the_bits_are_independent_across_seeds_parameters_and_steps(device, changed):
    slot = make_slot((200, 200), METHODS["Muon"], torch.bfloat16)
    slot.param.fill_(1)
    slot.direction.fill_(-(2.0**-8))  # half the spacing: a fair coin
    first = moved(backend_on(device), slot, device)
    slot.index += changed == "index"
    slot.step += changed == "step"
    options = NO_DECAY._replace(seed=NO_DECAY.seed + (changed == "seed"))
    second = moved(backend_on(device), slot, device, options)
    assert float((first == second).float().mean()) == pytest.approx(0.5, abs=0.01)


@sixteen_bits
def test_the_default_dtype_does_not_change_the_rounding(device, dtype):
    slot = make_slot((9, 20), METHODS["Muon"], dtype)
    slot.direction /= 1024
    expected = moved(backend_on(device), slot, device)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(moved(backend_on(device), slot, device), expected)
    finally:
        torch.set_default_dtype(torch.float32)
