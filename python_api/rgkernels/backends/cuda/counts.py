"""What each engine launches for a family, counted: blocks, arithmetic and bytes.

The time that follows from the counts is an estimate, and no clock enters it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rgkernels.backends.cuda.families import Family, Shape, gram_pieces
from rgkernels.backends.library import MIN_FLOAT16_SIDE
from rgkernels.core.plans import small_products, steps_of
from rgkernels.core.tables import Gpu, Table

# About what Python takes to make a launch. A shorter kernel leaves the GPU waiting.
LAUNCH_SECONDS = 10e-6
# What is assumed of the library: the efficiency of each of its tiles, and how many operations of
# the tensor cores take as long as one in float32.
_LIBRARY_TILES = {128: 1.0, 64: 0.6}
_FLOAT32_COST = 14


class Launch(NamedTuple):
    blocks: int
    operations: int
    bytes: int
    efficiency: float = 1.0

    def occupancy(self, gpu: Gpu) -> float:
        """The share of the multiprocessors that work, over the waves of blocks."""
        return self.blocks / _round_up(self.blocks, gpu.multiprocessors)

    def seconds(self, gpu: Gpu) -> float:
        arithmetic = self.operations / (gpu.teraflops * 1e12 * self.efficiency)
        traffic = self.bytes / (gpu.terabytes_per_second * 1e12)
        return max(arithmetic, traffic) / self.occupancy(gpu)


class Counts(NamedTuple):
    launches: int
    blocks: int  # of the products, and not of the element-wise passes between them
    operations: int
    bytes: int
    seconds: float
    busy: float  # the share of the multiprocessors that work, over those seconds


def total(launches: Sequence[Launch], gpu: Gpu) -> Counts:
    seconds = sum(max(launch.seconds(gpu), LAUNCH_SECONDS) for launch in launches)
    working = sum(launch.seconds(gpu) * launch.occupancy(gpu) for launch in launches)
    return Counts(
        len(launches),
        sum(launch.blocks for launch in launches if launch.operations),
        sum(launch.operations for launch in launches),
        sum(launch.bytes for launch in launches),
        seconds,
        working / (seconds or 1),
    )


def launches_of(family: Family, piles: Mapping[Shape, int], table: Table) -> list[Launch]:
    """The polar step's, for so many matrices of each padded shape."""
    if family.is_whole:
        batch, side = sum(piles.values()), family.side
        operations = 6 * side**3 * len(family.plan) * batch
        return [Launch(batch, operations, 4 * side**2 * batch, table.tilings[64].efficiency)]
    count = _in_tiles if family.choice.engine == "triton" else _in_the_library
    return list(count(family, piles, table))


def _in_tiles(family: Family, piles: Mapping[Shape, int], table: Table) -> Iterator[Launch]:
    n, tile, everyone = family.side, family.choice.tile or 0, sum(piles.values())
    half = (n // tile) * (n // tile + 1) // 2

    def product(tiles: int, depth: int, size: int, pieces: int = 1) -> Launch:
        operations = 2 * tiles * tile**2 * depth
        return Launch(tiles * pieces, operations, size, table.tilings[tile].efficiency)

    for run in family.plan:
        for shape, batch in piles.items():
            (pieces, _), entries = gram_pieces(shape), batch * math.prod(shape)
            parts = 4 * batch * half * pieces * tile**2 if pieces > 1 else 0
            yield product(batch * half, max(shape), 2 * (entries + batch * n * n) + parts, pieces)
            if parts:  # their sum, and its store
                yield from (_sweep(parts), Launch(batch * half, 0, 4 * batch * n * n))
            yield product(entries // tile**2, n, 2 * (2 * entries + batch * n * n))
        yield from [product(everyone * half, n, 6 * everyone * n * n)] * small_products(run)


def _in_the_library(family: Family, piles: Mapping[Shape, int], table: Table) -> Iterator[Launch]:
    n, everyone, gpu = family.side, sum(piles.values()), table.gpu
    assert gpu is not None
    word, cost = (4, _FLOAT32_COST) if n < MIN_FLOAT16_SIDE else (2, 1)

    def product(batch: int, rows: int, cols: int, depth: int, entries: int) -> Launch:
        """In its best tile. The library cuts the long sums of a lone product."""
        ways = []
        for tile, efficiency in _LIBRARY_TILES.items():
            blocks = batch * _round_up(rows, tile) * _round_up(cols, tile) // tile**2
            pieces = max(1, min(depth // 256, gpu.multiprocessors // blocks)) if batch == 1 else 1
            operations = 2 * cost * blocks * tile**2 * depth
            ways.append(Launch(blocks * pieces, operations, word * entries, efficiency))
        return min(ways, key=lambda way: way.seconds(gpu))

    for run in family.plan:
        for shape, batch in piles.items():
            m, entries = max(shape), batch * math.prod(shape)
            yield product(batch, n, n, m, entries + batch * n * n)
            yield from [_sweep(2 * word * entries)] * (1 if word == 2 else 3)
            yield product(batch, n, m, n, 3 * entries + batch * n * n)
        # Each product adds to its output, which a pass has filled.
        small = product(everyone, n, n, n, 4 * everyone * n * n)
        yield from [_sweep(2 * word * everyone * n * n), small] * (4 * len(steps_of(run)) - 3)


def _sweep(size: int) -> Launch:
    return Launch(-(-size // 4096), 0, size)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
