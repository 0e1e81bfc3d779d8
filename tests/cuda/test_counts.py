"""The counts behind the engine rule are what the engines do, and the rule never loses by them."""

import itertools
import math
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rgkernels
from benchmarks import counts
from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.counts import LAUNCH_SECONDS
from rgkernels.backends.cuda.engine_rule import Policy
from rgkernels.backends.cuda.iterate import iterate_workspace
from rgkernels.backends.cuda.workspace import Workspace, place_stacks
from rgkernels.bench.contestants import five_steps
from rgkernels.bench.engines import stacks_of
from rgkernels.bench.workloads import Data
from rgkernels.core.tables import shipped_tables
from tests.ops.test_polar import schedules

H100, META = shipped_tables()["sm_90"], torch.device("meta")
SIDES = [1, 8, 9, 33, 64, 65, 96, 128, 130, 200, 320, 512, 768, 1100, 2048, 4096]


def both(shapes, iteration, table=H100):
    return [counts.counted(shapes, iteration, table, triton)[0] for triton in (True, False)]


def assert_no_worse(default, library, name):
    assert default.launches <= library.launches, name
    assert default.operations <= library.operations, name
    assert default.bytes <= library.bytes, name
    assert not default.busy < 0.5 <= library.busy, name


@schedules
def test_on_no_input_does_the_default_do_more_work_or_idle_where_the_library_would_not(schedule):
    for name, shapes in counts.inputs().items():
        assert_no_worse(*both(shapes, five_steps(schedule)), name)


@pytest.mark.slow
def test_nor_on_the_models_which_the_printed_table_adds(monkeypatch, capsys):
    untuned = pytest.importorskip("benchmarks.untuned")
    for name, shapes in untuned.models().items():
        assert_no_worse(*both(shapes, five_steps()), name)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("sys.argv", ["counts", "bert", "moe"])
    counts.main()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[3:5]] == [
        "bert",
        "moe",
    ]


def test_nor_on_any_one_shape_unless_one_short_kernel_replaces_many_launches():
    for side, aspect, batch in itertools.product(SIDES, [1, 1.3, 4, 15, 500], [1, 3, 40, 20_000]):
        shape = (batch, side, int(aspect * side))
        if batch * max(side, 64) * max(shape[2], 64) <= 1 << 27:
            default, library = both([shape], five_steps())
            if default.launches > 1 or default.seconds > library.launches * LAUNCH_SECONDS / 2:
                assert_no_worse(default, library, shape)


@pytest.mark.parametrize("name", ["gpt2", "nanochat-d12", "llama-1b", "moe", "256 of 512x512"])
def test_triton_saves_a_quarter_of_the_arithmetic_on_large_workloads_and_fills_the_gpu(name):
    default, library = both(counts.inputs()[name], five_steps())
    assert default.operations < 0.75 * library.operations
    assert default.busy > 0.9


class Launches(TorchDispatchMode):
    """What a GPU would be given: Triton's grids, and torch's kernels."""

    def __init__(self):
        super().__init__()
        self.grids, self.kernels, self.operations, self.in_triton = [], 0, 0, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (self.in_triton or op.is_view or "empty" in name):
            # A product that is not in place first copies its addend to its output.
            self.kernels += 2 if name == "baddbmm" else 1
            if name.startswith("baddbmm"):
                self.operations += 2 * args[1].numel() * args[2].shape[2]
        return op(*args, **kwargs or {})

    @contextmanager
    def recording(self, run):
        def record(kernel, *args, grid, **options):
            self.grids.append((kernel.fn.__name__, math.prod(grid)))
            self.in_triton = True
            run(kernel, *args, grid=grid, **options)
            self.in_triton = False

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(pytest.importorskip("triton").JITFunction, "run", record)
            yield

    def assert_are(self, counted):
        assert self.kernels + len(self.grids) == counted.launches
        blocks = sum(size for name, size in self.grids if name != "store_gram")
        # The library's own blocks cannot be seen.
        assert blocks < counted.blocks if self.operations else blocks == counted.blocks
        assert self.operations <= counted.operations


@schedules
@pytest.mark.parametrize("triton", [True, False], ids=["default", "library"])
def test_the_counted_launches_and_blocks_are_made_at_the_real_sizes(monkeypatch, schedule, triton):
    monkeypatch.setattr(runtime, "current", lambda device: nullcontext())
    policy, inputs = Policy(five_steps(schedule), H100 if triton else None), counts.inputs()
    for name in ("gpt2", "vit, off the tiles", "one 64x262144", "LoRA, rank 8", "200 of 16x16"):
        launches = Launches()
        for placement in place_stacks(stacks_of(inputs[name], Data(META)), policy):
            workspace = Workspace(placement, META)
            with launches.recording(lambda *args, **options: None):
                iterate_workspace(workspace)
        counted, _ = counts.counted(inputs[name], policy.iteration, H100, triton)
        launches.assert_are(counted)
        if name == "gpt2" and not triton:  # which has no padding
            assert launches.operations == counted.operations


def test_the_emulated_kernels_make_the_counted_launches_blocks_and_arithmetic(
    emulated, monkeypatch
):
    import triton
    from triton.runtime.interpreter import InterpreterBuilder

    shapes = [(2, 20, 30), (1, 130, 64), (1, 60, 2100)]
    stacks = [torch.randn(shape) for shape in shapes]
    rgkernels.polar(stacks)  # the probes
    dot, operations, launches = InterpreterBuilder.create_dot, [], Launches()

    def counting(builder, a, b, *arguments):
        operations.append(2 * a.data.size * b.data.shape[1])
        return dot(builder, a, b, *arguments)

    def recorded(workspace):
        with launches.recording(triton.JITFunction.run):
            iterate_workspace(workspace)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counting)
    monkeypatch.setattr("rgkernels.backends.cuda.unguarded.iterate_workspace", recorded)
    rgkernels.polar(stacks)
    counted, engines = counts.counted(shapes, five_steps(), H100, triton=True)
    assert engines == ["64", "whole"]
    assert "gram_parts" in dict(launches.grids)
    launches.assert_are(counted)
    assert sum(operations) == counted.operations
