"""`rgkernels tune`. A made-up clock decides the races, so that no test depends on a real one."""

import pytest
import torch

import rgkernels
from benchmarks.gpu.rehearsal import rehearsed_gpu
from rgkernels.backends import cuda, library
from rgkernels.backends.cuda import triton_engine
from rgkernels.bench import machine, race, tuning
from rgkernels.bench.contract import SCHEDULES, Contract
from rgkernels.bench.tilings import Tiles
from rgkernels.bench.tuning import Candidate, Heat
from rgkernels.core.overrides import overrides, overriding
from rgkernels.core.tables import Choice, read_table

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """Seconds by engine, which the test fills in. Any other takes 1."""
    seconds = {}

    def seconds_of(work, device):
        work()
        table = overrides().table
        return seconds.get(table and next(iter(table.shapes.values())).engine, 1.0)

    monkeypatch.setattr(machine, "seconds_of", seconds_of)
    monkeypatch.setattr(machine, "matmul_rate", lambda device, dtype: 1e12)
    monkeypatch.setattr(race, "MAX_ROUNDS", 2)
    return seconds


@pytest.fixture
def tune(command, tmp_path, clock):
    def run(line):
        out = command(f"tune {line} --output", tmp_path / "table.json")
        return read_table(str(tmp_path / "table.json")), " ".join(out.split())

    return run


def test_the_winner_is_written_and_runs_only_when_named(
    tune, clock, command, tmp_path, monkeypatch
):
    clock["float32"] = 0.5
    table, out = tune("--shapes 48x16:2 16x48 20x20")
    assert table.shapes == {(16, 48): Choice("float32"), (20, 20): Choice("float32")}
    assert "48x16:2 16x48:1 default: int16" in out
    assert "float32 500.00 2.00x" in out
    y = torch.randn(48, 16)
    wide = rgkernels.polar(y, precision="float32")
    assert not torch.equal(rgkernels.polar(y), wide)
    monkeypatch.setenv("RGKERNELS_TUNING", str(tmp_path / "table.json"))
    assert torch.equal(rgkernels.polar(y), wide)
    assert "with 2 shapes (measured on" in " ".join(command("info").split())


def test_an_engine_that_breaks_the_contract_or_raises_is_dropped_and_named(
    tune, clock, monkeypatch
):
    iterate = library.iterate

    def faulty(stacks, spares, plan, *unit):
        if stacks[0].dtype == torch.float16:
            raise NotImplementedError("no float16 here\nand more")
        return iterate(stacks, spares, plan[:-1], *unit)

    monkeypatch.setattr(library, "iterate", faulty)
    clock.update(float16=0.1, bfloat16=0.1, float32=0.1)
    table, out = tune("--shapes 48x16")
    assert table.shapes == {(16, 48): Choice("int16")}
    assert "Dropped float16 on 48x16:1: NotImplementedError: no float16 here Dropped" in out
    assert "Dropped float32 on 48x16:1: its error is" in out


def test_emulated_products_are_not_waited_for(tune, monkeypatch):
    monkeypatch.setattr(machine, "matmul_rate", lambda _, dtype: 1 if dtype == torch.half else 1e12)
    assert "Dropped float16 on 8x8:1: its products are too slow here" in tune("--shapes 8x8")[1]


@pytest.mark.parametrize(
    ("number", "change", "breach"),
    [
        (0, lambda x: x * 1.1, "its error is 0.1 on a power-law matrix of 40x90"),
        (2, lambda x: x * torch.nan, "its error is nan on a spiked matrix"),
        (4, lambda x: x * 0.5, "its error is 0.5 on a constant matrix"),
    ],
)
def test_the_contract_names_the_input_on_which_it_is_broken(monkeypatch, number, change, breach):
    contract, polar = Contract(40, 90, CPU, "the default schedule"), rgkernels.polar
    assert contract.breach() is None

    def changed(*arguments):
        results = polar(*arguments)
        results[number] = change(results[number])
        return results

    monkeypatch.setattr(rgkernels, "polar", changed)
    assert breach in contract.breach()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_contract_sees_an_overshoot_that_the_error_hides(monkeypatch, schedule):
    polar = rgkernels.polar

    def overshooting(*arguments):
        results = polar(*arguments, precision="float32")
        u, s, vh = torch.linalg.svd(results[1], full_matrices=False)
        s[0] = 1.28 if schedule == "the default schedule" else 1.25
        results[1] = u * s @ vh
        return results

    monkeypatch.setattr(rgkernels, "polar", overshooting)
    assert "singular value is too large on a Gaussian" in Contract(300, 200, CPU, schedule).breach()


