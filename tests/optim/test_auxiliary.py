import pytest
import torch
from torch import nn

from rgkernels.optim import Muon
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

SHAPES = [(), (37,), (9, 11), (3, 4, 5)]
DEFAULTS = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}


def auxiliary(params, method=Muon, **options):
    return method([{"params": params, "use_muon": False, **options}])


def adamw(params, fused=True, **options):
    return torch.optim.AdamW(params, fused=fused, **{**DEFAULTS, **options})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-6, "weight_decay": 0.1},
        {"lr": torch.tensor(0.01)},
        {"amsgrad": True, "maximize": True},
    ],
)
def test_it_equals_fused_adamw_bit_for_bit(dtype, options, device):
    ours, theirs = (
        run(build(parameters(*SHAPES, dtype=dtype, device=device), **options), range(4))
        for build in (auxiliary, adamw)
    )
    assert_same(snapshot(ours), snapshot(theirs))


@every_method
def test_it_inherits_nothing_from_the_matrices(method):
    optimizer = mixed(method, lr=0.5, weight_decay=0.3, eps=1e-3, momentum=0.1)
    group = optimizer.param_groups[1]
    assert {key: group[key] for key in group.keys() - {"params", "param_names"}} == {
        **DEFAULTS,
        "use_muon": False,
    }
    alone = nn.Parameter(group["params"][0].detach().clone())
    run(optimizer, [0])
    alone.grad = group["params"][0].grad
    adamw([alone]).step()
    assert_same(group["params"][0], alone)


def test_checkpoints_pass_to_and_from_adamw():
    expected = snapshot(run(adamw(parameters(*SHAPES)), range(4)))
    for first, second in ((adamw, auxiliary), (auxiliary, adamw)):
        saved = run(first(parameters(*SHAPES)), [0, 1])
        optimizer = resumed(second(parameters(*SHAPES)), saved)
        optimizer.param_groups[0]["fused"] = True
        assert_same(snapshot(run(optimizer, [2, 3])), expected)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
    ],
    ids=["channels_last", "transposed", "gaps"],
)
@pytest.mark.parametrize("which", ["data", "grad"])
def test_strides_do_not_change_the_step(arrange, which):
    odd, plain = (run(auxiliary(parameters((4, 3, 2, 5)), lr=0.1), [0]) for _ in range(2))
    (param,) = params_of(odd)
    for seed in (1, 2):
        set_gradients([param], seed)
        setattr(param, which, arrange(getattr(param, which)))
        odd.step()
    torch.testing.assert_close(snapshot(odd), snapshot(run(plain, [1, 2])))


def test_complex_parameters_take_adamws_step():
    ours = auxiliary(parameters((4, 3), dtype=torch.complex64))
    theirs = adamw(parameters((4, 3), dtype=torch.complex64), fused=False)
    assert_same(snapshot(run(ours, [0, 1])), snapshot(run(theirs, [0, 1])))
