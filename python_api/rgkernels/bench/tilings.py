"""Triton's part in tuning: the tilings to try, and the rates that the engine rule counts with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from rgkernels.backends.cuda import probes, runtime
from rgkernels.backends.cuda.counts import launches_of
from rgkernels.backends.cuda.engine_rule import Policy
from rgkernels.backends.cuda.families import family_of
from rgkernels.backends.cuda.iterate import iterate
from rgkernels.backends.cuda.workspace import place_stacks
from rgkernels.backends.float16 import UNIT
from rgkernels.bench import machine
from rgkernels.bench.contestants import five_steps
from rgkernels.bench.engines import stacks_of
from rgkernels.bench.workloads import Data, Shape
from rgkernels.core.tables import Choice, Table, shipped_tables

# A family that takes this long fills any GPU.
_LONG_ENOUGH, _LONGEST_SIDE = 3e-3, 2048


class Tiles(NamedTuple):
    """A size of tile, and a way to run it: see `rgkernels.core.tables.Tiling`."""

    tile: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


# Each is about ten kernels to compile. The deepest pipelines fit only data-centre GPUs.
USUAL_TILES = (
    *(Tiles(64, depth, 4, stages) for depth, stages in ((32, 4), (64, 2), (64, 3), (64, 4))),
    *(
        Tiles(128, depth, warps, stages)
        for warps in (4, 8)
        for depth, stages in ((32, 3), (32, 5), (64, 3), (64, 4))
    ),
)


def untuned_table(device: torch.device) -> Table:
    """The shipped tilings. A GPU that has none starts from those that need least memory."""
    return runtime.shipped_table(device) or shipped_tables()["sm_80"]


def usual_tiles(device: torch.device) -> list[Tiles]:
    shipped = [Tiles(tile, *tiling[:3]) for tile, tiling in untuned_table(device).tilings.items()]
    return sorted({*shipped, *USUAL_TILES})


def with_tiles(table: Table, chosen: Sequence[Tiles]) -> Table:
    tilings = dict(table.tilings)
    for tile, depth, warps, stages in chosen:
        tilings[tile] = tilings[tile]._replace(depth=depth, warps=warps, stages=stages)
    return replace(table, tilings=tilings)


def probe_triton(shapes: Sequence[Shape], table: Table, device: torch.device) -> None:
    """Raise what the guard would find, but without its ruling out every other tiling."""
    policy = Policy(five_steps(), table)
    for placement in place_stacks(stacks_of(shapes, Data(device)), policy):
        for family, piles in placement.families.items():
            probes.triton_family(device, family, piles, policy)


def with_measured_rates(table: Table, tiles: Sequence[int], device: torch.device) -> Table:
    """`table` with this GPU's rates, and with the efficiency of each of these sizes of tile."""
    gpu = machine.measured_gpu(device)
    table = replace(table, gpu=gpu)
    tilings = dict(table.tilings)
    for tile in tiles:
        efficiency = _operations_a_second(table, tile, device) / (gpu.teraflops * 1e12)
        tilings[tile] = tilings[tile]._replace(efficiency=machine.three_digits(efficiency))
    return replace(table, tilings=tilings)


def _operations_a_second(table: Table, tile: int, device: torch.device) -> float:
    policy = Policy(five_steps(), table)
    for batch, side in _growing_families(tile):
        shape = side, 2 * side
        family = family_of(shape, Choice("triton", tile), policy.iteration)
        x = torch.randn(batch, *shape, device=device).mul_(UNIT / (2 * side)).half()
        owed = torch.ones(batch, device=device)
        work = partial(iterate, family, [x], [torch.empty_like(x)], [owed], policy)
        seconds = min(machine.seconds_of(work, device) for _ in range(3))
        if seconds > _LONG_ENOUGH:
            break
    return sum(launch.operations for launch in launches_of(family, {shape: batch}, table)) / seconds


def _growing_families(tile: int) -> Iterator[tuple[int, int]]:
    batch = 1
    while batch * tile <= _LONGEST_SIDE:
        yield batch, batch * tile
        batch *= 2
