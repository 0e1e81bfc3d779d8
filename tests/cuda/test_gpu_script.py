"""benchmarks/gpu.sh: its runner, its budget, and a rehearsal with only the packages it asks for."""

import json
import os
import signal
import subprocess
import sysconfig
import time
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.gpu import parts, requirements, runner
from benchmarks.gpu.runner import ROOT, Run, Wave
from rgkernels.core.tables import read_table
from tests.cuda.emulation import interpreted_triton

SCRIPT = ROOT / "benchmarks/gpu.sh"


@pytest.mark.parametrize("number", parts.PARTS)
def test_a_part_builds_first_and_ends_within_eight_minutes(number, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    waves = parts.PARTS[number](Run(tmp_path, tmp_path, number))
    assert list(waves[0].stages) == ["build"]
    assert sum(wave.seconds for wave in waves) <= 8 * 60 - 20
    names = [name for wave in waves for name in wave.stages]
    assert len(names) == len(set(names))


def test_a_hang_takes_only_its_own_seconds_and_those_left_over(tmp_path, monkeypatch):
    now, limits = [0], []

    def run_wave(wave, run, limit):
        limits.append(limit)
        now[0] += limit if "hang" in wave.stages else 1
        return []

    monkeypatch.setattr(runner, "_run_wave", run_wave)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    waves = [Wave(50, {}), Wave(10, {"hang": None}), Wave(20, {"hang": None}), Wave(7, {})]
    runner.run_part(waves, Run(tmp_path, tmp_path, 1), start=0)
    assert limits == [50, 30, 49, 7]


def test_everything_that_is_missing_is_named_at_once(monkeypatch):
    monkeypatch.setattr(requirements, "find_spec", lambda name: name not in ("xdist", "ninja"))
    monkeypatch.setattr(requirements, "cuda_tool", lambda name: None)
    assert "missing: ninja, pytest-xdist, nvcc." in requirements.missing(rehearsal=False)


def with_requirements(names):
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        if (wanted.name, *wanted.extras) not in found:
            package = found[(wanted.name, *wanted.extras)] = metadata.distribution(wanted.name)
            for needed in map(Requirement, package.requires or ()):
                extras = wanted.extras or [""]
                if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in extras):
                    waiting.append(needed)
    return found.values()


def bare_python(folder):
    """An environment that holds links to the packages that the script checks for, and no more."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for package in with_requirements(requirements.PACKAGES.values()):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return folder / "bin/python"


def crash(run):
    run.record(found="before the crash")
    os.kill(os.getpid(), signal.SIGSEGV)


def hang(run):
    run.record(child=subprocess.Popen(["sleep", "600"]).pid)
    signal.pause()


PLANTED = f"""
import sys
from benchmarks.gpu import __main__, parts
from {__name__} import crash, hang

def proving(run):
    build, probes, *rest = parts.proving(run)
    probes.stages["probe whole 64"] = crash
    return [build, probes, parts.Wave(2, {{"hang": hang}}), *rest]

parts.PARTS[1] = proving
sys.exit(__main__.main())
"""


@pytest.mark.slow
def test_a_rehearsal_runs_to_the_end_through_a_crash_and_a_hang(tmp_path):
    with interpreted_triton():
        pass  # it skips where the emulation cannot run
    python, out = bare_python(tmp_path / "bare"), tmp_path / "out"
    for absent in ("expecttest", "weightwatcher", "pandas", "transformers"):
        assert subprocess.run([python, "-c", f"import {absent}"], capture_output=True).returncode
    paths = os.pathsep.join(map(str, (ROOT / "python_api", ROOT)))
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHON": str(python), "PYTHONPATH": ""}

    def start(command, numbers, **more):
        arguments = [out, "--rehearse", "--part", *numbers]
        options = {"cwd": tmp_path, "env": env | more, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, *arguments], **options)

    runs = start([python, "-c", PLANTED], "1", PYTHONPATH=paths), start([SCRIPT], "23")
    printed = "".join(run.communicate()[0] for run in runs)
    records = [json.loads(line) for path in out.glob("*.jsonl") for line in path.open()]

    def found(key):
        return [record for record in records if key in record]

    bad = {r["stage"]: r["outcome"] for r in found("outcome") if r["outcome"] != "ok"}
    assert bad == {"probe whole 64": "crashed (Segmentation fault)", "hang": "timed out"}, printed
    assert [run.returncode for run in runs] == [1, 0]
    assert "Failed: probe whole 64; hang." in printed
    rehearsals = [parts.PARTS[n](Run(out, out, n, rehearsal=True)) for n in parts.PARTS]
    assert len(found("outcome")) == 1 + sum(len(w.stages) for waves in rehearsals for w in waves)
    assert len(list(out.iterdir())) <= 8

    assert found("found")
    status = Path(f"/proc/{found('child')[0]['child']}/stat")
    assert not status.exists() or status.read_text().split()[2] == "Z"
    assert " in hang\n" in (out / "part1.log").read_text()

    timed = [record for record in found("peers") if record["stage"].startswith("every peer")]
    assert [record["failed"] for record in timed] == [{}, {}]
    assert all({"torch", "gram", "gram-compiled"} <= record["peers"].keys() for record in timed)
    tests = {record["test"]: record["report"] for record in found("test")}
    assert "it needs expecttest" in tests["tests/optim/test_torch_conformance.py"]
    assert len([name for name in tests if "cuda" in name.partition("[")[2]]) > 100
    assert read_table(str(out / "tuning.json")).tilings[64].depth == 32
    confirmed = [r["results"] for r in found("results") if r["stage"] == "confirmation"]
    assert list(confirmed[0]) == ["the rule", "float16", "triton", "the table"]
    assert len(found("distance_from_one_process")) == 2 * 3
    assert found("accuracy")[0]["accuracy"] > 0.95
