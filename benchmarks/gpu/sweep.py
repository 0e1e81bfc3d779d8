"""The stages of the tuning sweep: `rgkernels tune`, cut so that a crash loses one piece of it."""

import json
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.gpu.probing import probe_tiles
from benchmarks.gpu.runner import Run
from benchmarks.gpu.setting import on_the_gpu, sizes
from rgkernels.bench import tuning
from rgkernels.bench.tilings import Tiles
from rgkernels.bench.workloads import Data, shape_counts


@on_the_gpu
def compile_tiles(run: Run, device: torch.device, tiles: Tiles) -> None:
    """This fills Triton's cache. A tiling that fails, crashes or hangs here is not raced."""
    probe_tiles(tiles, device, run.rehearsal)
    _mark_of(run, tiles).touch()


@on_the_gpu
def race(run: Run, device: torch.device, names: Sequence[str]) -> None:
    """The table takes its shapes from the workloads. The other inputs are raced for the record."""
    scale = sizes(run.rehearsal)
    sound = [tiles for tiles in scale.tiles if _mark_of(run, tiles).exists()]
    for name in names:
        for shapes in tuning.raced_together((scale.workloads | scale.untuned)[name], device):
            with run.attempt(f"{name}: {' '.join(shape_counts(shapes))}"):
                heat = tuning.run_heat(shapes, Data(device), sound, scale.patience)
                _record(run, name, heat)
                if name in scale.workloads:
                    number = len(list(run.scratch.glob("*.heat")))
                    (run.scratch / f"{number:04}.heat").write_bytes(pickle.dumps(heat))


@on_the_gpu
def write_table(run: Run, device: torch.device) -> None:
    heats = [pickle.loads(path.read_bytes()) for path in sorted(run.scratch.glob("*.heat"))]
    if not heats:
        raise RuntimeError("no race was finished")
    table = tuning.table_of(heats, Data(device))
    tuning.save_table(table, run.folder / "tuning.json")
    run.record(json.dumps({key: table.as_json()[key] for key in ("gpu", "tilings")}))


def _record(run: Run, name: str, heat: tuning.Heat) -> None:
    shapes = shape_counts(heat.shapes)
    times = {str(candidate): 1e3 * seconds for candidate, seconds in heat.seconds.items()}
    default = 1e3 * heat.default_seconds
    best = [f", {each} {times[each]:.3g}" for each in sorted(times, key=times.__getitem__)[:1]]
    run.record(
        f"{name} {' '.join(shapes)}, ms: the rule {default:.3g}{''.join(best)}",
        workload=name,
        shapes=shapes,
        default_engines=heat.default_engines,
        default_ms=default,
        ms=times,
        dropped={str(candidate): fault for candidate, fault in heat.dropped.items()},
    )


def _mark_of(run: Run, tiles: Tiles) -> Path:
    return run.scratch / f"{tiles}.sound"
