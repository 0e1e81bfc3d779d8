"""The tiles of the Triton kernels: how a matrix is padded to them, and how each GPU runs them."""

from typing import NamedTuple

# A matrix that fits one of these takes all its steps in one kernel; the value is its warps.
WHOLE_TILES = {32: 2, 64: 4, 128: 8}


class Tiling(NamedTuple):
    depth: int  # entries of each inner product that a stage of the pipeline holds
    warps: int
    stages: int


# By major compute capability, then by tile. None has been timed: each compiles without spills, and
# on Hopper leaves the registers and shared memory for a second block, which hides the epilogue.
_AMPERE = {64: Tiling(64, 4, 3), 128: Tiling(64, 8, 3)}
TILINGS = {
    8: _AMPERE,
    9: {64: Tiling(64, 4, 4), 128: Tiling(64, 4, 3)},
    10: {64: Tiling(64, 4, 4), 128: Tiling(64, 8, 3)},
    12: _AMPERE,
}
# A matrix with a side this long is left to torch. Padding could take it far beyond the bound of the
# workspace, and the offsets within a tile beyond 32 bits.
LONGEST_SIDE = 1 << 21


class Form(NamedTuple):
    """The compiled kernels that a padded matrix needs."""

    tile: int
    whole: bool = False
    tall: bool = False


def form_of(rows: int, cols: int) -> Form:
    """The same for a shape and for its padded shape."""
    for tile in WHOLE_TILES:
        if max(rows, cols) <= tile:
            return Form(tile, whole=True)
    tile = 64 if min(rows, cols) <= 512 else 128  # a small Gram matrix needs more tiles
    return Form(tile, tall=-(-rows // tile) > -(-cols // tile))


def padded(rows: int, cols: int) -> tuple[int, int]:
    tile, whole, _ = form_of(rows, cols)
    return (tile, tile) if whole else (rows + -rows % tile, cols + -cols % tile)
