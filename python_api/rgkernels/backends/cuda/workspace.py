"""Where each matrix lies in the float16 workspace of the polar step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgkernels.backends import staged
from rgkernels.backends.cuda.schedule import UNIT, growth, runs
from rgkernels.backends.cuda.tiles import Form, form_of, padded
from rgkernels.backends.native import Row
from rgkernels.core.iteration import Iteration

Shape = tuple[int, int]
# A slot or a stack: how many members it has, and the stored shapes of one member's matrices.
Item = tuple[int, tuple[Shape, ...]]


class Piece(NamedTuple):
    """Members `start` to `stop` of item number `item`."""

    item: int
    start: int
    stop: int


class Pile(NamedTuple):
    """The matrices of one padded shape, side by side."""

    offset: int  # of the first entry
    first: int  # the number of the first matrix
    batch: int
    rows: int
    cols: int


class Family(NamedTuple):
    """Piles whose Gram matrices have one size and one schedule, and so share their launches."""

    side: int
    tile: int
    whole: bool
    square: bool


def family_of(rows: int, cols: int) -> Family:
    tile, whole, _ = form_of(rows, cols)
    short, long = sorted(padded(rows, cols))
    return Family(short, tile, whole, short == long)


@dataclass(frozen=True)
class Plan:
    """Two halves of `size` entries: each run of steps reads one and writes the other."""

    pieces: tuple[Piece, ...]
    families: dict[Family, list[Pile]]
    forms: frozenset[Form]
    size: int
    matrices: int
    has_padding: bool
    # Where each matrix is before and after polar, for `read_places` in csrc/cuda/binding.cpp.
    inputs: bytes
    outputs: bytes


def plans(items: tuple[Item, ...], iteration: Iteration) -> list[Plan]:
    """Workspaces of bounded size that hold `items` between them. A larger member goes alone."""
    return _plans(items, iteration, staged.DEVICE_BUCKET)


@lru_cache(maxsize=256)
def _plans(items: tuple[Item, ...], iteration: Iteration, limit: int) -> list[Plan]:
    return [_plan(items, pieces, iteration) for pieces in _buckets(items, limit)]


def _buckets(items: Sequence[Item], limit: int) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    room = limit
    for number in sorted(range(len(items)), key=lambda number: sorted(items[number][1][0])):
        batch, shapes = items[number]
        size = sum(rows * cols for rows, cols in (padded(*shape) for shape in shapes))
        start = 0
        while start < batch:
            if pieces and size > room:
                yield pieces
                pieces, room = [], limit
            stop = min(batch, start + max(1, room // size))
            pieces.append(Piece(number, start, stop))
            room -= (stop - start) * size
            start = stop
    yield pieces


def _plan(items: Sequence[Item], pieces: Sequence[Piece], iteration: Iteration) -> Plan:
    shapes = [shape for item, start, stop in pieces for shape in items[item][1] * (stop - start)]
    pads = [padded(*shape) for shape in shapes]
    families = defaultdict(list)
    piles, flipped = {}, set()
    size = first = 0
    for (rows, cols), batch in Counter(pads).items():
        family = family_of(rows, cols)
        pile = piles[rows, cols] = Pile(size, first, batch, rows, cols)
        families[family].append(pile)
        if not family.whole and len(runs(iteration, family.square)) % 2:
            flipped.add((rows, cols))
        size += batch * rows * cols
        first += batch

    inputs, outputs = [], []
    taken: Counter[Shape] = Counter()
    for pad in pads:
        pile = piles[pad]
        offset, number = pile.offset + taken[pad] * pile.rows * pile.cols, pile.first + taken[pad]
        inputs.append((offset, pile.cols, number))
        outputs.append((offset + size * (pad in flipped), pile.cols, number))
        taken[pad] += 1
    return Plan(
        tuple(pieces),
        dict(families),
        frozenset(form_of(*pad) for pad in piles),
        size,
        len(pads),
        pads != shapes,
        np.array(inputs, np.int64).tobytes(),
        np.array(outputs, np.int64).tobytes(),
    )


class Workspace:
    """The memory of a plan. torch's allocator lends it for one call, on the current stream."""

    def __init__(self, plan: Plan, iteration: Iteration, device: torch.device) -> None:
        self.plan, self.iteration = plan, iteration
        self.entries = torch.empty(2 * plan.size, dtype=torch.float16, device=device)
        self.levels = torch.empty(plan.matrices, dtype=torch.float32, device=device)
        if plan.has_padding:
            self.entries[: plan.size].zero_()

    def halves(self, pile: Pile) -> tuple[Tensor, Tensor]:
        """A pile's stack in each half."""
        shape, strides = pile[2:], (pile.rows * pile.cols, pile.cols, 1)
        return (
            self.entries.as_strided(shape, strides, pile.offset),
            self.entries.as_strided(shape, strides, pile.offset + self.plan.size),
        )

    def inputs(self) -> Row:
        gain = UNIT / self.iteration.margin
        return (*self._addresses(), self.plan.inputs, gain, self.iteration.eps)

    def outputs(self) -> Row:
        return (*self._addresses(), self.plan.outputs, 1 / UNIT, growth(self.iteration.steps))

    def _addresses(self) -> tuple[int, int]:
        return self.entries.data_ptr(), self.levels.data_ptr()
