"""The options that give a model's shapes: typed out, in a checkpoint, or by its name."""

import argparse
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatch
from typing import NamedTuple

import torch

from rgkernels.bench.models import build_model, muon_layers
from rgkernels.bench.workloads import Shape
from rgkernels.cli.output import say
from rgkernels.core.buckets import grouped
from rgkernels.core.operands import COMPUTE_DTYPE
from rgkernels.models.checkpoints import Checkpoint, open_checkpoint
from rgkernels.models.reading import Reading, Role
from rgkernels.spectral.layers import read_tied

_MOST_ENTRIES, _MOST_COPIES = 1 << 40, 1 << 20


class UsersModel(NamedTuple):
    """The matrices that a user wants to see stepped."""

    layers: dict[str, Shape]
    dtype: torch.dtype | None  # of most of a checkpoint's entries; other sources have none


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("your own model")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--shapes",
        nargs="+",
        metavar="SHAPE",
        help="fan-out x fan-in, as in 3072x768; 768x768:4 is four of them, 8x768x2048 a stack "
        "of eight, and 64x32x3x3 a convolution",
    )
    source.add_argument(
        "--checkpoint",
        metavar="PATH",
        help="take the hidden matrices of a safetensors file, a state dict, a model's folder or "
        "a model on the Hugging Face Hub",
    )
    source.add_argument(
        "--model",
        metavar="NAME",
        help="a Hugging Face or timm name, or a folder with a config.json; no weights are read",
    )
    group.add_argument(
        "--exclude",
        nargs="+",
        metavar="GLOB",
        help="the checkpoint's tensors to leave out (default: those that go to AdamW)",
    )
    add_batch_dims_argument(group)


def add_batch_dims_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--batch-dims",
        type=int,
        choices=(0, 1),
        help="whether the checkpoint's 3-D tensors are one matrix (0) or a stack (1) "
        "(default: by their names)",
    )


def users_model(args: argparse.Namespace) -> UsersModel | None:
    """The user's matrices by name and their dtype, if any were given. No tensor is read."""
    if args.checkpoint is not None:
        return _from_checkpoint(open_checkpoint(args.checkpoint), args.exclude, args.batch_dims)
    if args.exclude or args.batch_dims is not None:
        raise ValueError("--exclude and --batch-dims need --checkpoint")
    if args.model is not None:
        layers = muon_layers(build_model(args.model, torch.device("meta")))
        if not layers:
            raise ValueError(f"{args.model} has no hidden matrices")
        return UsersModel(layers, None)
    if args.shapes:
        items = " ".join(args.shapes).replace(",", " ").split() or args.shapes
        shapes = [shape for item in items for shape in _parse(item)]
        return UsersModel({str(number): shape for number, shape in enumerate(shapes, 1)}, None)
    return None


def users_layers(args: argparse.Namespace) -> dict[str, Shape] | None:
    model = users_model(args)
    return model.layers if model else None


def readings_of(checkpoint: Checkpoint, batch_dims: int | None) -> dict[str, Reading]:
    """The optimizers' reading of each tensor with two dimensions or more, under `--batch-dims`."""
    readings = read_tied(
        {(name, *t.other_names): t.shape for name, t in checkpoint.tensors.items()}
    )
    for name, reading in readings.items():
        if batch_dims is not None and len(reading.shape) == 3:
            role = Role.HIDDEN if reading.role is Role.UNKNOWN else reading.role
            readings[name] = replace(reading, role=role, stacked=bool(batch_dims))
    return {name: reading for name, reading in readings.items() if len(reading.shape) > 1}


def say_left_out(names: Collection[str], of: int) -> None:
    """Name them on stderr. Those that differ only in their numbers share a pattern."""
    kinds = grouped(names, _without_numbers)
    listed = [kind[0] if len(kind) == 1 else _without_numbers(kind[0]) for kind in kinds]
    if listed:
        say(f"Left out {len(names)} of {of} matrices: {', '.join(listed)}", stderr=True)


def _without_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)


def _parse(text: str) -> list[Shape]:
    size = r"[1-9]\d*"
    match = re.fullmatch(rf"({size}(?:x{size}){{1,4}})(?::({size}))?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a shape: write 3072x768, or 768x768:4 for four of them")
    shape, copies = tuple(map(int, match[1].split("x"))), int(match[2] or 1)
    if math.prod(shape) * copies > _MOST_ENTRIES or copies > _MOST_COPIES:
        raise ValueError(f"{text!r} is too large: the limits are 2^40 entries and 2^20 copies")
    return [_as_matrices(shape, stacked=len(shape) == 3)] * copies


def _as_matrices(shape: Shape, stacked: bool, transposed: bool = False) -> Shape:
    stack, (rows, *rest) = shape[:stacked], shape[stacked:]
    return stack + ((math.prod(rest), rows) if transposed else (rows, math.prod(rest)))


def _from_checkpoint(
    checkpoint: Checkpoint, exclude: list[str] | None, batch_dims: int | None
) -> UsersModel:
    path, tensors = checkpoint.source, checkpoint.tensors
    matrices = {
        name: reading
        for name, reading in readings_of(checkpoint, batch_dims).items()
        if reading.role not in (Role.VECTOR, Role.BUFFER) and not tensors[name].dtype.is_complex
    }
    kept = _kept(matrices, exclude, path)
    if not kept:
        raise ValueError(f"{path} has no hidden matrices (--exclude '' keeps every matrix)")
    entries: Counter[torch.dtype] = Counter()
    for name, reading in kept.items():
        if tensors[name].dtype not in COMPUTE_DTYPE:
            raise ValueError(f"{name} in {path} cannot be stepped: {tensors[name].unreadable}")
        if reading.role is Role.UNKNOWN and len(reading.shape) == 3:
            raise ValueError(
                f"{name} is 3-D: pass --batch-dims 0 if it is one matrix (a Conv1d), or "
                "--batch-dims 1 if it is a stack (experts)"
            )
        entries[tensors[name].dtype] += math.prod(reading.shape)
    for note in checkpoint.notes:
        say(note, stderr=True)
    say_left_out([name for name in matrices if name not in kept], len(matrices))
    layers = {name: _as_matrices(r.shape, r.stacked, r.transposed) for name, r in kept.items()}
    return UsersModel(layers, entries.most_common(1)[0][0])


def _kept(
    matrices: Mapping[str, Reading], exclude: list[str] | None, path: str
) -> dict[str, Reading]:
    if not exclude:
        return {name: reading for name, reading in matrices.items() if reading.role is Role.HIDDEN}
    for glob in exclude:
        if glob and not any(fnmatch(name, glob) for name in matrices):
            raise ValueError(f"--exclude {glob!r} matches no matrix of {path}")
    return {n: r for n, r in matrices.items() if not any(fnmatch(n, glob) for glob in exclude)}
