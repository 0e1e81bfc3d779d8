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
options = pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-6, "weight_decay": 0.1},
        {"lr": torch.tensor(0.01)},
        {"amsgrad": True, "maximize": True},
    ],
)


def auxiliary(params, method=Muon, **options):
    return method([{"params": params, "use_muon": False, **options}])


def adamw(params, fused=True, **options):
    return torch.optim.AdamW(params, fused=fused, **{**DEFAULTS, **options})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@options
def test_it_equals_fused_adamw_bit_for_bit(dtype, options, device):
    ours, theirs = (
        run(build(parameters(*SHAPES, dtype=dtype, device=device), **options), range(4))
        for build in (auxiliary, adamw)
    )
    assert_same(snapshot(ours), snapshot(theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@options
def test_a_16_bit_parameter_takes_float64s_step_to_a_neighbour(dtype, options, kernel_device):
    params = parameters(*SHAPES, (300, 1000), dtype=dtype, device=kernel_device)
    twins = [nn.Parameter(param.detach().double()) for param in params]
    ours, exact = auxiliary(params, **options), adamw(twins, **options)
    for seed in range(3):
        set_gradients(params, seed)
        for param, twin in zip(params, twins, strict=True):
            twin.data, twin.grad = param.detach().double(), param.grad.double()
        ours.step()
        exact.step()
        for mine, theirs in zip(snapshot(ours), snapshot(exact), strict=True):
            gap = mine.pop("param").double() - (right := theirs.pop("param"))
            assert (gap.abs() <= torch.finfo(dtype).eps * right.abs() + 1e-7).all()
            assert {tensor.dtype for tensor in mine.values()} == {torch.float32}
            torch.testing.assert_close(mine, theirs, check_dtype=False, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gains_move_as_in_float32_on_average(dtype, kernel_device):
    """Rounded to nearest, none of these would move at all."""
    gains = nn.Parameter(torch.ones(8192, dtype=dtype, device=kernel_device))
    gains.grad = torch.full_like(gains, -1e-3)
    optimizer = auxiliary([gains], lr=5e-5)
    for _ in range(200):
        optimizer.step()
    assert float(gains.detach().double().mean()) - 1 == pytest.approx(200 * 5e-5, rel=0.03)


def test_a_16_bit_parameter_steps_alike_in_any_strides_and_resumes_exactly(device):
    (plain,) = parameters((6, 4, 3, 3), dtype=torch.bfloat16, device=device)
    views = [plain, plain.to(memory_format=torch.channels_last), plain.repeat(1, 1, 1, 2)[..., :3]]
    params = [nn.Parameter(view.detach()) for view in views]
    runs = [run(auxiliary([param], lr=0.1), range(2)) for param in params]
    for other in runs[1:]:
        torch.testing.assert_close(snapshot(other), snapshot(runs[0]), rtol=0.02, atol=0.01)
    fresh = resumed(auxiliary([nn.Parameter(torch.zeros_like(plain))]), runs[0])
    assert_same(snapshot(run(fresh, [2])), snapshot(run(runs[0], [2])))


def test_stored_16_bit_moments_load_and_are_widened():
    theirs = run(adamw(parameters(*SHAPES, dtype=torch.bfloat16)), range(2))
    ours = run(resumed(auxiliary(parameters(*SHAPES, dtype=torch.bfloat16)), theirs), [2])
    expected = snapshot(run(theirs, [2]))
    assert snapshot(ours)[1]["exp_avg"].dtype == torch.float32
    torch.testing.assert_close(snapshot(ours), expected, check_dtype=False, rtol=0.02, atol=1e-3)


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