def test_one_tiling_of_each_size_serves_all_heats():
    first, second, large = (Tiles(64, 32, 4, 2), Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3))

    def heat(*seconds):
        candidates = [
            Candidate("float16"),
            *(Candidate("triton", t) for t in (first, second, large)),
        ]
        return Heat([], [], seconds=dict(zip(candidates, seconds, strict=True)))

    # The second is quicker in sum, but only where another engine wins anyway.
    heats = [heat(3, 1, 2, 9), heat(9, 50, 20, 5)]
    assert tuning.best_tiles(heats) == [first, large]
    assert tuning.best_tiles(heats[1:]) == [second, large]
    broken = Heat(
        [], [], seconds={Candidate("float16"): 1}, dropped={Candidate("triton", first): ""}
    )
    assert tuning.best_tiles([*heats, broken]) == [second, large]


def test_on_a_gpu_matrices_that_share_launches_race_together():
    shapes = [(768, 768), (3072, 768), (4, 760, 2048), (512, 2048), (100, 100), (100, 300)]
    assert len(tuning.raced_together(shapes, CPU)) == 6
    with rehearsed_gpu() as device:
        assert tuning.raced_together(shapes, device) == [shapes[:3], *([s] for s in shapes[3:])]


@pytest.mark.slow
def test_a_tiling_that_does_not_compile_leaves_triton_on_for_the_others(tune, clock, monkeypatch):
    iterate = triton_engine.iterate

    def within_memory(stacks, spares, plan, tile, tiling):
        if tiling.stages > 4:
            raise RuntimeError("out of resource: shared memory")
        return iterate(stacks, spares, plan, tile, tiling)

    monkeypatch.setattr(triton_engine, "iterate", within_memory)
    clock["triton"] = 0.5
    with rehearsed_gpu() as device:
        table, out = tune("--shapes 20x130 --tilings 64,64,4,9 64,32,8,2")
        assert "Dropped triton 64,64,4,9 on 20x130:1: RuntimeError: out of resource" in out
        assert cuda.why_no_triton(device) is None
        assert table.shapes == {(20, 130): Choice("triton", 64)}
        assert table.tilings[64][:3] == (32, 8, 2)
        with overriding(table=table):
            assert Contract(20, 130, device, "Polar Express").breach() is None


@pytest.mark.filterwarnings("ignore:.*Triton is not installed")
def test_a_table_made_without_triton_leaves_other_shapes_to_the_library(tune, monkeypatch):
    with rehearsed_gpu():
        with monkeypatch.context() as patch:
            patch.setattr(cuda.runtime, "has_triton", lambda: False)
            table, _ = tune("--shapes 8x8")
        assert table.gpu is None
        y = torch.randn(9, 20)
        with overriding(table=table):
            assert torch.equal(rgkernels.polar(y), rgkernels.polar(y, precision="float16"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output missing/table.json", "in a folder that exists"),
        ("--tilings 64,128,4,3", "'64,128,4,3' is not a tiling"),
        ("--tilings 64,64,4,3", "which does not run on cpu"),
        ("--dtype float64", "invalid choice"),
        ("gpt3", "no workload 'gpt3'"),
    ],
)
def test_bad_arguments_give_one_line(command, arguments, message):
    assert message in command.error(f"tune {arguments}")
