"""bfloat16 momentum, and stepping during the backward pass."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rgkernels
from rgkernels.optim import Muon, in_backward, reference
from tests.accuracy import relative_error
from tests.optim.stepping import (
    assert_same,
    every_method,
    mixed,
    parameters,
    params_of,
    resumed,
    run,
    snapshot,
    through_a_file,
)
from tests.optim.test_whole_model import network


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(in_backward, "_CPU_BUCKET", 200)


def loss(model, seed):
    return (
        model(torch.randint(11, (9,), generator=torch.Generator().manual_seed(seed))).square().sum()
    )


@every_method
def test_bfloat16_momentum_resumes_exactly(method, device):
    saved = run(mixed(method, device=device, momentum_dtype=torch.bfloat16), range(2))
    fresh = resumed(mixed(method, device=device), saved)
    assert_same(snapshot(run(fresh, [2])), snapshot(run(saved, [2])))
    matrix, _, bias = snapshot(fresh)
    assert matrix.pop("momentum_buffer").dtype == torch.bfloat16
    assert {t.dtype for t in (*matrix.values(), *bias.values())} == {torch.float32}


def test_bfloat16_momentum_takes_nearly_the_same_steps(device):
    start, *runs = (
        snapshot(run(Muon(parameters((40, 60), device=device), weight_decay=0, **options), steps))
        for options, steps in (
            ({}, []),
            ({}, range(20)),
            ({"momentum_dtype": "bfloat16"}, range(20)),
        )
    )
    moves = [result[0]["param"] - start[0]["param"] for result in runs]
    assert 0 < relative_error(*moves) < 0.02


def test_a_group_can_change_its_momentum_dtype_but_not_to_float16():
    optimizer = run(mixed(Muon), [0])
    optimizer.param_groups[0]["momentum_dtype"] = torch.bfloat16
    assert snapshot(run(optimizer, [1]))[0]["momentum_buffer"].dtype == torch.bfloat16
    with pytest.raises(ValueError, match="flush small gradients"):
        mixed(Muon, momentum_dtype=torch.float16)


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_backward_is_backward_and_then_step(method, dtype, monkeypatch):
    # Each new optimizer would search the heap for a GradScaler.
    monkeypatch.setattr(in_backward, "live_instances", lambda kind: [])

    def start():
        model = network().to(dtype)
        model.rare = nn.Parameter(torch.ones(3, 3, dtype=dtype))  # only the first micro-batch's
        optimizer = method(model, lr=0.02)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    plain, early = start(), start()
    with rgkernels.use_backend("cpu"), warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(3):
            for model, optimizer, scheduler in (plain, early):
                (loss(model, step) + model.rare.sum()).backward()
                if model is early[0]:
                    with optimizer.in_backward():
                        loss(model, 10 + step).backward()
                    assert all(param.grad is None for param in model.parameters())
                else:
                    loss(model, 10 + step).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                scheduler.step()
            saved = [through_a_file(part.state_dict()) for part in early]
            early = start()
            for part, state in zip(early, saved, strict=True):
                part.load_state_dict(state)
    assert_same(snapshot(early[1]), snapshot(plain[1]))


def test_gradients_are_freed_as_the_backward_pass_goes():
    model, held = network(6), []
    optimizer = Muon(model)
    for param in model.parameters():
        param.register_hook(
            lambda _: held.append(sum(p.numel() for p in model.parameters() if p.grad is not None))
        )
    with optimizer.in_backward():
        loss(model, 0).backward()
    assert 0 < max(held) < 200


def test_a_preset_that_counts_a_missing_gradient_as_zero_steps_once():
    runs = []
    for early in (False, True):
        params = parameters((20, 20), (20, 20), (3, 3))
        optimizer = reference.SingleDeviceMuon(params, weight_decay=0.1)
        with optimizer.in_backward() if early else torch.enable_grad():
            (params[0] @ params[1]).sum().backward()
        if not early:
            optimizer.step()
        runs.append(snapshot(optimizer))
    assert_same(*runs)


def test_a_gradient_that_arrives_twice_is_refused():
    layer = nn.Linear(4, 4, bias=False)
    optimizer = Muon(layer.parameters())
    x = torch.ones(4, requires_grad=True)
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="arrived twice"), optimizer.in_backward():
        x.sum().backward()
    layer(torch.ones(4)).sum().backward()  # the hooks are gone


def test_loss_scaling_is_refused_before_anything_is_written():
    model = network()
    optimizer, scaler = Muon(model), torch.amp.GradScaler("cpu")
    before = copy.deepcopy(params_of(optimizer))
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.in_backward():
        scaler.scale(loss(model, 0)).backward()
    assert all(map(torch.equal, params_of(optimizer), before))
