"""Prepare and apply on every back end, against the fallback in float64 on identical inputs."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rgkernels
from rgkernels.backends import fallback
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.step import step
from tests.accuracy import assert_contract, real_gradients
from tests.ops.slots import METHODS, copy_slot, make_settings, make_slot, tensors_of

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = [
    ((1, 1), {}),
    ((37, 21), {}),
    ((2, 16500), {}),
    ((130, 300), {}),
    ((6, 5, 3, 3), {}),
    ((3, 9, 17), {"batch_dims": 1}),
    ((30, 11), {"split": (20, 9, 1)}),
    ((2, 11, 30), {"batch_dims": 1, "split": (18, 11, 1), "transposed": True}),
]
OPTIONS = [
    {},
    {"nesterov": False, "coupled": True},
    {"momentum": 0.0, "cautious": True, "renormalize": True},
]
methods = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def assert_stage_matches_float64(stage, slots, options, device):
    ours = [copy_slot(slot, device) for slot in slots]
    exact = [copy_slot(slot, dtype=torch.float64) for slot in slots]
    getattr(backend_on(device), stage)(ours, options)
    getattr(fallback, stage)(exact, options)
    for slot, expected_slot in zip(ours, exact, strict=True):
        results, expected = tensors_of(slot), tensors_of(expected_slot)
        if stage == "apply":
            del results["direction"]  # scratch by now
        if stage == "apply" and slot.residual is not None:  # it takes up the parameter's rounding
            results["residual"] = slot.residual + slot.param
            expected["residual"] = expected_slot.residual + expected_slot.param
        for name, result in results.items():
            if name != "step":
                # One unit in the last place for a stored 16-bit value, a few for the arithmetic.
                ulps = torch.finfo(result.dtype).eps * (1 if result.itemsize == 2 else 16)
                floor = (4e-15 if result.dtype == torch.float64 else 2e-6) * expected[
                    name
                ].abs().max()
                torch.testing.assert_close(
                    result.cpu().double(),
                    expected[name],
                    rtol=ulps,
                    atol=float(floor),
                    msg=lambda text, name=name: f"{name}: {text}",
                )


@methods
@pytest.mark.parametrize("stage", ["prepare", "apply"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_stage_matches_float64(kernel_device, method, stage, dtype):
    slots = [make_slot(shape, method, dtype, **keys) for shape, keys in LAYOUTS]
    for options in OPTIONS:
        assert_stage_matches_float64(stage, slots, make_settings(method, **options), kernel_device)


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize("stage", ["prepare", "apply"])
def test_stage_matches_float64_on_real_gradients(kernel_device, name, stage):
    slots = [
        replace(make_slot(g.shape, METHODS[name]), grad=g, momentum=g / 3, direction=g / g.norm())
        for g in real_gradients()
    ]
    assert_stage_matches_float64(stage, slots, make_settings(METHODS[name]), kernel_device)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 70)),
    transposed=st.booleans(),
    name=st.sampled_from(sorted(METHODS)),
    dtype=st.sampled_from(DTYPES),
    options=st.sampled_from(OPTIONS),
    scale=st.sampled_from([2.0**-60, 1.0, 2.0**70]),
)
def test_any_shape_dtype_and_scale_matches_float64(
    device, shape, transposed, name, dtype, options, scale
):
    torch.manual_seed(sum(shape))
    slot = make_slot(shape, METHODS[name], dtype, batch_dims=1, transposed=transposed)
    options = make_settings(METHODS[name], **options)
    assert_stage_matches_float64("apply", [slot], options, device)
    if dtype != torch.float16 and not options.coupled:
        for tensor in (slot.grad, slot.momentum, slot.estimator):
            if tensor is not None:
                tensor *= scale
    assert_stage_matches_float64("prepare", [slot], options, device)
    if dtype.itemsize > 2:
        result = rgkernels.polar(slot.grad.to(device), eps=0.0)[0]
        if result.any():
            assert_contract(result, slot.grad[0].double() / slot.grad[0].abs().max())


@methods
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_is_its_three_stages(device, method, dtype):
    options, backend = make_settings(method), backend_on(device)
    for shape, keys in LAYOUTS:
        staged = copy_slot(make_slot(shape, method, dtype, **keys), device)
        fused = replace(copy_slot(staged, device), direction=None)
        backend.step([fused], options)
        backend.prepare([staged], options)
        if method.polar:
            parts = staged.layout.parts(staged.direction)
            backend.polar(parts, parts, options.iteration)
        backend.apply([staged], options)
        for name, tensor in tensors_of(fused).items():
            assert torch.equal(tensor, getattr(staged, name)), name


def test_channels_last_convolutions_reach_the_back_end_together_and_uncopied(device, monkeypatch):
    method, calls = METHODS["NorMuon"], []
    slots = [copy_slot(make_slot((6, 5, 3, 2), method), device) for _ in range(3)]
    for slot in slots[1:]:
        for name in ("param", "grad", "momentum"):
            setattr(slot, name, getattr(slot, name).contiguous(memory_format=torch.channels_last))
    monkeypatch.setattr(backend_on(device), "step", lambda given, _: calls.append(given))
    step(slots, make_settings(method))
    (given,) = calls
    assert [s.param.data_ptr() for s in given] == [s.param.data_ptr() for s in slots]


@methods
@pytest.mark.parametrize("restride", ["transposed", "sliced", "channels_last"])
@pytest.mark.parametrize("names", [("grad",), ("param", "grad", "momentum", "estimator")])
@pytest.mark.parametrize("shape", [(6, 5, 3, 2), (40, 5, 3, 2)], ids=["wide", "tall"])
def test_strides_do_not_change_a_step(device, method, restride, names, shape):
    change = {
        "transposed": lambda t: t.mT.contiguous().mT,
        "sliced": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
        "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    }[restride]
    dense = copy_slot(make_slot(shape, method, torch.float64), device)
    dense.direction = None
    strided = copy_slot(dense, device)
    for name in tensors_of(strided).keys() & names:
        setattr(strided, name, change(getattr(strided, name)))
    step([dense], make_settings(method))
    step([strided], make_settings(method))
    for name, tensor in tensors_of(dense).items():
        torch.testing.assert_close(getattr(strided, name), tensor, rtol=1e-10, atol=1e-10)


def test_a_step_tells_autograd_that_it_wrote(device):
    slot = copy_slot(make_slot((8, 9), METHODS["Muon"]), device)
    loss = slot.param.requires_grad_().square().sum()
    with torch.no_grad():
        step([replace(slot, direction=None)], make_settings(METHODS["Muon"]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
