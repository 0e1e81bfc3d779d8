"""Inputs on which users of other Muon packages have reported faults."""

import math

import pytest
import torch
from torch import nn

from rgkernels.optim import MuonSign, SignMuon, SignSGD
from tests.accuracy import relative_error
from tests.optim.stepping import (
    assert_same,
    every_method,
    mixed,
    parameters,
    params_of,
    resumed,
    run,
    set_gradients,
    snapshot,
)

pytestmark = every_method


def moves(method, grads, group=(), steps=1, **options):
    """Where parameters that start at zero end, with no decay."""
    params = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    optimizer = method([{"params": params, **dict(group)}], lr=1, weight_decay=0, **options)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    for _ in range(steps):
        optimizer.step()
    return [param.detach() for param in params]


def test_the_momentum_and_the_gradient_are_not_normalised_in_place(method, device):
    (param,) = parameters((8, 5), dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    optimizer = method([param], nesterov=False)
    optimizer.step()
    assert_same(optimizer.state[param]["momentum_buffer"], torch.full_like(param, 0.05))
    assert_same(param.grad, torch.ones_like(param))


@pytest.mark.parametrize("scale", [1e4, 1e15, 1e30])
def test_a_huge_gradient_takes_the_unscaled_step(method, scale, device):
    grad = torch.randn(12, 20, device=device)
    # A power of two scales exactly, so that no sign can flip. The fast path keeps 11 bits.
    exact = 2.0 ** round(math.log2(scale))
    assert relative_error(*moves(method, [grad * exact, grad])) < 2**-11
    assert relative_error(*moves(method, [grad * scale, grad], precision="float32")) < 1e-4


@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_a_zero_gradient_leaves_only_the_decay(method, eps, device):
    param = nn.Parameter(torch.full((6, 10), 2.0, device=device))
    param.grad = torch.zeros_like(param)
    optimizer = method([param], lr=0.5, weight_decay=0.25, eps=eps)
    optimizer.step()
    assert_same(param.data, torch.full_like(param, 1.75))
    assert all(value.isfinite().all() for value in optimizer.state[param].values())


def test_two_convolutions_of_one_shape_each_step_as_if_alone(method, device):
    grads = [torch.randn(8, 4, 3, 3, device=device) * scale for scale in (1, 100)]
    alone = [moves(method, [grad], steps=2, precision="float32")[0] for grad in grads]
    torch.testing.assert_close(moves(method, grads, steps=2, precision="float32"), alone)


def test_channels_last_and_transposed_tensors_step_as_contiguous_ones(method, device):
    def build():
        shapes = (8, 4, 3, 3), (8, 4, 3, 3), (6, 10)
        return method(parameters(*shapes, dtype=torch.float64, device=device), lr=0.1)

    odd = build()
    both, data_only, matrix = params = params_of(odd)
    for param in (both, data_only):
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    for seed in (0, 1):
        set_gradients(params, seed)
        both.grad = both.grad.contiguous(memory_format=torch.channels_last)
        matrix.grad = matrix.grad.T.contiguous().T
        odd.step()
    torch.testing.assert_close(snapshot(odd), snapshot(run(build(), [0, 1])))
    assert both.is_contiguous(memory_format=torch.channels_last)


def test_a_depthwise_kernel_has_the_scale_of_its_flat_matrix(method, device):
    grad = torch.randn(256, 1, 3, 3, device=device)
    (unscaled,) = moves(method, [grad.view(256, 9)], adjust_lr_fn="none")
    scale = 1 / 3 if method in (SignSGD, SignMuon, MuonSign) else math.sqrt(256 / 9)
    torch.testing.assert_close(moves(method, [grad])[0].view(256, 9), unscaled * scale)


@pytest.mark.parametrize("transposed", [False, True])
def test_split_takes_any_sizes_and_checks_their_sum(method, transposed, device):
    sizes = (2048, 2048, 256, 256)
    grad = torch.randn(sum(sizes), 4, dtype=torch.float64, device=device)
    stored = grad.T.contiguous() if transposed else grad
    (fused,) = moves(method, [stored], {"split": sizes, "transposed": transposed}, steps=2)
    apart = torch.cat(moves(method, grad.split(sizes), steps=2))
    torch.testing.assert_close(fused.T if transposed else fused, apart)
    with pytest.raises(ValueError, match="must sum to its 4608 rows, not 4352"):
        moves(method, [stored], {"split": sizes[:3], "transposed": transposed})


def test_each_expert_of_a_stack_steps_as_if_alone(method, device):
    grad = torch.randn(3, 10, 6, dtype=torch.float64, device=device)
    grad[1] *= 100
    (stacked,) = moves(method, [grad], {"batch_dims": 1}, steps=2)
    torch.testing.assert_close(stacked, torch.stack(moves(method, list(grad), steps=2)))


def test_two_groups_keep_their_own_decay(method, device):
    decayed, kept = (nn.Parameter(torch.ones(4, 4, device=device)) for _ in range(2))
    groups = [{"params": [decayed], "weight_decay": 0.1}, {"params": [kept], "weight_decay": 0}]
    decayed.grad, kept.grad = torch.zeros_like(decayed), torch.zeros_like(kept)
    method(groups, lr=1, weight_decay=0.5).step()
    torch.testing.assert_close(decayed.data, torch.full_like(decayed, 0.9))
    assert_same(kept.data, torch.ones_like(kept))


def test_a_closure_runs_once_with_gradients_on_and_its_loss_is_returned(method):
    optimizer, losses = mixed(method), []

    def closure():
        losses.append(sum(param.square().sum() for param in params_of(optimizer)))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert len(losses) == 1
    assert loss is losses[0]
    assert len(optimizer.state) == 3


def test_float32_state_of_bfloat16_parameters_survives_a_save(method, device):
    saved = run(mixed(method, device=device), [0])
    for param in params_of(saved):
        param.data = param.data.bfloat16()
    fresh = resumed(mixed(method, torch.bfloat16, device), run(saved, [1]))
    assert fresh.state[params_of(fresh)[0]]["momentum_buffer"].dtype == torch.float32
    assert_same(snapshot(run(fresh, [2])), snapshot(run(saved, [2])))


def test_a_dozen_shapes_compile_nothing(method, device):
    counters = torch._dynamo.utils.counters
    before = counters["frames"]["total"]
    optimizer = run(method(parameters(*[(3 + n, 20 - n) for n in range(12)], device=device)), [0])
    assert len(optimizer.state) == 12
    assert counters["frames"]["total"] == before


def test_a_scheduler_still_sets_the_rate_after_a_load(method):
    optimizer = mixed(method)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    optimizer.load_state_dict(run(optimizer, [0]).state_dict())
    scheduler.step()
    before = snapshot(optimizer)
    after = snapshot(run(optimizer, [1]))
    # EF21MuonSign's parameter goes on closing in on the exact model, which stands still.
    for old, new in zip(before, after, strict=True):
        exact = (each["param"] + each.get("exact_residual", 0) for each in (new, old))
        torch.testing.assert_close(*exact)
