"""Racing the engines and tilings on a user's shapes, and the table that holds the winners."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

import rgkernels
from rgkernels.backends.cuda import engine_rule, runtime
from rgkernels.bench import machine, tilings
from rgkernels.bench.contestants import Entry, ours
from rgkernels.bench.contract import SCHEDULES, Contract
from rgkernels.bench.engines import engines_of
from rgkernels.bench.race import one_line, turns
from rgkernels.bench.tilings import Tiles
from rgkernels.bench.workloads import Data, Shape, gram_operations, shape_counts
from rgkernels.core.buckets import grouped
from rgkernels.core.overrides import overriding
from rgkernels.core.tables import TILES, Choice, Table, architecture
from rgkernels.ops.dispatch import backend_on

# An engine whose products alone would take this many default steps is not run. A CPU may emulate
# float16 a hundred times slower.
_HOPELESS = 4
_PRODUCTS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Candidate(NamedTuple):
    engine: str
    tiles: Tiles | None = None

    @property
    def choice(self) -> Choice:
        return Choice(self.engine, self.tiles.tile if self.tiles else None)

    def __str__(self) -> str:
        return f"{self.engine} {self.tiles}" if self.tiles else self.engine


@dataclass
class Heat:
    """The race on matrices that share their launches."""

    shapes: list[Shape]
    default_engines: list[str]
    default_seconds: float = math.nan
    seconds: dict[Candidate, float] = field(default_factory=dict)
    dropped: dict[Candidate, str] = field(default_factory=dict)

    def among(self, chosen: Sequence[Tiles]) -> dict[Candidate, float]:
        """The times that a table with these tilings could have, fastest first."""
        allowed = [each for each in self.seconds if each.tiles in (None, *chosen)]
        return {each: self.seconds[each] for each in sorted(allowed, key=self.seconds.__getitem__)}


def raced_together(shapes: Sequence[Shape], device: torch.device) -> list[list[Shape]]:
    """A table has one entry for a shape and its transpose, and a GPU shares launches besides."""
    shared = engine_rule.launch_group if _backend(device) == "cuda" else lambda sides: sides
    return grouped(shapes, lambda shape: shared(_sides(shape)))


def has_triton(device: torch.device) -> bool:
    return _backend(device) == "cuda" and runtime.has_triton()


def run_heat(shapes: Sequence[Shape], data: Data, tiles: Sequence[Tiles], seconds: float) -> Heat:
    """Check every candidate on `shapes`, and time the whole step of the sound ones in turns."""
    device = data.device
    entry = Entry(ours("Muon"), *data.draw(shapes))  # one, since each would hold a momentum
    tables = {
        each: table_giving(each, shapes, device) for each in _candidates(shapes[0], tiles, device)
    }

    def running(candidate: Candidate | None) -> AbstractContextManager[None]:
        """With the engine named too, one that fails the guard raises, and no other stands in."""
        engine, table = (candidate.engine, tables[candidate]) if candidate else (None, None)
        return overriding(engine=engine, table=table)

    def step_seconds(candidate: Candidate | None) -> float:
        with running(candidate):
            return machine.seconds_of(entry.step, device)

    def drop_if(fault_of: Callable[[Candidate], str | None]) -> None:
        for candidate in list(tables):
            try:
                with running(candidate):
                    fault = fault_of(candidate)
            except Exception as error:  # a compiler's errors have no class in common
                fault = one_line(error)
            if fault:
                heat.dropped[candidate] = fault
                del tables[candidate]

    def cannot_run(candidate: Candidate) -> str | None:
        if candidate.engine == "triton":
            tilings.probe_triton(shapes, tables[candidate], device)
        elif dtype := _PRODUCTS.get(candidate.engine):
            steps = gram_operations(shapes) / machine.matmul_rate(device, dtype) / default
            if steps > _HOPELESS:
                return "its products are too slow here"
        step_seconds(candidate)
        return None

    default = min(step_seconds(None) for _ in range(2))
    with running(None):
        heat = Heat(list(shapes), list(engines_of(shapes, data)))
    drop_if(cannot_run)
    for (rows, cols), schedule in product(sorted({shape[-2:] for shape in shapes}), SCHEDULES):
        drop_if(partial(_breach, Contract(rows, cols, device, schedule)))

    times: dict[Candidate | None, list[float]] = {each: [] for each in (None, *tables)}
    for order in turns(times, seconds):
        for candidate in order:
            times[candidate].append(step_seconds(candidate))
    heat.default_seconds = statistics.median(times[None])
    heat.seconds = {candidate: statistics.median(times[candidate]) for candidate in tables}
    return heat


def best_tiles(heats: Sequence[Heat]) -> list[Tiles]:
    """One tiling for each size of tile, as a table holds: those under which all heats are quickest.

    A size that wins no heat gets the tiling that came nearest. One that was dropped in any heat is
    never chosen, since the rule would give it shapes on which it was not checked.
    """
    dropped = {each for heat in heats for each in heat.dropped}
    sound = {each for heat in heats for each in heat.seconds} - dropped
    raced = sorted(each.tiles for each in sound if each.tiles)
    by_size = [[tiles for tiles in raced if tiles.tile == tile] for tile in TILES]

    def cost(chosen: Sequence[Tiles]) -> tuple[float, float]:
        times = [heat.among(chosen).values() for heat in heats]
        return sum(min(each, default=math.inf) for each in times), sum(map(sum, times))

    return list(min(product(*filter(None, by_size)), key=cost))


def table_of(heats: Sequence[Heat], data: Data) -> Table:
    """The winners. Where two heats had one shape, the later one decides."""
    device, chosen = data.device, best_tiles(heats)
    shapes: dict[tuple[int, int], Choice] = {}
    for heat in heats:
        if not heat.among(chosen):
            faults = "; ".join(f"{each}: {fault}" for each, fault in heat.dropped.items())
            raise RuntimeError(
                f"no engine can take {', '.join(shape_counts(heat.shapes))} ({faults})"
            )
        winner = next(iter(heat.among(chosen)))
        shapes |= dict.fromkeys(map(_sides, heat.shapes), winner.choice)
    threads = f" with {torch.get_num_threads()} threads" * (device.type == "cpu")
    source = (
        f"measured on {machine.device_name(device)}{threads}, {str(data.dtype).partition('.')[2]} "
        f"weights, rgkernels {rgkernels.__version__}, torch {torch.__version__}"
    )
    table = replace(_empty_table(device), source=source, shapes=dict(sorted(shapes.items())))
    if not has_triton(device):
        return table
    sizes = [tiles.tile for tiles in chosen]
    return tilings.with_measured_rates(tilings.with_tiles(table, chosen), sizes, device)


def save_table(table: Table, path: Path) -> None:
    path.write_text(json.dumps(table.as_json(), indent=2) + "\n")


def table_giving(candidate: Candidate, shapes: Sequence[Shape], device: torch.device) -> Table:
    """The table that gives all of `shapes` to `candidate`."""
    choices = dict.fromkeys(map(_sides, shapes), candidate.choice)
    table = replace(_empty_table(device), shapes=choices)
    return tilings.with_tiles(table, [candidate.tiles]) if candidate.tiles else table


def _candidates(shape: Shape, tiles: Sequence[Tiles], device: torch.device) -> list[Candidate]:
    found = [Candidate(engine) for engine in backend_on(device).ENGINES if engine != "triton"]
    ways = engine_rule.candidates(_sides(shape)) if has_triton(device) else []
    triton = [Candidate("triton", each) for each in (None, *tiles)]
    return found + [candidate for candidate in triton if candidate.choice in ways]


def _empty_table(device: torch.device) -> Table:
    table = Table(device.type, architecture(device), "", {})
    if not has_triton(device):
        return table
    untuned = tilings.untuned_table(device)
    return replace(table, gpu=untuned.gpu, tilings=untuned.tilings)


def _breach(contract: Contract, candidate: Candidate) -> str | None:
    return contract.breach()


def _backend(device: torch.device) -> str:
    return rgkernels.backend_for(torch.empty(0, device=device))


def _sides(shape: Shape) -> tuple[int, int]:
    return min(shape[-2:]), max(shape[-2:])
