"""Time the optimizer step beside torch.optim.Muon and every other Muon that is installed."""

import argparse
import json
import math
import statistics
import sys
from collections import defaultdict
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch

from rgkernels.bench import machine
from rgkernels.bench.contestants import Contestant
from rgkernels.bench.methods import METHODS, against_baselines
from rgkernels.bench.muon import against_peers
from rgkernels.bench.peers import STAND_INS, peers
from rgkernels.bench.workloads import (
    GRADIENTS,
    WORKLOADS,
    Data,
    Shape,
    default_workloads,
    plain_operations,
    shape_counts,
    workload,
)
from rgkernels.cli.bench_tables import show_methods, show_peers
from rgkernels.cli.output import say
from rgkernels.cli.shapes import add_shape_arguments, users_layers
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    rivals = parser.add_mutually_exclusive_group().add_argument
    rivals(
        "--method",
        nargs="+",
        metavar="NAME",
        help=f"time these beside their plain torch forms: all, or any of {', '.join(METHODS)}",
    )
    rivals(
        "--peers",
        nargs="+",
        metavar="NAME",
        help="run these however long they take: all, or any of torch, batched, gram, "
        "compiled, gram-compiled, those with -f32, and the installed packages",
    )
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--dtype", default="float32", choices=("float32", "bfloat16", "float16", "float64"))
    add("--threads", type=int, help="CPU threads for every contestant (default: torch's)")
    add(
        "--gradients",
        default=GRADIENTS[0],
        choices=GRADIENTS,
        help="singular values that fall as 1/i, as real ones do (the default), or Gaussian entries",
    )
    add("--polar-express", action="store_true", help="for every contestant that can take it")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="let peers use torch.compile, which takes minutes (default: on a GPU)",
    )
    add("--seconds", type=float, default=40.0, help="the time to aim for in all (default: 40)")
    add("--json", action="store_true", help="print every measurement, with versions and hardware")
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device = _device(args.device)
    for names in (args.method or [], args.peers or []):  # as in `--method all mlp3`
        args.workloads = [*args.workloads, *(name for name in names[1:] if name in WORKLOADS)]
        names[1:] = [name for name in names[1:] if name not in WORKLOADS]
    if args.method and args.polar_express:
        raise ValueError("--polar-express is for Muon and its peers, not for --method")
    if not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds must be positive, not {args.seconds}")
    if args.threads is not None:
        if args.threads < 1:
            raise ValueError(f"--threads must be at least 1, not {args.threads}")
        torch.set_num_threads(args.threads)
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with on_device, redirect_stdout(sys.stderr):  # some peers print
        report = _measure(args, Data(device, getattr(torch, args.dtype), args.gradients))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        (show_methods if args.method else show_peers)(report)


def _measure(args: argparse.Namespace, data: Data) -> dict[str, Any]:
    device = data.device
    workloads = _workloads(args, device)
    methods = _choose("method", args.method, list(METHODS)) if args.method else []
    compile = device.type == "cuda" if args.compile is None else args.compile
    report = {
        "versions": machine.versions(),
        "hardware": machine.describe(device),
        "options": {
            "dtype": args.dtype,
            "gradients": args.gradients,
            "compile": compile,
            "polar_express": args.polar_express,
        },
    }
    coefficients = "polar_express" if args.polar_express else DEFAULT_COEFFICIENTS
    field = [] if methods else _peers(args.peers, device, compile, coefficients)
    # Large workloads get more of the time, but not so much that small ones are noisy.
    shares = {name: math.sqrt(plain_operations(shapes)) for name, shapes in workloads.items()}
    results = []
    for number, (name, shapes) in enumerate(workloads.items(), 1):
        seconds = args.seconds * shares[name] / sum(shares.values())
        for method in methods or [""]:
            say(f"[{number}/{len(workloads)}] {name} {method}".rstrip(), stderr=True)
            if method:
                result = against_baselines(method, shapes, data, seconds / len(methods))
            else:
                result = against_peers(shapes, data, field, seconds, not args.peers, coefficients)
            results.append({"workload": name, "shapes": shape_counts(shapes), **result})
    rates = {
        name: machine.matmul_rate(device, getattr(torch, name)) / 1e9
        for name in ("bfloat16", "float32")
    }
    return report | {"matmul_gflops": rates, "results": results, "geometric_mean": _means(results)}


def _means(results: list[dict[str, Any]]) -> dict[str, float]:
    """The speed-up over the fastest peer, or of each method over each of its baselines."""
    ratios = defaultdict(list)
    for result in results:
        if result.get("speed_up"):
            ratios["fastest peer"].append(result["speed_up"])
        for name, baseline in result.get("baselines", {}).items():
            ratios[f"{result['method']} over {name}"].append(baseline["ratio"])
    return {name: statistics.geometric_mean(values) for name, values in ratios.items()}


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ValueError(f"--device takes cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device(kind, int(index or 0))


def _workloads(args: argparse.Namespace, device: torch.device) -> dict[str, list[Shape]]:
    layers = users_layers(args)
    names = args.workloads or (() if layers else default_workloads(device))
    workloads = {name: workload(name, device) for name in names}
    if layers:
        workloads["shapes" if args.shapes else "checkpoint"] = list(layers.values())
    return workloads


def _peers(
    requested: list[str] | None, device: torch.device, compile: bool, coefficients: Coefficients
) -> list[Contestant]:
    available = peers(device, compile, coefficients)
    if requested:
        if compiled := set(requested) & (peers(device, True).keys() - available.keys()):
            raise ValueError(f"the peer {min(compiled)!r} needs --compile")
        return [available[name] for name in _choose("peer", requested, list(available))]
    # Where bfloat16 is clearly faster, the same step in float32 cannot be the fastest peer.
    rates = [machine.matmul_rate(device, dtype) for dtype in (torch.bfloat16, torch.float32)]
    beaten = STAND_INS if rates[0] > 1.5 * rates[1] else ()
    return [peer for name, peer in available.items() if name not in beaten]


def _choose(kind: str, requested: list[str], known: list[str]) -> list[str]:
    """The `known` names that were asked for, in any case and with or without hyphens."""

    def plain(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    choices = {plain(name): [name] for name in known} | {"all": known}
    for name in requested:
        if plain(name) not in choices:
            raise ValueError(f"there is no {kind} {name!r} here: use all, {', '.join(known)}")
    return list(dict.fromkeys(choice for name in requested for choice in choices[plain(name)]))
