"""Show WeightWatcher's diagnostics of each layer in a checkpoint."""

import argparse
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from rich.console import Console
from rich.progress import track
from torch import Tensor

from rgkernels.cli.output import say, show_table
from rgkernels.models.checkpoints import read_tensors
from rgkernels.spectral.analysis import OK, Spectrum, spectrum_of, table
from rgkernels.spectral.layers import NO_LAYERS, layer_weights

# The columns that fit a terminal, each with its heading and format. CSV and JSON have them all.
_SHOWN = {
    "alpha": ("alpha", ".2f"),
    "num_pl_spikes": ("tail", ".0f"),
    "detX_num": ("detX", ".0f"),
    "ERG_gap": ("gap", ".0f"),
    "midpoint_rank": ("rank", ".0f"),
    "midpoint_residual": ("T", ".2f"),
    "num_traps": ("traps", ".0f"),
}
_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="safetensors, a torch state dict or a Hugging Face folder")
    add("--layers", nargs="+", metavar="GLOB", help="only the matrices whose names match")
    add("--randomize", action="store_true", help="also count num_traps, which takes far longer")
    add("--figure", type=Path, metavar="PATH", help="draw the spectra to a .png, .pdf or .svg")
    formats = parser.add_mutually_exclusive_group().add_argument
    formats("--csv", action="store_true", help="print every column as CSV")
    formats("--json", action="store_true", help="print every column as JSON, an object a layer")


def run(args: argparse.Namespace) -> None:
    if args.figure:
        _check_figure(args.figure)
    weights = _weights(args.file, args.layers)
    console = Console(stderr=True)
    console.file = console.file  # stays on the terminal while WeightWatcher's output is swallowed
    names = sorted(weights, key=_in_number_order)  # safetensors keeps no order
    progress = track(
        names,
        "Analyzing",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    spectra = {name: spectrum_of(weights[name], args.randomize) for name in progress}
    if args.csv:
        print(table(spectra, args.randomize).to_csv(lineterminator="\n"), end="")
    elif args.json:
        rows = table(spectra, args.randomize).reset_index()
        print(rows.to_json(orient="records", indent=2, double_precision=15))
    else:
        _show(args.file, spectra, args.randomize)
    if args.figure:
        from rgkernels.spectral.figure import spectra_figure

        spectra_figure(spectra).savefig(args.figure)
        say(f"Drew {args.figure}", stderr=True)


def _check_figure(path: Path) -> None:
    """An analysis takes minutes, so this is found out first."""
    if path.suffix.lower() not in _FIGURE_SUFFIXES:
        raise ValueError(f"--figure must end in one of {', '.join(_FIGURE_SUFFIXES)}, not {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--figure {path}: there is no folder {path.parent}")


def _weights(file: str, patterns: list[str] | None) -> dict[str, Tensor]:
    tensors = read_tensors(file)
    if not patterns:
        if weights := layer_weights(tensors):
            return weights
        raise ValueError(f"in {file}, {NO_LAYERS}: name other matrices with --layers")
    matrices = [name for name, tensor in tensors.items() if tensor.ndim >= 2]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in matrices):
            raise ValueError(f"--layers {pattern} matches no matrix: the first are {matrices[:3]}")
    return {name: tensors[name] for name in matrices if any(fnmatchcase(name, p) for p in patterns)}


def _in_number_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _show(title: str, spectra: Mapping[str, Spectrum], randomize: bool) -> None:
    shown = {key: how for key, how in _SHOWN.items() if randomize or key != "num_traps"}
    rows = [
        [
            name.removesuffix(".weight"),
            f"{row['N']}x{row['M']}",
            *(format(row[key], form) if key in row else "-" for key, (_, form) in shown.items()),
        ]
        for name, (row, _) in spectra.items()
    ]
    show_table(title, ["layer", "N x M", *(heading for heading, _ in shown.values())], rows)
    say("tail: eigenvalues in the power-law fit. detX: those whose product is about 1.")
    say("gap: detX - tail. rank: their midpoint. T: the mean log eigenvalue at that rank.")
    for name, (row, _) in spectra.items():
        if row["status"] != OK:
            say(f"{name} has no values: {row['status']}.")
