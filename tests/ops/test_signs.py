import numpy as np
import pytest
import torch

import rgkernels
from tests.accuracy import real_gradients

dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16]
)
SIZES = [1, 7, 8, 9, 63, 64, 65, 1000, 16384, 40003]


@dtypes
def test_signs_pack_eight_to_a_byte_and_come_back(kernel_device, dtype):
    for size in SIZES:
        x = (torch.randn(size) + 1e-3).to(dtype)
        packed = rgkernels.pack_signs(x.to(kernel_device))
        assert packed.bits.tolist() == np.packbits((x > 0).numpy(), bitorder="little").tolist()
        assert float(packed.scale) == pytest.approx(float(x.double().abs().mean()), rel=1e-6)
        assert torch.equal(rgkernels.unpack_signs(packed).cpu().to(dtype), x.sign())
        scaled = rgkernels.unpack_signs(packed, scaled=True).cpu()
        assert torch.equal(scaled, x.sign().to(scaled) * packed.scale.cpu())


@dtypes
def test_zeros_toss_the_same_fair_coins_on_every_back_end(kernel_device, dtype):
    x = torch.zeros(40003, dtype=dtype)
    x[1::2], x[0] = -0.0, 1
    packed, reseeded = (rgkernels.pack_signs(x.to(kernel_device), seed=seed) for seed in (5, 6))
    with rgkernels.use_backend("torch"):
        assert torch.equal(packed.bits.cpu(), rgkernels.pack_signs(x, seed=5).bits)
    signs = rgkernels.unpack_signs(packed)
    for series in (signs, signs[1:] * signs[:-1], signs * rgkernels.unpack_signs(reseeded)):
        assert abs(float(series.mean())) < 0.02


def test_packing_follows_the_logical_order_of_any_strides(device):
    x = torch.randn(9, 4, 14, device=device).permute(2, 0, 1)[::2]
    assert torch.equal(rgkernels.unpack_signs(rgkernels.pack_signs(x)), x.sign())


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)], ids=str)
def test_all_zeros_come_back_as_zeros(device, shape):
    x = torch.zeros(shape, device=device)
    assert torch.equal(rgkernels.unpack_signs(rgkernels.pack_signs(x)), x)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_tensor_is_not_laundered_into_signs(kernel_device, poison):
    x = torch.randn(100, device=kernel_device)
    x[77] = poison
    assert rgkernels.unpack_signs(rgkernels.pack_signs(x)).isnan().all()
    assert rgkernels.ef21_update(torch.zeros_like(x), x).isnan().all()


@dtypes
@pytest.mark.parametrize("state", [torch.float32, torch.float64])
def test_ef21_matches_its_formula_in_float64(kernel_device, dtype, state):
    for target in [torch.randn(size) for size in SIZES] + real_gradients()[:2]:
        target = target.to(dtype)
        estimator = (target * torch.randint(3, target.shape)).to(state)  # a third are equal
        if dtype == torch.float64 and state == torch.float32:
            target = target.float().double()
        error = target.double() - estimator.double()
        expected = estimator.double() + error.abs().mean() * error.sign()
        result = rgkernels.ef21_update(estimator.to(kernel_device), target.to(kernel_device))
        bound = 4 * torch.finfo(state).eps * float(expected.abs().max() + error.abs().mean())
        torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=bound)


def test_ef21_contracts_in_place_with_any_strides(device):
    target = real_gradients()[0].to(device)
    estimator = torch.zeros_like(target.T, memory_format=torch.contiguous_format).T
    errors = []
    for _ in range(30):
        assert rgkernels.ef21_update(estimator, target) is estimator
        errors.append(float((target - estimator).norm()))
    assert errors == sorted(set(errors), reverse=True)


def test_bad_input_names_its_cause():
    packed = rgkernels.pack_signs(torch.ones(20))
    with pytest.raises(ValueError, match="needs 3 bytes"):
        rgkernels.unpack_signs(packed._replace(bits=packed.bits[:2]))
    with pytest.raises(TypeError, match="int64"):
        rgkernels.pack_signs(torch.arange(3))
    with pytest.raises(TypeError, match="use float32"):
        rgkernels.ef21_update(torch.ones(2).half(), torch.ones(2))
    with pytest.raises(ValueError, match=r"target is \(3,\)"):
        rgkernels.ef21_update(torch.ones(2), torch.ones(3))
