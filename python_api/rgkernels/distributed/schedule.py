"""Who does which work, in which buckets, and how their transfers overlap their arithmetic."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

import torch

from rgkernels.backends.staged import CPU_BUCKET
from rgkernels.core.buckets import in_buckets
from rgkernels.core.layout import Layout
from rgkernels.core.operands import Slot

T = TypeVar("T")

# A bucket's work. It yields after it starts a transfer, and as often on every rank.
Job = Iterator[None]

# Entries in a bucket on a GPU: four matrices of 8192 x 2048, whose symmetric products then make
# four waves of blocks on an H100.
DEVICE_BUCKET = 1 << 26


def overlap(jobs: Iterable[Job]) -> None:
    """Run `jobs`, each starting while the transfers of those before it are under way.

    The order of events depends on the yields alone, so the ranks' collectives match.
    """
    finished = object()

    def advance(some: list[Job]) -> list[Job]:
        return [job for job in some if next(job, finished) is not finished]

    running: list[Job] = []
    for job in jobs:
        started = advance([job])
        running = advance(running) + started
    while running:
        running = advance(running)


def assign(costs: Sequence[int], loads: list[int]) -> list[int]:
    """An owner for each cost. The dearest goes first, to the least of `loads`, which it adds to."""
    ranks = sorted((load, rank) for rank, load in enumerate(loads))
    owners = [0] * len(costs)
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        owner = owners[number] = ranks[0][1]
        loads[owner] += costs[number]
        heapq.heapreplace(ranks, (loads[owner], owner))
    return owners


def polar_cost(layout: Layout) -> int:
    """The operations of five steps in the Gram form, and of some passes over memory."""
    sides = map(sorted, layout.shapes)
    return layout.batch * sum(n * n * (6 * m + 14 * n) + 256 * n * m for n, m in sides)


def bucket_limit(device: torch.device) -> int:
    return CPU_BUCKET if device.type == "cpu" else DEVICE_BUCKET


def largest_first(items: Iterable[T], size: Callable[[T], int], limit: int) -> list[list[T]]:
    """Buckets in an order that leaves the shortest transfers, which nothing hides, for the end."""
    return in_buckets(sorted(items, key=size, reverse=True), size, limit)


def in_rounds(
    items: Sequence[T], owners: Sequence[int], ranks: int, size: Callable[[T], int], limit: int
) -> Iterator[Sequence[list[T]]]:
    """A bucket of each rank's own items at a time, so that all of them work at once."""
    owned: list[list[T]] = [[] for _ in range(ranks)]
    for item, owner in zip(items, owners, strict=True):
        owned[owner].append(item)
    return zip_longest(*(largest_first(own, size, limit) for own in owned), fillvalue=[])


def entries(slot: Slot) -> int:
    """The size of the slot's whole matrices."""
    return slot.layout.batch * slot.layout.rows * slot.layout.cols


def substacks(slot: Slot, ranks: int) -> list[Slot]:
    """A stack of matrices in pieces that fit a bucket, and enough of them for all `ranks`."""
    if slot.layout.batch == 1:
        return [slot]
    length = len(slot.param)
    stride = max(1, min(length // ranks, bucket_limit(slot.param.device) * length // entries(slot)))
    return [slot.members(first, min(length, first + stride)) for first in range(0, length, stride)]
