"""Every kernel compiles for every GPU, without spills and within its shared memory."""

import re
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.engine_rule import Policy
from rgkernels.backends.cuda.families import WHOLE_TILES, family_of, padded
from rgkernels.backends.cuda.iterate import iterate
from rgkernels.core.iteration import make_iteration
from rgkernels.core.tables import TILES, Choice, shipped_tables

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# The most that one block can have, from the CUDA programming guide.
SHARED_KB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
# Whole; then in each tile wide and tall, with a Gram product in one piece and in several.
CASES = [((side, side), None) for side in WHOLE_TILES]
CASES += [(s, tile) for tile in TILES for m in (256, 4096) for s in ((128, m), (m, 128))]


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

    def compile_for(gpu, cases, coefficients=(3.4445, -4.775, 2.0315), steps=5):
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
        monkeypatch.setattr(runtime, "current", lambda device: nullcontext())
        iteration = make_iteration(coefficients, steps, 1e-7, "auto")
        policy = Policy(iteration, shipped_tables()[f"sm_{gpu // 10}0"])
        for (*batch, rows, cols), tile in cases:
            choice = Choice("triton", tile)
            x = torch.ones(batch[0] if batch else 1, *padded((rows, cols), choice)).half()
            family = family_of((rows, cols), choice, iteration)
            iterate(family, [x], [x.clone()], [torch.ones(len(x))], policy)
        return compiled

    return compile_for


def test_every_supported_architecture_is_compiled():
    assert {f"sm_{gpu // 10}0" for gpu in SHARED_KB} == set(shipped_tables())


@pytest.mark.parametrize("gpu", SHARED_KB)
def test_triton_kernels_fit_and_use_the_tensor_cores(gpu, compile_polar, tmp_path):
    binaries = compile_polar(gpu, CASES).values()
    assert len(binaries) == len(WHOLE_TILES) + 10 * len(TILES)
    spills = set()
    for binary in binaries:
        (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        ((_, used),) = resources(tmp_path / "kernel.cubin")
        if used["STACK"] or used["LOCAL"]:
            spills.add(binary.name)
        assert binary.metadata.shared <= SHARED_KB[gpu] * 1024, binary.name
        assert ("mma" in binary.asm["ptx"]) == (binary.name != "store_gram"), binary.name
        if binary.name not in ("all_steps", "store_gram"):
            assert "cp.async" in binary.asm["ptx"], f"{binary.name} is not pipelined"
    if (gpu, spills) == (100, {"all_steps"}) and triton.__version__.startswith("3.9."):
        pytest.xfail("Triton 3.9 spills a few registers of the largest whole tile on Blackwell")
    assert not spills


def test_a_new_shape_batch_or_schedule_compiles_nothing(compile_polar):
    cases = [((1, 1), None), ((17, 33), None), ((16, 100, 3), None), ((3, 1, 200), 64)]
    cases += [((333, 130), 64), ((2, 520, 1000), 128), ((900, 513), 128), ((5, 9, 7000), 64)]
    known = compile_polar(90, CASES)
    assert compile_polar(90, cases, "polar_express", 6).keys() <= known.keys()
