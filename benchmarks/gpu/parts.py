"""The stages of each part, and the seconds that each may count on. A part has 460 in all."""

from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.gpu import checks, probing, suite, sweep, timings
from benchmarks.gpu.runner import Run, Wave
from benchmarks.gpu.setting import cores, sizes

_BUILD = Wave(70, {"build": checks.build})
# For the workloads with most shapes, or the largest ones. The others' sweeps get 20.
_SWEEP_SECONDS = {"llama-1b": 50, "resnet18": 35, "gpt2": 25, "moe": 25}


def proving(run: Run) -> list[Wave]:
    scale = sizes(run.rehearsal)
    compilers = {
        f"compile peers {share + 1}": partial(timings.compile_peers, share=share)
        for share in range(scale.workers if run.compile else 0)
    }

    def timed(title: str, seconds: float, compile: bool) -> list[Wave]:
        stage = partial(timings.beside_peers, compile=compile)
        return [Wave(seconds, {f"{title} in {d}": partial(stage, dtype=d)}) for d in timings.DTYPES]

    return [
        _BUILD,
        Wave(40, {"hardware": checks.describe, **_probes(probing.groups(scale))}),
        Wave(80, {"memcheck": partial(probing.sanitize, tool="memcheck"), **compilers}),
        # Eager peers first, so that there are timings even if compiling takes too long.
        *timed("eager peers", 30, compile=False),
        Wave(25, {"kernel times": timings.kernel_times}),
        *timed("every peer", 45, compile=True) * run.compile,
        Wave(95, {"tests": partial(suite.run_tests, workers=scale.workers)}),
    ]


def tuning(run: Run) -> list[Wave]:
    scale = sizes(run.rehearsal)
    tilings = {f"tiling {each}": partial(sweep.compile_tiles, tiles=each) for each in scale.tiles}
    return [
        _BUILD,
        Wave(60, {"hardware": checks.describe, **_probes(probing.WHOLE), **tilings}),
        *(
            Wave(_SWEEP_SECONDS.get(name, 20), {f"sweep {name}": partial(sweep.race, names=[name])})
            for name in scale.workloads
        ),
        Wave(20, {"table": sweep.write_table}),
        Wave(95, {"sweep untuned inputs": partial(sweep.race, names=list(scale.untuned))}),
    ]


def confirming(run: Run) -> list[Wave]:
    def on_cpu(threads: int, seconds: float) -> Wave:
        stage = partial(timings.cpu_beside_peers, threads=threads, seconds=seconds / 12)
        return Wave(seconds, {f"CPU, threads: {threads}": stage})

    checking = {
        "hardware": checks.describe,
        "racecheck": partial(probing.sanitize, tool="racecheck"),
        "graph replay": checks.graph_replay,
        "README": checks.readme_example,
        **{f"rank {rank}": partial(checks.one_of_two_ranks, rank=rank) for rank in (0, 1)},
    }
    return [
        _BUILD,
        Wave(70, {"confirmation": timings.confirm}),
        Wave(20, {"methods": timings.methods}),
        Wave(25, {"cold first step": timings.first_step}),
        Wave(10, {"warm first step": timings.first_step}),
        Wave(90, checking),
        on_cpu(1, 70),
        *(on_cpu(threads, 42) for threads in sorted({min(4, cores()), cores()} - {1})),
        Wave(21, {"CPU engines": timings.cpu_engines}),
    ]


def _probes(groups: Sequence[str]) -> dict[str, Callable[[Run], None]]:
    return {f"probe {group}": partial(probing.probe_group, group=group) for group in groups}


PARTS = {1: proving, 2: tuning, 3: confirming}
