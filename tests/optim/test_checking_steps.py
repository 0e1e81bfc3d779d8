"""The setting under which each step is compared with the fallback's."""

import pytest
import torch

import rgkernels
from rgkernels.backends import cpu
from rgkernels.optim import Muon
from tests.accuracy import degenerate_matrices, real_gradients
from tests.optim.stepping import assert_same, every_method, mixed, params_of, run, snapshot


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_kernels_pass_and_take_the_same_step(method, dtype, device):
    expected = snapshot(run(mixed(method, dtype, device), range(3)))
    with rgkernels.checking_steps():
        assert_same(snapshot(run(mixed(method, dtype, device), range(3))), expected)


@every_method
def test_hard_gradients_raise_no_false_alarm(method):
    grads = [*real_gradients(), *degenerate_matrices(40, 130).values(), torch.zeros(4, 9)]
    grads.append(torch.full((5, 5), torch.nan))
    params = [torch.zeros_like(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    with rgkernels.checking_steps():
        method(params).step()
    assert params[0].any()


def test_the_first_matrix_that_differs_is_named_with_its_engine(monkeypatch):
    step = cpu.step

    def faulty(slots, settings):
        step(slots, settings)
        slots[1].param[7] += 0.01

    optimizer = run(mixed(Muon), [0])
    before = snapshot(optimizer)
    monkeypatch.setattr(cpu, "step", faulty)
    monkeypatch.setenv("RGKERNELS_CHECK", "1")
    with pytest.raises(RuntimeError, match=r"'tall'.*differs.*cpu back end.*int16 \(5\)"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    assert len(params_of(optimizer)) == 3
