"""Matrices that share their launches, and how they are padded."""

from typing import NamedTuple

from rgkernels.backends import Engine
from rgkernels.core.iteration import Iteration
from rgkernels.core.plans import ARITHMETIC, PLAIN, Plan, best_plan
from rgkernels.core.tables import Choice

Shape = tuple[int, int]

# A matrix that fits one of these can take all its steps in one kernel; the value is its warps.
WHOLE_TILES = {32: 2, 64: 4, 128: 8}
# The library's tensor-core kernels need rows of whole 16-byte words.
_LIBRARY_GRAIN = 8
# Where a Gram matrix has too few tiles to fill a GPU, its sums are cut into pieces at least this
# long, and eight times its side, so that their parts are an eighth of the traffic at most.
_MIN_PIECE = 1024


class Family(NamedTuple):
    """Matrices with one engine and one plan, whose Gram matrices have one size."""

    choice: Choice
    side: int
    plan: Plan

    @property
    def is_whole(self) -> bool:
        return self.choice == Choice("triton")

    @property
    def engine(self) -> Engine:
        return Engine(self.choice.engine, self.plan, self.choice.tile)


def whole_tile(shape: Shape) -> int | None:
    return next((tile for tile in WHOLE_TILES if max(shape) <= tile), None)


def padded(shape: Shape, choice: Choice) -> Shape:
    if choice == Choice("triton") and (tile := whole_tile(shape)):
        return tile, tile
    rows, cols = (size + -size % (choice.tile or _LIBRARY_GRAIN) for size in shape)
    return rows, cols


def family_of(shape: Shape, choice: Choice, iteration: Iteration) -> Family:
    pad = padded(shape, choice)
    arithmetic = PLAIN if choice == Choice("triton") else ARITHMETIC[choice.engine]
    return Family(choice, min(pad), best_plan(iteration, arithmetic, *pad))


def gram_pieces(shape: Shape) -> tuple[int, int]:
    """In how many pieces Triton sums a padded matrix's Gram product, and the length of each.

    That depends on the shape alone, as the order of the sums must.
    """
    short, long = sorted(shape)
    length = max(_MIN_PIECE, 8 * short)
    return (-(-long // length), length) if long >= 2 * length else (1, long)
