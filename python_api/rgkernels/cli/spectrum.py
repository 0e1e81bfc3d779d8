"""Show WeightWatcher's diagnostics of each layer in a checkpoint, or over a training run."""

import argparse
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from rgkernels.cli import spectrum_tables
from rgkernels.cli.output import say
from rgkernels.cli.shapes import add_batch_dims_argument, readings_of, say_left_out
from rgkernels.models.checkpoints import Checkpoint, in_number_order, open_series
from rgkernels.models.reading import Role
from rgkernels.spectral.analysis import Selection, streamed_spectra
from rgkernels.spectral.layers import (
    NO_LAYERS,
    UNKNOWN_LAYOUT,
    has_rows,
    left_out,
    matrix_indices,
)
from rgkernels.spectral.progress import progress_bar
from rgkernels.spectral.table import Spectrum, rows_of, table

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_MOST_PANELS = 1000


class _Plan(NamedTuple):
    checkpoint: Checkpoint
    selections: list[Selection]
    left_out: list[str]

    @property
    def matrices(self) -> int:
        return sum(len(selection.indices) for selection in self.selections)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="CHECKPOINT",
        help="safetensors, a torch state dict, a Hugging Face folder or Hub name, or a Trainer's "
        "folder of checkpoints",
    )
    add("--layers", nargs="+", metavar="GLOB", help="only the matrices whose names match")
    add_batch_dims_argument(parser)
    add("--randomize", action="store_true", help="also count num_traps, which takes far longer")
    add(
        "--figure",
        type=Path,
        metavar="PATH",
        help="draw the spectra, or the course of several checkpoints, to a .png, .pdf or .svg",
    )
    formats = parser.add_mutually_exclusive_group().add_argument
    formats("--csv", action="store_true", help="print every column as CSV")
    formats("--json", action="store_true", help="print every column as JSON, an object a row")


def run(args: argparse.Namespace) -> None:
    if args.figure:
        _check_figure(args.figure)
    checkpoints = open_series(args.sources)
    plans = [_plan(checkpoint, args.layers, args.batch_dims) for checkpoint in checkpoints]
    is_series = len(plans) > 1
    if args.figure and not is_series and (panels := plans[0].matrices) > _MOST_PANELS:
        raise ValueError(f"--figure draws {_MOST_PANELS} spectra, not {panels}: pick with --layers")
    for note in (note for checkpoint in checkpoints for note in checkpoint.notes):
        say(note, stderr=True)
    say_left_out(plans[-1].left_out, len(plans[-1].left_out) + len(plans[-1].selections))

    rows = []
    with progress_bar(sum(plan.matrices for plan in plans)) as advance:
        for plan in plans:
            spectra = _spectra(plan, args.randomize, advance)
            rows += rows_of(spectra, checkpoint=plan.checkpoint.source, step=plan.checkpoint.step)
    result = table(rows, num_traps=args.randomize, checkpoint=is_series, step=is_series)

    try:
        if args.csv:
            spectrum_tables.print_csv(result)
        elif args.json:
            print(result.reset_index().to_json(orient="records", indent=2, double_precision=15))
        elif is_series:
            spectrum_tables.show_series(result)
        else:
            spectrum_tables.show_layers(checkpoints[0].source, result)
    finally:  # a pipe into `head` must not cost the figure
        if args.figure:
            from rgkernels.spectral.figures import spectra_figure, training_figure

            (training_figure(result) if is_series else spectra_figure(spectra)).savefig(args.figure)
            say(f"Drew {args.figure}", stderr=True)


def _spectra(plan: _Plan, randomize: bool, advance: Callable[[], None]) -> dict[str, Spectrum]:
    tensors = plan.checkpoint.tensors
    return streamed_spectra(plan.selections, lambda name: tensors[name].read(), randomize, advance)


def _check_figure(path: Path) -> None:
    """An analysis takes minutes, so this is found out first."""
    if path.suffix.lower() not in _FIGURE_SUFFIXES:
        raise ValueError(f"--figure must end in one of {', '.join(_FIGURE_SUFFIXES)}, not {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--figure {path}: there is no folder {path.parent}")


def _plan(checkpoint: Checkpoint, patterns: list[str] | None, batch_dims: int | None) -> _Plan:
    readings = readings_of(checkpoint, batch_dims)
    if patterns:
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in readings):
                raise ValueError(
                    f"--layers {pattern} matches no matrix of {checkpoint.source}: the first are "
                    f"{list(readings)[:3]}"
                )
        names = [name for name in readings if any(fnmatchcase(name, one) for one in patterns)]
    else:
        names = [name for name, reading in readings.items() if has_rows(reading)]
    if not names:
        raise ValueError(f"in {checkpoint.source}, {NO_LAYERS}: name other matrices with --layers")
    selections = []
    # safetensors keeps no order.
    for name in sorted(names, key=lambda n: (readings[n].role is Role.HEAD, in_number_order(n))):
        if unreadable := checkpoint.tensors[name].unreadable:
            selections.append(Selection(name, [], unreadable))
        else:
            hint = ": pass --batch-dims" * (len(readings[name].shape) == 3)
            selections.append(
                Selection(name, matrix_indices(readings[name]), UNKNOWN_LAYOUT + hint)
            )
    omitted = [] if patterns else sorted(left_out(readings), key=in_number_order)
    return _Plan(checkpoint, selections, omitted)
