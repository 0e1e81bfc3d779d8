"""Each stage runs in a process of its own and under a time limit, and appends what it finds."""

import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
# A wave may take this many times its own seconds, out of those that earlier waves left unused.
_MOST_OVERTIME = 3
_MOST_LOG_BYTES = 1 << 18  # of one stage, so that a flood of errors cannot fill the disk
# What the stages' processes are forked with. Importing torch is known not to start CUDA.
_PRELOADED = ["torch"]
_PRELOADED_IN_REHEARSAL = ["torch._dynamo", "triton", "benchmarks.gpu.rehearsal"]


@dataclass(frozen=True)
class Run:
    """What a stage knows of its part, and where its results go."""

    folder: Path
    scratch: Path  # for the stages of one part to hand things on
    part: int
    rehearsal: bool = False
    compile: bool = True
    table: Path | None = None
    stage: str = ""
    errors: list[str] = field(default_factory=list)

    @property
    def results(self) -> Path:
        return self.folder / f"part{self.part}.jsonl"

    def record(self, summary: str | None = None, /, **findings: Any) -> None:
        """Append one line at once. The `summary` is printed too, when the stage has ended."""
        line = json.dumps({"stage": self.stage, "summary": summary, **findings}) + "\n"
        with open(self.results, "ab", buffering=0) as file:  # one write, which no other can split
            file.write(line.encode())

    def fail(self, subject: str, reason: str) -> None:
        """The stage goes on, and ends as a failure."""
        self.errors.append(subject)
        self.record(f"{subject}: {' '.join(reason.split())[:300]}", subject=subject, error=reason)

    @contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        print(subject, flush=True)  # so that the log says where a crash happened
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.fail(subject, f"{type(error).__name__}: {error}")


class Wave(NamedTuple):
    """Stages, by name, that run at the same time. One that is timed has a wave to itself."""

    seconds: float
    stages: dict[str, Callable[[Run], None]]


def run_part(waves: Sequence[Wave], run: Run, start: float) -> list[str]:
    """The stages that failed. It ends within the sum of the waves' seconds from `start`, and each
    wave keeps its own seconds whatever the earlier ones do."""
    failed, deadline = [], start
    run = replace(run, stage="start")
    run.record(part=run.part, time=time.strftime("%Y-%m-%dT%H:%M:%S%z"), rehearsal=run.rehearsal)
    print(f"Part {run.part}{' (a rehearsal, whose times mean nothing)' * run.rehearsal}")
    for wave in waves:
        deadline += wave.seconds
        # A rehearsal shares a few cores with other work, and has no lease to fit.
        left = float("inf") if run.rehearsal else deadline - time.monotonic()
        failed += _run_wave(wave, run, min(left, _MOST_OVERTIME * wave.seconds))
    return failed


def _run_wave(wave: Wave, run: Run, limit: float) -> list[str]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED + _PRELOADED_IN_REHEARSAL * run.rehearsal)
    known, start = run.results.stat().st_size, time.monotonic()
    processes: dict[str, BaseProcess] = {}
    ended: dict[str, tuple[str, float]] = {}
    try:
        for name, work in wave.stages.items():
            process = context.Process(target=_enter, args=(work, replace(run, stage=name), limit))
            process.start()
            processes[name] = process
        while running := {p.sentinel: name for name, p in processes.items() if name not in ended}:
            ready = connection.wait(running, timeout=max(0, start + limit - time.monotonic()))
            for name in (running[sentinel] for sentinel in ready or running):
                ended[name] = _outcome(processes[name].exitcode), time.monotonic() - start
    finally:
        for process in processes.values():
            _end(process)
    summaries = _summaries(run.results, known)
    for name in processes:
        stage, (outcome, seconds) = replace(run, stage=name), ended[name]
        stage.record(outcome=outcome, seconds=round(seconds, 1))
        _keep_log(stage, outcome)
        print(f"{seconds:4.0f} s  {name}: {outcome}")
        print(*(f"          {text}\n" for of, text in summaries if of == name), sep="", end="")
    return [name for name in processes if ended[name][0] != "ok"]


def _enter(work: Callable[[Run], None], run: Run, limit: float) -> None:
    os.setsid()  # so that whatever it starts can be ended with it
    log = os.open(_log_of(run), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(0.9 * limit, 0.1))  # where a hang is
    with run.attempt(run.stage):
        work(run)
    sys.exit(bool(run.errors))


def _outcome(status: int | None) -> str:
    if status is None:
        return "timed out"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return "failed" if status else "ok"


def _end(process: BaseProcess) -> None:
    assert process.pid
    process.kill()  # which may not have made its group yet
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join(1)


def _summaries(results: Path, since: int) -> list[tuple[str, str]]:
    found = []
    for line in results.read_bytes()[since:].splitlines():
        with suppress(ValueError):  # a line whose writer was killed
            record = json.loads(line)
            found.append((record["stage"], record["summary"]))
    return [(stage, summary) for stage, summary in found if summary]


def _log_of(run: Run) -> Path:
    return run.scratch / f"{run.stage}.log"


def _keep_log(run: Run, outcome: str) -> None:
    output = _log_of(run).read_bytes() if _log_of(run).exists() else b""
    with open(run.folder / f"part{run.part}.log", "ab") as log:
        log.write(f"==== {run.stage}: {outcome}\n".encode() + output[-_MOST_LOG_BYTES:] + b"\n")
