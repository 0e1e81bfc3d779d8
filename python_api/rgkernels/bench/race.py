"""Contestants take turns at whole steps on one workload, in one process."""

import random
import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from rgkernels.bench.contestants import Contestant, Entry
from rgkernels.bench.machine import seconds_of
from rgkernels.bench.memory import peak_extra_bytes
from rgkernels.bench.workloads import Data, Shape

MIN_ROUNDS, MAX_ROUNDS = 3, 40
T = TypeVar("T")


def warm_up_steps(device: torch.device) -> int:
    """On a GPU, a peer may compile again, or record a graph, in the steps after its first."""
    return 1 if device.type == "cpu" else 3


def turns(names: Collection[T], seconds: float) -> Iterator[list[T]]:
    """Rounds for about `seconds`. Each has a new order, so that no one always follows the
    contestant that leaves the caches or the clock rate in the worst state."""
    shuffler = random.Random(0)
    start = time.perf_counter()
    for rounds in range(1, MAX_ROUNDS + 1):
        yield shuffler.sample(list(names), len(names))
        elapsed = time.perf_counter() - start
        if rounds >= MIN_ROUNDS and elapsed * (rounds + 1) / rounds > seconds:
            return


def compared(theirs: Sequence[float], ours: Sequence[float]) -> dict[str, Any]:
    """`ratio` is their median time over ours. `spread` runs from their lower quartile over our
    upper one to their upper quartile over our lower one, so it always holds the ratio."""
    (low, median, high), (our_low, our_median, our_high) = (
        statistics.quantiles(seconds, method="inclusive") for seconds in (theirs, ours)
    )
    return {
        "median_ms": 1e3 * median,
        "ratio": median / our_median,
        "spread": [low / our_high, high / our_low],
        "steps_ms": [1e3 * seconds for seconds in theirs],
    }


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


class Race:
    """The first contestant is ours. Any other that raises is dropped, with its reason kept."""

    def __init__(
        self, contestants: Sequence[Contestant], shapes: Sequence[Shape], data: Data
    ) -> None:
        self.ours = contestants[0].name
        self.failures: dict[str, str] = {}
        self._device = data.device
        weights, self._gradients = data.draw(shapes)
        self._grads = [gradient.clone() for gradient in self._gradients]
        self._entries: dict[str, Entry] = {}
        self._seconds: dict[str, list[float]] = {}  # the first step, then one for each round
        for contestant in contestants:
            with self._guard(contestant.name):
                self._entries[contestant.name] = Entry(contestant, weights, self._grads)
                self._seconds[contestant.name] = [self._time(contestant.name)]
                for _ in range(1, warm_up_steps(self._device)):
                    self._time(contestant.name)

    def run(self, seconds: float) -> "Race":
        """Time rounds for about `seconds`."""
        for order in turns(self._entries, seconds):
            for name in order:
                with self._guard(name):
                    self._seconds[name].append(self._time(name))
        return self

    def results(self) -> dict[str, dict[str, Any]]:
        """Each finisher's times, compared with ours."""
        return {
            name: compared(rounds, self._seconds[self.ours][1:]) | {"first_step_ms": 1e3 * first}
            for name, (first, *rounds) in self._seconds.items()
        }

    def peak_extra_mb(self, name: str) -> float | None:
        peak = peak_extra_bytes(self._ready(name).step, self._device)
        return None if peak is None else peak / 1e6

    def _time(self, name: str) -> float:
        return seconds_of(self._ready(name).step, self._device)

    def _ready(self, name: str) -> Entry:
        """As after a backward pass. Some peers overwrite the gradients."""
        torch._foreach_copy_(self._grads, self._gradients)
        self._entries[name].attach_gradients()
        return self._entries[name]

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name == self.ours:
                raise
            self.failures[name] = one_line(error)
            self._entries.pop(name, None)
            self._seconds.pop(name, None)
