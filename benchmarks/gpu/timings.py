"""The stages that time whole steps."""

import os
from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.profiler import DeviceType, profile

from benchmarks.gpu.runner import Run
from benchmarks.gpu.setting import Workloads, on_the_gpu, sizes
from rgkernels.bench import machine
from rgkernels.bench.contestants import Contestant, Entry, ours
from rgkernels.bench.engines import engines_of
from rgkernels.bench.muon import against_peers, default_peers
from rgkernels.bench.peers import TORCH, peers
from rgkernels.bench.race import Race
from rgkernels.bench.workloads import Data, shape_text
from rgkernels.core.overrides import overriding
from rgkernels.core.tables import read_table

DTYPES = (torch.float32, torch.bfloat16)
_CPU = torch.device("cpu")
_PROFILED_STEPS = 3


@on_the_gpu
def beside_peers(run: Run, device: torch.device, dtype: torch.dtype, compile: bool) -> None:
    _beside_peers(run, sizes(run.rehearsal).workloads, Data(device, dtype), compile, 1.0)


def cpu_beside_peers(run: Run, threads: int, seconds: float) -> None:
    torch.set_num_threads(threads)
    run.record(hardware=machine.describe(_CPU))
    _beside_peers(run, sizes(run.rehearsal).cpu_workloads, Data(_CPU), False, seconds)


@on_the_gpu
def compile_peers(run: Run, device: torch.device, share: int) -> None:
    """Fill Inductor's cache with one worker's share of the shapes. In turn they take minutes."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    scale = sizes(run.rehearsal)
    stacks = dict.fromkeys(each for w in scale.workloads.values() for each in Counter(w).items())
    jobs = [(stack, dtype) for stack in stacks for dtype in DTYPES]
    for (shape, count), dtype in jobs[share :: scale.workers]:
        for name in ("compiled", "gram-compiled"):
            with run.attempt(f"{name} on {count} of {shape_text(shape)} in {dtype}"):
                tensors = Data(device, dtype, "gaussian").draw([shape] * count)
                Entry(peers(device, compile=True)[name], *tensors).step()
                del tensors
                torch.cuda.empty_cache()  # for the other workers


@on_the_gpu
def kernel_times(run: Run, device: torch.device) -> None:
    """Microseconds a step of each kernel, under the rule and on the library engine."""
    where = DeviceType.CPU if run.rehearsal else DeviceType.CUDA
    for name, shapes in sizes(run.rehearsal).workloads.items():
        for dtype in DTYPES:
            entry = Entry(ours("Muon"), *Data(device, dtype).draw(shapes))
            for engine in (None, "float16"):
                with run.attempt(f"{name} in {dtype} on {engine}"), overriding(engine=engine):
                    entry.step()
                    with profile() as profiler:
                        for _ in range(_PROFILED_STEPS):
                            machine.seconds_of(entry.step, device)
                    kernels = {
                        event.key: {
                            "launches": event.count / _PROFILED_STEPS,
                            "microseconds": event.device_time_total / _PROFILED_STEPS,
                        }
                        for event in profiler.key_averages()
                        if event.device_type == where and not event.is_user_annotation
                    }
                    if not kernels:
                        raise RuntimeError("the profiler saw no kernel")
                    run.record(workload=name, dtype=str(dtype), engine=engine, kernels=kernels)


@on_the_gpu
def confirm(run: Run, device: torch.device) -> None:
    """The rule beside each engine and beside the tuned table, in a process that did not tune."""
    field = [
        _ours("the rule"),
        _ours("float16", engine="float16"),
        _ours("triton", engine="triton"),
    ]
    path = run.table or run.folder / "tuning.json"
    if path.exists():
        field.append(_ours("the table", table=read_table(str(path))))
    else:
        run.record(f"There is no {path}, so only the shipped rule is confirmed.")
    scale = sizes(run.rehearsal)
    _race(run, field, scale.workloads | scale.untuned, Data(device))


def cpu_engines(run: Run) -> None:
    """On a processor with AMX, the rule gives large matrices to bfloat16."""
    field = [
        _ours("the rule"),
        _ours("int16", engine="int16"),
        _ours("bfloat16", engine="bfloat16"),
    ]
    _race(run, field, sizes(run.rehearsal).cpu_workloads, Data(_CPU))


@on_the_gpu
def methods(run: Run, device: torch.device) -> None:
    scale = sizes(run.rehearsal)
    field = [ours(method) for method in dict.fromkeys(["Muon", *scale.methods])]
    for dtype in DTYPES:
        _race(run, field, dict([next(iter(scale.workloads.items()))]), Data(device, dtype))


@on_the_gpu
def first_step(run: Run, device: torch.device) -> None:
    """The first run of this stage in a part finds Triton's cache empty, and the next one full."""
    os.environ["TRITON_CACHE_DIR"] = str(run.scratch / "triton")
    name, shapes = next(iter(sizes(run.rehearsal).workloads.items()))
    seconds = machine.seconds_of(Entry(ours("Muon"), *Data(device).draw(shapes)).step, device)
    run.record(f"{name}: {seconds:.2f} s", workload=name, seconds=seconds)


def _beside_peers(
    run: Run, workloads: Workloads, data: Data, compile: bool, seconds: float
) -> None:
    field = default_peers(data.device, compile)
    seconds *= sizes(run.rehearsal).patience
    for name, shapes in workloads.items():
        with run.attempt(name):
            result = against_peers(
                shapes, data, field, seconds, trim=data.device == _CPU and seconds > 0
            )
            gains = [
                f"{result['peers'][peer]['ratio']:.2f}x {peer}"
                for peer in dict.fromkeys([TORCH, result["fastest_peer"]])
                if peer in result["peers"]
            ]
            lost = [f"{peer} failed" for peer in result["failed"]]
            summary = f"{name}: {result['ours']['median_ms']:.3g} ms, {', '.join(gains + lost)}"
            run.record(summary, workload=name, dtype=str(data.dtype), **result)


def _race(run: Run, field: Sequence[Contestant], workloads: Workloads, data: Data) -> None:
    for name, shapes in workloads.items():
        with run.attempt(name):
            race = Race(field, shapes, data).run(0.5 * sizes(run.rehearsal).patience)
            results, failures = race.results(), race.failures
            del race  # before the next workload needs the memory
            times = ", ".join(f"{who} {each['median_ms']:.3g}" for who, each in results.items())
            run.record(
                f"{name}, ms: {times}".replace("rgkernels.", ""),
                workload=name,
                dtype=str(data.dtype),
                engines=engines_of(shapes, data),
                results=results,
            )
            for who, reason in failures.items():
                run.fail(f"{who} on {name}", reason)


def _ours(name: str, **overrides: Any) -> Contestant:
    muon = ours("Muon")

    def build(params: list[torch.nn.Parameter]) -> Any:
        step = overriding(**{"engine": None, "table": None} | overrides)(muon.build(params).step)
        return SimpleNamespace(step=step)

    return muon._replace(name=name, build=build)
