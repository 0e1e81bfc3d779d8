"""Every probe of the guard, one by one; and all of them under compute-sanitizer, as a program."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch

import rgkernels
from benchmarks.gpu.requirements import cuda_tool
from benchmarks.gpu.runner import Run
from benchmarks.gpu.setting import Sizes, on_the_gpu, sizes, the_gpu
from rgkernels.backends.cuda import probes, runtime
from rgkernels.backends.cuda.families import WHOLE_TILES
from rgkernels.bench import tilings, tuning
from rgkernels.bench.tilings import Tiles
from rgkernels.bench.workloads import Shape
from rgkernels.core.operands import COMPUTE_DTYPE
from rgkernels.core.tables import TILES
from tests.ops.slots import METHODS

Probes = dict[str, Callable[[], None]]
WHOLE = [f"whole {tile}" for tile in WHOLE_TILES]
# Wide and tall, each with its Gram product in one piece and in several. That is every kernel.
_TILED: list[Shape] = [(2, 200, 400), (400, 200), (200, 4200), (4200, 200)]
_TILED_IN_REHEARSAL: list[Shape] = [(20, 130)]
_MODULE_KERNELS = "2rg3gpu"  # the namespace rg::gpu, as it is mangled


def groups(scale: Sizes) -> list[str]:
    """Each gets a process, since a kernel that faults leaves CUDA unusable in its own."""
    return [*WHOLE, *(f"tiles of {tile}" for tile in TILES), *scale.methods, "the other kernels"]


@on_the_gpu
def probe_group(run: Run, device: torch.device, group: str) -> None:
    for name, probe in _probes(group, device, run.rehearsal).items():
        with run.attempt(name):
            probe()
            run.record(passed=name)


def probe_tiles(tiles: Tiles, device: torch.device, rehearsal: bool) -> None:
    _probe_triton(_TILED_IN_REHEARSAL if rehearsal else _TILED, tiles, device)


def sanitize(run: Run, tool: str) -> None:
    """Only our kernels are watched. A rehearsal's are built with the host's sanitizer instead."""
    command = [sys.executable, "-m", __name__, *["--rehearse"] * run.rehearsal]
    kernels = [
        name for name, value in vars(runtime.triton_kernels()).items() if hasattr(value, "fn")
    ]
    watched = ",".join([f"kns={_MODULE_KERNELS}", *(f"kne={name}" for name in kernels)])
    options = f"--tool {tool} --kernel-name {watched} --report-api-errors no --error-exitcode 1"
    if not run.rehearsal:
        if not (sanitizer := cuda_tool("compute-sanitizer")):
            raise RuntimeError("compute-sanitizer is not on the PATH or in CUDA_HOME")
        command = [sanitizer, *options.split(), *command]
    # Or an overrun would land unseen in the rest of a block that torch has cached.
    subprocess.run(["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *command], check=True)


def _probes(group: str, device: torch.device, rehearsal: bool) -> Probes:
    kind, _, size = group.rpartition(" ")
    if kind == "whole":
        return {group: partial(_probe_triton, [(3, int(size), int(size) - 1)], None, device)}
    if kind == "tiles of":
        tiles = Tiles(int(size), *tilings.untuned_table(device).tilings[int(size)][:3])
        return {group: partial(probe_tiles, tiles, device, rehearsal)}
    return {
        f"{group}: {probe.__name__} in {dtype}": partial(probe, device, *arguments)
        for dtype in sizes(rehearsal).dtypes
        for probe, *arguments in _variants(group, dtype)
    }


def _variants(group: str, dtype: torch.dtype) -> list[tuple]:
    """Those that the back end can meet with parameters of `dtype`."""
    wide = COMPUTE_DTYPE[dtype]
    if method := METHODS.get(group):
        fuses = dtype != torch.float64 or not method.polar
        dtypes = dtype, dtype, dtype if dtype == torch.bfloat16 else wide
        stages = [probes.prepare, probes.apply, *[probes.step] * fuses]
        return [(probe, method, True, *dtypes) for probe in stages]
    return [
        (probes.ef21_update, wide, dtype),
        (probes.signs, dtype),
        (probes.tallies, wide),
        (probes.trace_log_project, dtype),
        *[(probes.normalization, dtype)] * (dtype != torch.float64),
        *[(probes.adamw_step, dtype)] * (dtype != wide),
    ]


def _probe_triton(shapes: list[Shape], tiles: Tiles | None, device: torch.device) -> None:
    table = tuning.table_giving(tuning.Candidate("triton", tiles), shapes, device)
    tilings.probe_triton(shapes, table, device)


def main() -> None:
    rehearsal = "--rehearse" in sys.argv
    with the_gpu(rehearsal) as device, rgkernels.use_backend("cuda"):
        for group in groups(sizes(rehearsal)):
            for name, probe in _probes(group, device, rehearsal).items():
                print(name, flush=True)
                probe()


if __name__ == "__main__":
    main()
