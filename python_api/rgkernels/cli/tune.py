"""Race the engines and tilings on your device and shapes, and write a table of the winners.

A table changes the last bits of a step, so it is used only when RGKERNELS_TUNING names it.
"""

import argparse
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from rgkernels.bench import tuning
from rgkernels.bench.tilings import Tiles, usual_tiles
from rgkernels.bench.workloads import Data, Shape, shape_counts
from rgkernels.cli.output import say, show_table
from rgkernels.cli.setting import (
    add_setting_arguments,
    applied,
    dtype_of,
    time_shares,
    workloads_of,
)
from rgkernels.cli.shapes import users_model
from rgkernels.core.overrides import overriding
from rgkernels.core.tables import TILES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_arguments(parser, ("float32", "bfloat16", "float16"))
    add = parser.add_argument
    add("--output", type=Path, default=Path("tuning.json"), help="default: tuning.json")
    add(
        "--tilings",
        nargs="+",
        type=_tiles,
        metavar="TILE,DEPTH,WARPS,STAGES",
        help="Triton's tilings to race, such as 128,64,8,3 (default: a dozen usual ones)",
    )


def run(args: argparse.Namespace) -> None:
    if args.output.is_dir() or not args.output.parent.is_dir():
        raise ValueError(f"--output {args.output} must be a file in a folder that exists")
    with applied(args) as device, overriding(engine=None, table=None):
        model = users_model(args)
        data = Data(device, dtype_of(args, model))
        if data.dtype == torch.float64:
            raise ValueError("float64 weights have one engine only: pass another --dtype")
        if args.tilings and not tuning.has_triton(device):
            raise ValueError(f"--tilings are Triton's, which does not run on {device}")
        tiles = (args.tilings or usual_tiles(device)) if tuning.has_triton(device) else []
        most: Counter[Shape] = Counter()  # of each shape in any one workload
        for shapes in workloads_of(args, model, device).values():
            most |= Counter(shapes)
        groups = {
            _label(group): group for group in tuning.raced_together([*most.elements()], device)
        }
        heats = []
        for number, (label, seconds) in enumerate(time_shares(groups, args.seconds).items(), 1):
            say(f"[{number}/{len(groups)}] {label}", stderr=True)
            heats.append(tuning.run_heat(groups[label], data, tiles, seconds))
        table = tuning.table_of(heats, data)
    tuning.save_table(table, args.output)
    _show(heats)
    say(f"To use the table, set RGKERNELS_TUNING={shlex.quote(str(args.output))}")


def _show(heats: Sequence[tuning.Heat]) -> None:
    chosen, rows, faults = tuning.best_tiles(heats), [], defaultdict(list)
    for heat in heats:
        default = f"default: {', '.join(heat.default_engines)}"
        rows.append([_label(heat.shapes), default, f"{1e3 * heat.default_seconds:.2f}", ""])
        for candidate, seconds in heat.among(chosen).items():
            gain = heat.default_seconds / seconds
            rows.append(["", str(candidate), f"{1e3 * seconds:.2f}", f"{gain:.2f}x"])
        for candidate, fault in heat.dropped.items():
            faults[candidate, fault].append(_label(heat.shapes))
    title = "Milliseconds a step; the table takes the first engine under each default"
    show_table(title, ["matrices", "engine", "ms", "gain"], rows, text=(0, 1))
    for (candidate, fault), labels in faults.items():
        where = "everywhere" if len(labels) == len(heats) > 1 else f"on {', '.join(labels)}"
        say(f"Dropped {candidate} {where}: {fault}")


def _label(shapes: Sequence[Shape]) -> str:
    return " ".join(f"{shape}:{count}" for shape, count in shape_counts(shapes).items())


def _tiles(text: str) -> Tiles:
    sizes = "|".join(map(str, TILES))
    match = re.fullmatch(rf"({sizes}),(16|32|64|\1),(1|2|4|8|16),([1-9])", text)
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a tiling: give a tile of 64 or 128, a depth that divides it, a power "
            "of two of warps and a count of stages, as in 128,64,8,3"
        )
    return Tiles(*map(int, match.groups()))
