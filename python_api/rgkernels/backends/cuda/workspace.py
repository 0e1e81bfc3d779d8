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
from rgkernels.backends.cuda.engine_rule import Policy, choices
from rgkernels.backends.cuda.families import Family, Shape, family_of, padded
from rgkernels.backends.float16 import UNIT, floor_of
from rgkernels.backends.native import Row
from rgkernels.core.layout import Layout
from rgkernels.core.operands import Slot
from rgkernels.core.tables import TILES, Choice

# A slot or a stack: how many members it has, and the stored shapes of one member's matrices.
Item = tuple[int, tuple[Shape, ...]]


class Piece(NamedTuple):
    """Members `start` to `stop` of item number `item`."""

    item: int
    start: int
    stop: int


class Pile(NamedTuple):
    """A family's matrices of one padded shape, side by side."""

    offset: int  # of the first entry
    first: int  # the number of the first matrix
    batch: int
    rows: int
    cols: int


@dataclass(frozen=True)
class Placement:
    """Two halves of `size` entries: each run of steps reads one and writes the other."""

    policy: Policy
    pieces: tuple[Piece, ...]
    families: dict[Family, list[Pile]]
    of_shape: dict[Shape, Family]
    size: int
    matrices: int
    has_padding: bool
    # Each matrix's offset, stride and number before and after polar, as int64.
    inputs: bytes
    outputs: bytes


def place_slots(slots: Sequence[Slot], policy: Policy) -> list[Placement]:
    """Workspaces of bounded size that hold the matrices between them. A larger one goes alone."""
    return _placements(tuple(_item(slot.layout) for slot in slots), policy, staged.DEVICE_BUCKET)


def place_stacks(stacks: Sequence[Tensor], policy: Policy) -> list[Placement]:
    items = tuple((batch, ((rows, cols),)) for batch, rows, cols in (s.shape for s in stacks))
    return _placements(items, policy, staged.DEVICE_BUCKET)


def pieces_of(stacks: Sequence[Tensor], placement: Placement) -> list[Tensor]:
    return [stacks[item][start:stop] for item, start, stop in placement.pieces]


@lru_cache(maxsize=1024)
def _item(layout: Layout) -> Item:
    return layout.batch, tuple(s[::-1] if layout.transposed else s for s in layout.shapes)


@lru_cache(maxsize=256)
def _placements(items: tuple[Item, ...], policy: Policy, limit: int) -> list[Placement]:
    return [_placement(items, pieces, policy) for pieces in _buckets(items, limit) if pieces]


def _buckets(items: Sequence[Item], limit: int) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    room = limit
    for number in sorted(range(len(items)), key=lambda number: sorted(items[number][1][0])):
        batch, shapes = items[number]
        size, start = sum(map(_most_entries, shapes)), 0
        while start < batch:
            if pieces and size > room:
                yield pieces
                pieces, room = [], limit
            stop = min(batch, start + max(1, room // size))
            pieces.append(Piece(number, start, stop))
            room -= (stop - start) * size
            start = stop
    yield pieces


def _most_entries(shape: Shape) -> int:
    """However it is padded. A matrix that fits a smaller tile never gets the largest."""
    tile = TILES[0] if max(shape) <= TILES[0] else TILES[-1]
    rows, cols = padded(shape, Choice("triton", tile))
    return rows * cols


def _placement(items: Sequence[Item], pieces: Sequence[Piece], policy: Policy) -> Placement:
    shapes = [shape for item, start, stop in pieces for shape in items[item][1] * (stop - start)]
    chosen = choices(Counter(shapes), policy)
    of_shape = {shape: family_of(shape, way, policy.iteration) for shape, way in chosen.items()}
    homes = [(chosen[shape], padded(shape, chosen[shape])) for shape in shapes]
    family_at = {home: of_shape[shape] for home, shape in zip(homes, shapes, strict=True)}
    families, piles = defaultdict(list), {}
    size = first = 0
    for home, batch in Counter(homes).items():
        pile = piles[home] = Pile(size, first, batch, *home[1])
        families[family_at[home]].append(pile)
        size += batch * pile.rows * pile.cols
        first += batch

    inputs, outputs = [], []
    taken: Counter[tuple[Choice, Shape]] = Counter()
    for home in homes:
        pile, family = piles[home], family_at[home]
        offset, number = pile.offset + taken[home] * pile.rows * pile.cols, pile.first + taken[home]
        flipped = not family.is_whole and len(family.plan) % 2
        inputs.append((offset, pile.cols, number))
        outputs.append((offset + size * flipped, pile.cols, number))
        taken[home] += 1
    return Placement(
        policy,
        tuple(pieces),
        dict(families),
        of_shape,
        size,
        len(shapes),
        [pad for _, pad in homes] != shapes,
        np.array(inputs, np.int64).tobytes(),
        np.array(outputs, np.int64).tobytes(),
    )


class Workspace:
    """The memory of a placement. torch's allocator lends it for one call, on the current stream."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.placement = placement
        self.entries = torch.empty(2 * placement.size, dtype=torch.float16, device=device)
        self.owed = torch.empty(placement.matrices, dtype=torch.float32, device=device)
        if placement.has_padding:
            self.entries[: placement.size].zero_()

    def stack(self, pile: Pile, half: int) -> Tensor:
        offset = pile.offset + half * self.placement.size
        return self.entries.as_strided(pile[2:], (pile.rows * pile.cols, pile.cols, 1), offset)

    def inputs(self) -> Row:
        """As `Places` in csrc/cuda/binding.cpp."""
        iteration = self.placement.policy.iteration
        writing = UNIT / iteration.margin, iteration.eps, floor_of(iteration)
        return (*self._addresses(), self.placement.inputs, *writing)

    def outputs(self) -> Row:
        return (*self._addresses(), self.placement.outputs, 1 / UNIT, 0.0, 0.0)

    def _addresses(self) -> tuple[int, int]:
        return self.entries.data_ptr(), self.owed.data_ptr()
