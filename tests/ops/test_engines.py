"""The library engine, and the rules and overrides that choose among the engines."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import rgkernels
from rgkernels.backends import fallback, library
from rgkernels.backends.fallback import engine_rule
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, make_iteration
from rgkernels.core.overrides import overriding
from rgkernels.core.tables import Choice, Table, architecture, read_table, shipped_tables
from rgkernels.ops.dispatch import backend_on
from rgkernels.optim import Muon
from tests.accuracy import (
    assert_contract,
    degenerate_matrices,
    plain_iteration,
    real_gradients,
    relative_error,
    spiked_matrix,
)
from tests.ops.test_polar import polar_on, schedules

CPU = torch.device("cpu")
ITERATION = make_iteration(DEFAULT_COEFFICIENTS, 5, 1e-7, "auto")


def engines(*shapes, dtype=torch.float32):
    stacks = [torch.empty((), dtype=dtype).expand(1, *shape) for shape in shapes]
    return [engine.name for engine in backend_on(CPU).engines(stacks, ITERATION)]


@schedules
def test_float16_meets_the_contract_on_real_and_spiked_matrices(device, schedule):
    matrices = [*real_gradients()[:5], torch.randn(3, 40), torch.randn(70, 70)]
    matrices += [spiked_matrix(96, 300, spikes) for spikes in ([1], [1, 0.6], [1] * 30)]
    results = polar_on(device, matrices, schedule, precision="float16")
    for result, matrix in zip(results, matrices, strict=True):
        assert_contract(result, matrix, schedule)


@schedules
@pytest.mark.parametrize("shape", [(8, 5), (64, 64), (200, 66)], ids=str)
def test_float16_meets_the_contract_on_degenerate_matrices(device, schedule, shape):
    for matrix in degenerate_matrices(*shape).values():
        result = rgkernels.polar(matrix.to(device), schedule, precision="float16")
        assert_contract(result, matrix, schedule, degenerate=True)


@pytest.mark.parametrize(
    ("scale", "eps", "steps"),
    [(1e-30, 1e-7, 5), (1e-11, 1e-7, 5), (1e-14, 1e-7, 11), (1e-41, 0.0, 5), (5e37, 1e-7, 5)],
)
def test_float16_holds_a_matrix_of_any_size(device, scale, eps, steps):
    y = (torch.randn(64, 130, dtype=torch.float64) * scale).float()
    result = rgkernels.polar(y.to(device), eps=eps, ns_steps=steps, precision="float16")
    expected = plain_iteration(y.double() / (1 if eps else scale), steps=steps)
    assert relative_error(result, expected) < 0.02


@pytest.mark.parametrize("eps", [0.0, 1e-7])
def test_float16_keeps_zeros_and_keeps_a_nan_to_its_matrix(device, eps):
    stack = torch.randn(3, 64, 100, device=device)
    stack[0], stack[1, 2, 3] = 0, torch.inf
    result = rgkernels.polar(stack, eps=eps, precision="float16")
    assert not result[0].any()
    assert result[1].isnan().all()
    assert result[2].isfinite().all()


def operations_in_place(stack, iteration=ITERATION):
    aten = torch.ops.aten
    with FlopCounterMode(display=False) as counter:
        formulas = counter.flop_registry
        formulas |= {aten.baddbmm_: formulas[aten.baddbmm], aten.addmm_: formulas[aten.addmm]}
        fallback.polar([stack], [stack], iteration)
    return counter.get_total_flops()


def test_float16_takes_sixty_n_cubed_on_torchs_own_float16_products():
    y = torch.randn(2, 64, 256)
    assert operations_in_place(y, ITERATION._replace(precision="float16")) == 2 * 60 * 64**3
    assert torch.equal(64 * y, (64 * y).half().float())


@schedules
def test_bfloat16_meets_the_contract_on_constant_matrices(schedule):
    with overriding(backend="torch", engine="bfloat16"):
        for shape in [(98, 197), *((65 + 7 * i, 400 - 19 * i) for i in range(12))]:
            y = torch.ones(shape)
            exact = plain_iteration(y, torch.float64, schedule)
            assert relative_error(rgkernels.polar(y, schedule), exact) < 0.1


@pytest.mark.parametrize("spikes", [1, 64])
def test_bfloat16_is_ahead_of_the_plain_iteration_on_square_spiked_matrices(spikes):
    for _ in range(4):
        y = spiked_matrix(192, 192, [1] * spikes, bulk=0.002)
        with overriding(backend="torch", engine="bfloat16"):
            assert_contract(rgkernels.polar(y), y)


@pytest.mark.parametrize("engine", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(1, 1100, 515), (2, 777, 800)], ids=str)
def test_large_symmetric_products_go_in_strips_and_keep_the_contract(monkeypatch, engine, shape):
    stack = torch.randn(shape)
    results = stack.clone()
    with overriding(engine=engine):
        operations = operations_in_place(results)
        for result, y in zip(results, stack, strict=True):
            assert_contract(result, y)
        monkeypatch.setattr(library, "_MAX_STRIPS", 1)
        assert operations < operations_in_place(stack)


def test_only_the_coherent_matrices_of_a_stack_leave_bfloat16():
    stack = torch.stack([torch.randn(70, 90).sign(), torch.ones(70, 90), torch.randn(70, 90)])
    with overriding(backend="torch", engine="bfloat16"):
        result = rgkernels.polar(stack)
    assert [torch.equal(x, x.bfloat16().float()) for x in result] == [True, False, True]


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_other_accelerators_take_the_gram_form_in_float16(kind):
    engine = engine_rule.engine_for(torch.device(kind), torch.float32, 768, 3072, ITERATION)
    assert str(engine) == "float16 (3+2)"


def test_with_amx_large_matrices_take_bfloat16_between_the_kernels(monkeypatch):
    monkeypatch.setattr(engine_rule, "has_amx", lambda: True)
    monkeypatch.setattr(engine_rule, "_has_bfloat16", lambda: True)
    with rgkernels.use_backend("cpu"):
        assert engines((256, 300), (255, 300), (256, 4000)) == ["bfloat16", "int16", "int16"]
        params = [torch.zeros(256, 300), torch.zeros(100, 30)]
        for param in params:
            param.grad = torch.randn_like(param)
        Muon(params, lr=1, adjust_lr_fn="none").step()
        assert [torch.equal(p, p.bfloat16().float()) for p in params] == [True, False]
        for param in params:
            assert_contract(-param, param.grad)
        monkeypatch.setenv("RGKERNELS_CPU_ISA", "portable")
        assert engines((256, 300)) == ["int16"]


def test_a_variable_forces_an_engine_or_raises_before_anything_is_written(monkeypatch):
    monkeypatch.setenv("RGKERNELS_ENGINE", "float32")
    param = torch.zeros(20, 50)
    param.grad = torch.randn_like(param)
    assert torch.equal(
        rgkernels.polar(param.grad), rgkernels.polar(param.grad, precision="float32")
    )
    assert engines((8, 8), dtype=torch.float64) == ["float64"]
    for name, message in (("triton", "has only"), ("int4", "takes one of")):
        monkeypatch.setenv("RGKERNELS_ENGINE", name)
        optimizer = Muon([param])
        with pytest.raises((RuntimeError, ValueError), match=message):
            optimizer.step()
        assert not optimizer.state


def test_a_table_is_used_only_when_it_is_named_and_only_where_it_fits(tmp_path, monkeypatch):
    def named(name, architecture):
        table = Table("cpu", architecture, "a test", {(20, 50): Choice("float32")})
        (tmp_path / name).write_text(json.dumps(table.as_json()))
        monkeypatch.setenv("RGKERNELS_TUNING", str(tmp_path / name))

    with rgkernels.use_backend("cpu"):
        assert engines((50, 20)) == ["int16"]
        named("here.json", architecture(CPU))
        assert engines((50, 20), (20, 51)) == ["float32", "int16"]
        named("elsewhere.json", "sparc")
        with pytest.raises(RuntimeError, match="is for sparc"):
            rgkernels.polar(torch.eye(3))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "format is 2"),
        ({"shapes": {"64x640": {"engine": "triton"}}}, "64x640 cannot run"),
        ({"shapes": {"64x64": {"engine": "cutlass"}}}, "64x64 cannot run"),
        ({"tilings": {}}, "KeyError"),
    ],
)
def test_a_bad_table_names_its_file_and_its_fault(tmp_path, change, cause):
    path = tmp_path / "table.json"
    path.write_text(json.dumps(shipped_tables()["sm_90"].as_json() | change))
    with pytest.raises(ValueError, match=f"table.json is not a tuning table.*{cause}"):
        read_table(str(path))
