"""The options by which a user gives a model's shapes: typed out, or read from a checkpoint."""

import argparse
import math
import re
from fnmatch import fnmatch

from rgkernels.bench.workloads import Shape
from rgkernels.cli.output import say
from rgkernels.models.checkpoints import read_tensors

# A checkpoint has no module types, so what Muon does not train is known by its usual names.
_NOT_HIDDEN = re.compile(
    r"(^|\.)(\w*emb(ed(ding)?s?)?(_tokens|_positions)?|wte|wpe|lm_head|head|classifier)"
    r"(\.weight)?$|(bias|bias_table|mask)$"
)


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
        help="take the hidden matrices of a safetensors file, a state dict or a model's folder",
    )
    group.add_argument(
        "--exclude",
        nargs="+",
        metavar="GLOB",
        help="the checkpoint's tensors to leave out (default: embeddings and heads, by name)",
    )
    group.add_argument(
        "--batch-dims",
        type=int,
        choices=(0, 1),
        help="whether the checkpoint's 3-D tensors are one matrix (0) or a stack (1)",
    )


def users_layers(args: argparse.Namespace) -> dict[str, Shape] | None:
    """The user's matrices by name, if any were given."""
    if args.checkpoint is not None:
        return _from_checkpoint(args.checkpoint, args.exclude, args.batch_dims)
    if args.exclude or args.batch_dims is not None:
        raise ValueError("--exclude and --batch-dims need --checkpoint")
    if args.shapes:
        items = " ".join(args.shapes).replace(",", " ").split() or args.shapes
        shapes = [shape for item in items for shape in _parse(item)]
        return {str(number): shape for number, shape in enumerate(shapes, 1)}
    return None


def _parse(text: str) -> list[Shape]:
    size = r"[1-9]\d*"
    match = re.fullmatch(rf"({size}(?:x{size}){{1,4}})(?::({size}))?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a shape: write 3072x768, or 768x768:4 for four of them")
    return [_as_matrices(tuple(map(int, match[1].split("x"))), 1)] * int(match[2] or 1)


def _as_matrices(shape: Shape, batch_dims: int | None) -> Shape:
    return shape if len(shape) == 3 and batch_dims else (shape[0], math.prod(shape[1:]))


def _from_checkpoint(
    path: str, exclude: list[str] | None, batch_dims: int | None
) -> dict[str, Shape]:
    # A leading 1 marks a class token or a position table.
    shapes = {
        name: tuple(tensor.shape)
        for name, tensor in read_tensors(path).items()
        if tensor.ndim >= 2 and 1 < len(tensor) < tensor.numel()
    }
    for glob in exclude or ():
        if glob and not any(fnmatch(name, glob) for name in shapes):
            raise ValueError(f"--exclude {glob!r} matches no matrix of {path}")
    left_out = [
        name
        for name in shapes
        if (any(fnmatch(name, glob) for glob in exclude) if exclude else _NOT_HIDDEN.search(name))
    ]
    layers = {}
    for name, shape in shapes.items():
        if name not in left_out:
            if len(shape) == 3 and batch_dims is None:
                raise ValueError(
                    f"{name} is 3-D: pass --batch-dims 0 if it is one matrix (a Conv1d), or "
                    "--batch-dims 1 if it is a stack (experts)"
                )
            layers[name] = _as_matrices(shape, batch_dims)
    if not layers:
        raise ValueError(f"{path} has no hidden matrices (--exclude '' keeps every matrix)")
    if left_out:
        names = ", ".join(left_out[:6]) + (", ..." if left_out[6:] else "")
        say(f"Left out {len(left_out)} of {len(shapes)} matrices: {names}", stderr=True)
    return layers
