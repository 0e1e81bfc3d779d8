"""No kernel runs unchecked, and one that fails its check is replaced by the fallback."""

import warnings
from collections import defaultdict

import pytest
import torch

import rgkernels
from rgkernels.backends import Backend, cuda, fallback
from rgkernels.backends.cuda import guard, probes, runtime, triton_engine, unguarded
from rgkernels.core.overrides import overriding, warn_once
from rgkernels.ops import dispatch
from rgkernels.optim import Muon
from tests.accuracy import assert_contract
from tests.cuda.emulation import emulated_gpu, host_variable
from tests.ops.slots import METHODS, copy_slot, make_settings, make_slot

OPS = {name for name in vars(Backend) if not name.startswith("_")}
# These are torch's, or made of other ops.
KERNEL_OPS = OPS - {"unavailable", "describe", "engines", "trace_log_normals", "trace_log_correct"}


@pytest.fixture
def unproven(monkeypatch):
    """An emulated GPU on which nothing has been probed, forced or warned of."""
    monkeypatch.delenv("RGKERNELS_BACKEND", raising=False)
    warn_once.cache_clear()
    with emulated_gpu() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(guard, "_passed", defaultdict(set))
        yield device


def trained(shape=(9, 20), steps=2, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    param = torch.randn(shape, generator=generator).to(dtype)
    optimizer = Muon([param], lr=0.1)
    for _ in range(steps):
        param.grad = torch.randn(shape, generator=generator).to(dtype)
        optimizer.step()
    return param


def test_the_back_end_provides_every_op():
    assert {name for name in OPS if callable(getattr(cuda, name, None))} == OPS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_sound_kernels_pass_every_probe(gpu, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    for method in METHODS.values():
        fuses = dtype != torch.float64 or not method.polar
        for probe in [probes.prepare, probes.apply] + [probes.step] * fuses:
            probe(gpu, method, True, dtype, dtype, dtype if dtype == torch.bfloat16 else wide)
    probes.ef21_update(gpu, wide, dtype)
    probes.signs(gpu, dtype)
    if dtype != wide:
        probes.adamw_step(gpu, dtype)
    for name in ("SignSGD", "NorMuon", "EF21SignMuon") if dtype == torch.float32 else ():
        probes.step(gpu, METHODS[name], False, dtype, dtype, None)
    probes.tallies(gpu, wide)
    probes.trace_log_project(gpu, dtype)


@pytest.mark.parametrize("op", sorted(KERNEL_OPS))
def test_an_op_that_does_nothing_fails_its_probe(unproven, monkeypatch, op):
    single, muon = torch.float32, (METHODS["Muon"], True, *[torch.float32] * 3)
    variant = {
        "prepare": (probes.prepare, *muon),
        "apply": (probes.apply, *muon),
        "step": (probes.step, *muon),
        "polar": (probes.normalization, single),
        "adamw_step": (probes.adamw_step, torch.bfloat16),
        "ef21_update": (probes.ef21_update, single, single),
        "pack_signs": (probes.signs, single),
        "unpack_signs": (probes.signs, single),
        "vote_signs": (probes.tallies, single),
        "add_signs": (probes.tallies, single),
        "trace_log_project": (probes.trace_log_project, single),
    }[op]
    monkeypatch.setattr(unguarded, op, lambda *arguments: None)
    assert not guard.module_passes(unproven, {variant})
    assert "Mismatch" in cuda.why_no_module(unproven)


@pytest.mark.parametrize("launch", [0, 2, 6])
def test_one_wrong_tile_that_only_the_real_size_has_reaches_no_weight(
    unproven, monkeypatch, launch
):
    product, count = triton_engine._Products.symmetric, iter(range(99))

    def faulty(self, *arguments, **options):
        result = product(self, *arguments, **options)
        if next(count) == launch:
            result.rest[-1, 128:, :64] = result.rest[-1, :64, 128:] = 0
        return result

    monkeypatch.setattr(triton_engine._Products, "symmetric", faulty)
    param = torch.zeros(200, 250)
    param.grad = torch.randn_like(param)
    with overriding(engine="triton"), pytest.raises(RuntimeError, match=r"256x256.*Mismatch"):
        Muon([param]).step()
    assert not param.any()


def test_a_long_schedule_is_not_held_against_sound_kernels(unproven):
    with overriding(engine="triton"):
        assert rgkernels.polar(torch.randn(8, 2, 9), ns_steps=40).isfinite().all()
    assert cuda.why_no_triton(unproven) is None


def refuse(*arguments):
    raise RuntimeError("a long report\nout of resource: shared memory")


def test_where_triton_fails_the_library_engine_runs_between_the_cuda_kernels(unproven, monkeypatch):
    with overriding(engine="float16"):
        expected = trained()
    monkeypatch.setattr(runtime, "triton_kernels", refuse)
    launches = host_variable("launches")
    with pytest.warns(RuntimeWarning, match="RuntimeError: out of resource") as caught:
        assert torch.equal(trained(), expected)
    assert len(caught) == 1
    assert host_variable("launches") == launches + 2 * 3


def test_where_the_module_cannot_start_triton_still_runs(unproven, monkeypatch):
    def old_driver(*arguments):
        raise RuntimeError("CUDA error: CUDA driver version is insufficient")

    expected = trained()
    monkeypatch.setattr(guard, "_passed", defaultdict(set))
    monkeypatch.setattr(runtime, "queue", old_driver)
    whole, calls = triton_engine.iterate_whole, []
    monkeypatch.setattr(triton_engine, "iterate_whole", lambda *args: calls.append(whole(*args)))
    with pytest.warns(RuntimeWarning, match="driver version") as caught:
        torch.testing.assert_close(trained(), expected, atol=1e-3, rtol=0)
    # Triton 3.6's interpreter has deprecation warnings of its own.
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1
    assert len(calls) == 1 + 2  # the probe, and each step


def test_a_later_gpu_keeps_the_cuda_kernels_with_the_library_engine(unproven, monkeypatch):
    monkeypatch.setattr(runtime, "capability", lambda device: (13, 0))
    monkeypatch.setattr(runtime, "triton_kernels", refuse)
    y = torch.randn(70, 130)
    with pytest.warns(RuntimeWarning, match="capability 13.0"):
        assert_contract(rgkernels.polar(y), y)
    assert rgkernels.backend_for(y) == "cuda"


def test_a_forced_back_end_that_fails_raises_before_it_writes(unproven, monkeypatch):
    monkeypatch.setattr(runtime, "triton_kernels", refuse)
    slot = make_slot((9, 20), METHODS["Muon"])
    before = copy_slot(slot)
    with rgkernels.use_backend("cuda"), pytest.raises(RuntimeError, match="out of resource"):
        cuda.step([slot], make_settings(METHODS["Muon"]))
    assert torch.equal(slot.param, before.param)
    assert torch.equal(slot.momentum, before.momentum)


def test_each_variant_is_probed_once_and_never_during_a_capture(unproven, monkeypatch):
    expected = trained()
    monkeypatch.setattr(runtime, "is_capturing", lambda device: True)
    assert torch.equal(trained(), expected)
    trained((30, 4))
    for new in ({"shape": (9, 40)}, {"dtype": torch.bfloat16}):
        with pytest.raises(RuntimeError, match="once before capturing"):
            trained(**new)
    assert cuda.why_no_triton(unproven) is cuda.why_no_module(unproven) is None


def test_running_out_of_memory_is_not_held_against_the_kernels(unproven):
    def probe(device):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        guard.module_passes(unproven, {(probe,)})
    assert cuda.why_no_triton(unproven) is cuda.why_no_module(unproven) is None


def test_probes_ignore_the_callers_modes_and_spare_its_generator(unproven):
    y, state = torch.ones(3, 5), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            rgkernels.polar(y)
    finally:
        torch.set_default_dtype(torch.float32)
    assert cuda.why_no_triton(unproven) is cuda.why_no_module(unproven) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_without_the_cuda_module_triton_and_torch_do_the_step(unproven):
    expected, y = trained(), torch.randn(5, 130) * 1e-10
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="triton")  # 3.6's interpreter, about NumPy
        patch.setattr(runtime, "extension", lambda: "there was no nvcc")
        torch.testing.assert_close(trained(), expected, atol=1e-3, rtol=0)
        result = rgkernels.polar(y)
        assert_contract(result, y)
        patch.setattr(fallback, "polar", None)  # which the probes needed
        assert torch.equal(rgkernels.polar(y), result)
    assert ["no nvcc" in str(warning.message) for warning in caught] == [True]
    assert rgkernels.backend_for(y) == "cuda"


@pytest.mark.parametrize(
    ("hip", "capability", "cause"),
    [("6.4", (9, 4), "ROCm"), (None, (7, 5), "capability 7.5")],
)
def test_other_gpus_get_the_fallback_and_the_cause(monkeypatch, hip, capability, cause):
    monkeypatch.delenv("RGKERNELS_BACKEND", raising=False)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(runtime, "capability", lambda device: capability)
    monkeypatch.setattr(runtime, "unsupported", runtime.unsupported.__wrapped__)
    for device, match in (("cuda:0", cause), ("mps", "no kernels for mps")):
        warn_once.cache_clear()
        with pytest.warns(RuntimeWarning, match=match):
            assert dispatch.backend_on(torch.device(device)) is fallback
