"""The options that say where and on what `bench` and `tune` run."""

import argparse
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout

import torch

from rgkernels.bench.workloads import (
    WORKLOADS,
    Shape,
    default_workloads,
    plain_operations,
    workload,
)
from rgkernels.cli.output import say
from rgkernels.cli.shapes import UsersModel, add_shape_arguments


def add_setting_arguments(parser: argparse.ArgumentParser, dtypes: Sequence[str]) -> None:
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    add("--device", help="cpu (the default), or an accelerator such as cuda, cuda:1, mps or xpu")
    add("--dtype", choices=dtypes, help="of the weights (default: a checkpoint's own, or float32)")
    add("--threads", type=int, help="CPU threads for every contestant (default: torch's)")
    add("--seconds", type=float, default=40.0, help="the time to aim for in all (default: 40)")
    add_shape_arguments(parser)


@contextmanager
def applied(args: argparse.Namespace) -> Iterator[torch.device]:
    """Check the options, and set the threads and the current device. Prints go to stderr."""
    device = _device(args.device)
    if not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds must be positive, not {args.seconds}")
    if args.threads is not None:
        if args.threads < 1:
            raise ValueError(f"--threads must be at least 1, not {args.threads}")
        torch.set_num_threads(args.threads)
    current = (
        nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)
    )
    with current, redirect_stdout(sys.stderr):  # some peers print
        yield device


def dtype_of(args: argparse.Namespace, model: UsersModel | None) -> torch.dtype:
    return getattr(torch, args.dtype) if args.dtype else (model and model.dtype) or torch.float32


def workloads_of(
    args: argparse.Namespace, model: UsersModel | None, device: torch.device
) -> dict[str, list[Shape]]:
    names = args.workloads or (() if model else default_workloads(device))
    workloads = {name: workload(name, device) for name in names}
    if model:
        source = "shapes" if args.shapes else "checkpoint" if args.checkpoint else "model"
        workloads[source] = list(model.layers.values())
    return workloads


def time_shares(workloads: Mapping[str, Sequence[Shape]], seconds: float) -> dict[str, float]:
    """Large workloads get more of the time, but not so much that small ones are noisy."""
    shares = {name: math.sqrt(plain_operations(shapes)) for name, shapes in workloads.items()}
    return {name: seconds * share / sum(shares.values()) for name, share in shares.items()}


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None and accelerator:
        say(f"This runs on the CPU. For the accelerator, add --device {accelerator}", stderr=True)
    try:
        device = torch.device(name or "cpu")
    except RuntimeError:
        raise ValueError(f"--device takes cpu, cuda, cuda:N, mps or xpu, not {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator == torch.device(device.type) else 0
    if (device.index or 0) >= count:
        raise ValueError(f"--device {name}: torch sees {count} {device.type.upper()} devices")
    return torch.device(device.type, device.index or 0)
