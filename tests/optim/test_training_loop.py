"""Schedulers, mixed precision and torch.compile."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim import lr_scheduler as lrs

from rgkernels.optim import EF21MuonSign, Muon, param_groups
from tests.optim.stepping import assert_same, mixed, parameters, params_of, run, snapshot

SCHEDULERS = {
    lrs.LambdaLR: lambda o: lrs.LambdaLR(o, lambda step: 1 / (1 + step)),
    lrs.MultiplicativeLR: lambda o: lrs.MultiplicativeLR(o, lambda step: 0.5),
    lrs.StepLR: lambda o: lrs.StepLR(o, 2),
    lrs.MultiStepLR: lambda o: lrs.MultiStepLR(o, [1, 3]),
    lrs.ConstantLR: lambda o: lrs.ConstantLR(o, total_iters=2),
    lrs.LinearLR: lrs.LinearLR,
    lrs.ExponentialLR: lambda o: lrs.ExponentialLR(o, 0.5),
    lrs.PolynomialLR: lrs.PolynomialLR,
    lrs.CosineAnnealingLR: lambda o: lrs.CosineAnnealingLR(o, 5),
    lrs.CosineAnnealingWarmRestarts: lambda o: lrs.CosineAnnealingWarmRestarts(o, 2),
    lrs.SequentialLR: lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 1)], [2]),
    lrs.ChainedScheduler: lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 2)]),
    lrs.ReduceLROnPlateau: lambda o: lrs.ReduceLROnPlateau(o, patience=0),
    lrs.CyclicLR: lambda o: lrs.CyclicLR(o, [1e-3, 1e-4], [0.02, 1e-3], step_size_up=2),
    lrs.OneCycleLR: lambda o: lrs.OneCycleLR(o, [0.02, 1e-3], total_steps=8),
}


def test_the_list_of_schedulers_is_complete():
    classes = {getattr(lrs, name) for name in lrs.__all__}
    assert set(SCHEDULERS) == set(filter(inspect.isclass, classes)) - {lrs.LRScheduler}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SCHEDULERS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_every_scheduler_drives_both_kinds_of_group(kind, rate):
    """The twin is given, by hand, what the scheduler sets on an SGD with the same two rates."""
    driven, twin = mixed(Muon, lr=rate(0.02)), mixed(Muon)
    groups = [{"params": parameters(()), "lr": lr} for lr in (rate(0.02), 3e-4)]
    guide = torch.optim.SGD(groups, momentum=0.95)
    schedulers = [SCHEDULERS[kind](each) for each in (driven, guide)]
    rates = set()
    for seed in range(5):
        for group, guiding in zip(twin.param_groups, guide.param_groups, strict=True):
            group["lr"] = float(guiding["lr"])
        twin.param_groups[0]["momentum"] = guide.param_groups[0]["momentum"]
        rates.add(twin.param_groups[0]["lr"])
        for each in (driven, twin, guide):
            run(each, [seed])
        for scheduler in schedulers:
            scheduler.step(*[1.0] * (kind is lrs.ReduceLROnPlateau))
    assert len(rates) > 1
    assert_same(snapshot(driven), snapshot(twin))


def test_one_cycle_cycles_the_momentum_and_leaves_the_betas():
    optimizer = mixed(Muon)
    scheduler = lrs.OneCycleLR(optimizer, [0.02, 1e-3], total_steps=10)
    for seed in range(2):
        run(optimizer, [seed])
        scheduler.step()
    matrices, others = optimizer.param_groups
    assert (matrices["lr"], others["lr"]) == pytest.approx((0.02, 1e-3))
    assert matrices["momentum"] == pytest.approx(0.85)
    assert others["betas"] == (0.9, 0.95)


def twins(method, device="cpu"):
    """Two equal models, each with its optimizer."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)
    return [(m, method(param_groups(m), lr=0.02)) for m in (model, copy.deepcopy(model))]


def test_autocast_does_not_reach_the_step(device):
    plain = run(mixed(EF21MuonSign, device=device, precision="float32"), [0, 1])
    with torch.autocast(device.type, torch.bfloat16):
        cast = run(mixed(EF21MuonSign, device=device, precision="float32"), [0, 1])
    assert_same(snapshot(cast), snapshot(plain))


def test_a_grad_scaler_unscales_and_skips_an_overflow(device):
    (model, optimizer), (twin, plain) = twins(Muon, device)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**30, backoff_factor=2.0**-22)
    inputs = torch.randn(32, 8, device=device)
    for overflows in (True, False, False):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = model(inputs).float().square().mean()
        scaler.scale(loss).backward()
        if not overflows:
            for mine, theirs in zip(params_of(plain), params_of(optimizer), strict=True):
                mine.grad = theirs.grad / 2**8
            plain.step()
        scaler.step(optimizer)
        scaler.update()
        assert_same(snapshot(optimizer), snapshot(plain))
    assert len(optimizer.state) == len(list(twin.parameters()))


@pytest.mark.parametrize("backend", ["counted", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_training_step_does_not_recompile_when_the_rate_changes(backend):
    def train(model, optimizer):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    inputs, counter = torch.randn(32, 8), CompileCounter()
    pairs = twins(Muon)
    for _, optimizer in pairs:
        optimizer.param_groups[0]["precision"] = "float32"
    schedulers = [lrs.ExponentialLR(optimizer, 0.9) for _, optimizer in pairs]
    torch.compiler.reset()
    compiled = torch.compile(train, backend=counter if backend == "counted" else backend)
    for step in range(5):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            compiled(*pairs[0])
        train(*pairs[1])
        for scheduler in schedulers:
            scheduler.step()
    assert counter.frame_count == (backend == "counted")
    torch.testing.assert_close(snapshot(pairs[0][1]), snapshot(pairs[1][1]))
