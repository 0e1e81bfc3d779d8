"""The GPU that a stage runs on, and the sizes: real ones, or those of a rehearsal."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.runner import Run
from benchmarks.inputs import HARD_ON_A_GPU, UNTUNED
from rgkernels.backends import cuda
from rgkernels.bench.tilings import USUAL_TILES, Tiles
from rgkernels.bench.workloads import CPU_WORKLOADS, WORKLOADS, Shape, workload

Workloads = dict[str, list[Shape]]


class Sizes(NamedTuple):
    workloads: Workloads  # the first matters most, and the last is the likeliest to be cut off
    cpu_workloads: Workloads
    untuned: Workloads
    tiles: tuple[Tiles, ...]
    dtypes: tuple[torch.dtype, ...]  # those that are probed
    methods: tuple[str, ...]  # between them they run every stage
    workers: int
    patience: float  # the share of its usual seconds that a race takes


def sizes(rehearsal: bool) -> Sizes:
    if rehearsal:
        tiny: Workloads = {"tiny": [(2, 16, 24)]}
        tiles = (Tiles(64, 32, 4, 2),)
        return Sizes(tiny, tiny, {"8x8": [(8, 8)]}, tiles, (torch.float32,), ("NorMuon",), 1, 0)
    order = dict.fromkeys(["gpt2", "nanochat-d12", "llama-1b", "moe", *WORKLOADS])
    lora = {name: shapes for name, shapes in UNTUNED.items() if name.startswith("LoRA")}
    return Sizes(
        {name: workload(name, torch.device("cuda")) for name in order},
        {name: workload(name, torch.device("cpu")) for name in CPU_WORKLOADS},
        lora | HARD_ON_A_GPU,
        USUAL_TILES,
        (torch.float32, torch.bfloat16, torch.float16, torch.float64),
        ("Muon", "SignSGD", "MuonSign", "EF21SignMuon", "EF21MuonSign", "NorMuon"),
        workers=max(1, min(12, cores() - 2)),
        patience=1,
    )


def cores() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def the_gpu(rehearsal: bool) -> Iterator[torch.device]:
    if rehearsal:
        from benchmarks.gpu.rehearsal import rehearsed_gpu  # it needs pytest and the tests

    with rehearsed_gpu() if rehearsal else nullcontext(torch.device("cuda", 0)) as device:
        yield device


def on_the_gpu(work: Callable[..., None]) -> Callable[..., None]:
    """Make a stage of `work(run, device, ...)`.

    If a kernel fails the guard, the stage goes on with what the back end falls back to, whose
    results are worth having too, and then ends as a failure.
    """

    @wraps(work)
    def stage(run: Run, **options: Any) -> None:
        with the_gpu(run.rehearsal) as device:
            work(run, device, **options)
            if reason := cuda.why_no_triton(device):
                run.fail("Triton is off", reason)
            if reason := cuda.why_no_module(device):
                run.fail("The CUDA module is off", reason)

    return stage
