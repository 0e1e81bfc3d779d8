"""The accuracy contract on inputs that are built, or searched for, to break it."""

import pytest
import torch

import rgkernels
from rgkernels.backends import cpu
from rgkernels.core.overrides import overriding
from rgkernels.core.plans import ARITHMETIC
from tests.accuracy import assert_bounded, plain_iteration, relative_error
from tests.ops.test_polar import polar_on, schedules
from tests.search import worst_case


def test_paired_rows_on_four_levels_do_not_overshoot(device):
    scales = torch.tensor([4.31, 0.388, 0.0442, 0.000353])
    rows = torch.linalg.qr(torch.randn(768, 192)).Q.T
    a, b = (rows * scales.repeat_interleave(torch.tensor([5, 31, 144, 12]))[:, None]).chunk(2)
    (result,) = polar_on(device, [torch.stack([a + b, a - b], 1).flatten(0, 1)])
    assert_bounded(result)


@pytest.mark.parametrize("inputs", [24, 46, 64, 90])
def test_the_gradient_of_one_hot_inputs_is_accurate(device, inputs):
    layer = torch.nn.Linear(1024, 256)
    outputs = layer(torch.eye(1024)[torch.randperm(1024)[:inputs]])
    torch.nn.functional.cross_entropy(outputs, torch.randint(256, (inputs,))).backward()
    (result,) = polar_on(device, [layer.weight.grad])
    assert relative_error(result, plain_iteration(layer.weight.grad)) < 0.02


def assert_no_breach_is_found(shape, schedule, **effort):
    with overriding(backend="cpu", engine="int16"):
        found = worst_case(lambda y: rgkernels.polar(y, schedule), shape, schedule, **effort)
    for share_of_the_bound, recipe in found:
        assert share_of_the_bound <= 1, recipe


@schedules
@pytest.mark.parametrize("shape", [(48, 48), (64, 256)], ids=str)
def test_a_quick_search_finds_no_breach(shape, schedule):
    assert_no_breach_is_found(shape, schedule, seed=0, starts=40, climbs=30)


def test_the_search_finds_the_breach_of_a_plan_with_too_few_restarts(monkeypatch):
    monkeypatch.setitem(ARITHMETIC, "int16", ARITHMETIC["int16"]._replace(later_gain=200))
    monkeypatch.setattr(cpu, "iteration_row", cpu.iteration_row.__wrapped__)
    with pytest.raises(AssertionError, match="Recipe"):
        assert_no_breach_is_found((64, 256), "polar_express", seed=0, starts=40, climbs=30)


@pytest.mark.slow
@schedules
@pytest.mark.parametrize("shape", [(9, 300), (128, 128), (192, 768), (600, 100)], ids=str)
def test_a_long_search_finds_no_breach(shape, schedule):
    assert_no_breach_is_found(shape, schedule, seed=1, starts=300, climbs=200)
