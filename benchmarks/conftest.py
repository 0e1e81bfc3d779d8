"""The suites here time the workloads of `rgkernels bench`, on a GPU too where there is one."""

from collections.abc import Callable
from typing import Any

import pytest
import torch

from rgkernels.bench.contestants import Contestant, Entry
from rgkernels.bench.machine import describe, seconds_of
from rgkernels.bench.workloads import Data, Shape, default_workloads, workload

_DEVICES = [torch.device(name) for name in ("cpu", "cuda") if getattr(torch, name).is_available()]
_CASES = [(name, device) for device in _DEVICES for name in default_workloads(device)]


class Case:
    """One workload on one device."""

    def __init__(self, benchmark: Any, name: str, device: torch.device) -> None:
        self.device = device
        self.shapes: list[Shape] = workload(name, device)
        self._benchmark = benchmark
        benchmark.group = f"{name} on {device}"
        benchmark.extra_info.update(describe(device))

    def time(self, work: Callable[[], object], setup: Callable[[], None] | None = None) -> None:
        self._benchmark.pedantic(
            lambda: seconds_of(work, self.device), setup=setup, rounds=7, warmup_rounds=2
        )

    def time_steps(self, contestant: Contestant) -> None:
        entry = Entry(contestant, *Data(self.device).draw(self.shapes))
        self.time(entry.step, entry.attach_gradients)


@pytest.fixture(params=_CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def case(request: pytest.FixtureRequest, benchmark: Any) -> Case:
    return Case(benchmark, *request.param)
