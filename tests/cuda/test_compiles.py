"""Every kernel compiles for every GPU, without spills and within its shared memory."""

import re
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from rgkernels.backends.cuda import runtime, unguarded
from rgkernels.backends.cuda.tiles import TILINGS, WHOLE_TILES
from rgkernels.core.iteration import make_iteration

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# The most that one block can have, from the CUDA programming guide.
SHARED_KB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
# Whole, then wide, tall and square in each tile.
SHAPES = [(side, side) for side in WHOLE_TILES]
SHAPES += [(64, 192), (192, 64), (192, 192), (640, 768), (768, 640), (640, 640)]


def cuobjdump(*arguments):
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *arguments], text=True)


def resources(path):
    """For each function in a binary: its GPU, and its use of each resource."""
    gpu, functions = None, []
    for line in cuobjdump("-res-usage", path).splitlines():
        if line.startswith("arch = "):
            gpu = line.split()[-1]
        elif "REG:" in line:
            functions.append((gpu, {k: int(v) for k, v in re.findall(r"(\w+):(\d+)", line)}))
    return functions


@pytest.fixture
def compile_polar(monkeypatch):
    """Takes polar's launches through Triton's own specialisation, and only compiles them."""
    from triton.backends.compiler import GPUTarget

    run = triton.JITFunction.run

    def compile_for(gpu, shapes, coefficients=(3.4445, -4.775, 2.0315), steps=5):
        compiled = {}

        def only_compile(kernel, *args, grid, warmup, **kwargs):
            binary = run(kernel, *args, grid=grid, warmup=True, **kwargs)
            compiled[binary.hash] = binary

        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{gpu}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", gpu, 32),
        )
        monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(triton.JITFunction, "run", only_compile)
        monkeypatch.setattr(runtime, "capability", lambda device: divmod(gpu, 10))
        monkeypatch.setattr(runtime, "current", lambda device: nullcontext())
        monkeypatch.setattr(runtime, "extension", lambda: "absent")
        stacks = [torch.ones(shape).view(-1, *shape[-2:]) for shape in shapes]
        unguarded.polar(stacks, stacks, make_iteration(coefficients, steps, 1e-7, "auto"))
        return compiled

    return compile_for


def test_every_supported_architecture_is_compiled():
    assert {gpu // 10 for gpu in SHARED_KB} == set(TILINGS)


@pytest.mark.parametrize("gpu", SHARED_KB)
def test_triton_kernels_fit_and_use_the_tensor_cores(gpu, compile_polar, tmp_path):
    binaries = compile_polar(gpu, SHAPES).values()
    assert len(binaries) == len(WHOLE_TILES) + 5 * len(TILINGS[gpu // 10])
    for binary in binaries:
        (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        ((_, used),) = resources(tmp_path / "kernel.cubin")
        assert used["STACK"] == used["LOCAL"] == 0, binary.name
        assert binary.metadata.shared <= SHARED_KB[gpu] * 1024, binary.name
        assert "mma" in binary.asm["ptx"], binary.name
        if binary.name != "all_steps":
            assert "cp.async" in binary.asm["ptx"], f"{binary.name} is not pipelined"


def test_a_new_shape_batch_or_schedule_compiles_nothing(compile_polar):
    shapes = [(1, 1), (17, 33), (16, 100, 3), (3, 1, 200), (333, 130), (2, 520, 1000), (900, 513)]
    known = compile_polar(90, SHAPES)
    assert compile_polar(90, shapes, "polar_express", 6).keys() <= known.keys()
