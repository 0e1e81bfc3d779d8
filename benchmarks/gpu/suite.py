"""The stage that runs the GPU's tests. It is also the pytest plugin that selects them."""

import os
from pathlib import Path

import pytest

from benchmarks.gpu.runner import Run

_FOLDERS = ["tests/cuda", "tests/ops", "tests/optim", "tests/distributed", "tests/cli"]


def run_tests(run: Run, workers: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "2"  # the workers compute their references on the CPU
    options = ["-q", "-m", "", "-n", str(workers), "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", __name__, "-p", "no:cacheprovider", *["--rehearse"] * run.rehearsal]
    recorder = _Recorder(run)
    status = pytest.main([*options, *_FOLDERS], plugins=[recorder])
    run.record(f"{recorder.passed} passed, {len(run.errors)} failed")
    if not run.errors and (status or not recorder.passed):
        run.fail("pytest", f"it ended with status {int(status)} after {recorder.passed} tests")


class _Recorder:
    """Each result is appended as it comes, so a time-out leaves those before it."""

    def __init__(self, run: Run) -> None:
        self._run, self._collected, self.passed = run, set[str](), 0

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and report.nodeid not in self._collected:  # each worker says so
            self._collected.add(report.nodeid)
            self._keep(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.passed += report.passed
            self._keep(report)

    def _keep(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            self._run.errors.append(report.nodeid)
        text = report.longreprtext[-2000:]
        self._run.record(test=report.nodeid, result=report.outcome, report=text)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rehearse", action="store_true", help="add one test on the emulated GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module:
    return _Module.from_parent(parent, path=module_path)


class _Module(pytest.Module):
    """A file that imports a package that is absent is skipped, and the package is named."""

    def collect(self) -> list:
        try:
            return list(super().collect())
        except self.CollectError as error:
            cause = error.__cause__
            absent = cause.name if isinstance(cause, ModuleNotFoundError) else None
            if not absent or absent.startswith(("rgkernels", "benchmarks", "tests")):
                raise
            pytest.skip(f"it needs {absent}")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    emulated = [item for item in items if _has_parameter(item, "emulated")]
    items[:] = [*filter(_needs_a_gpu, items), *emulated[: config.getoption("--rehearse")]]


def _needs_a_gpu(item: pytest.Item) -> bool:
    reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    return _has_parameter(item, "cuda") or any("CUDA" in reason for reason in reasons)


def _has_parameter(item: pytest.Item, value: str) -> bool:
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(parameter, str) and parameter == value for parameter in parameters)
