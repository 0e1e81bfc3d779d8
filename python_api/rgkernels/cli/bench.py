"""Time the optimizer step beside torch.optim.Muon and every other Muon that is installed.

With --model, time a whole training step, and say how much faster training gets.
"""

import argparse
import json
import statistics
from collections import defaultdict
from typing import Any

import torch

from rgkernels.bench import machine
from rgkernels.bench.contestants import Contestant
from rgkernels.bench.engines import engines_of
from rgkernels.bench.methods import METHODS, against_baselines
from rgkernels.bench.models import Task, build_model
from rgkernels.bench.muon import against_peers, default_peers
from rgkernels.bench.peers import peers
from rgkernels.bench.training import training_steps
from rgkernels.bench.workloads import GRADIENTS, WORKLOADS, Data, Shape, shape_counts
from rgkernels.cli.bench_tables import show_methods, show_peers, show_training
from rgkernels.cli.output import say
from rgkernels.cli.setting import (
    add_setting_arguments,
    applied,
    dtype_of,
    time_shares,
    workloads_of,
)
from rgkernels.cli.shapes import users_model
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients

_BATCH, _SEQUENCE = 8, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_arguments(parser, ("float32", "bfloat16", "float16", "float64"))
    add = parser.add_argument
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
        help="run these however long they take: all, or any of torch, batched, gram, compiled, "
        "gram-compiled, those with -f32, and the installed packages",
    )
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
        help="let peers use torch.compile, which takes minutes (default: with --device cuda)",
    )
    add("--json", action="store_true", help="print every measurement, with versions and hardware")
    add = parser.add_argument_group(
        "a whole training step", "--model times one, unless you name workloads, peers or methods."
    ).add_argument
    add("--batch", type=int, help=f"sequences or images in a step (default: {_BATCH})")
    add("--sequence", type=int, help=f"tokens in a sequence (default: {_SEQUENCE})")
    add(
        "--autocast",
        action=argparse.BooleanOptionalAction,
        help="run the model under bfloat16 autocast (default: on an accelerator)",
    )


def run(args: argparse.Namespace) -> None:
    for names in (args.method or [], args.peers or []):  # as in `--method all mlp3`
        args.workloads = [*args.workloads, *(name for name in names[1:] if name in WORKLOADS)]
        names[1:] = [name for name in names[1:] if name not in WORKLOADS]
    if args.method and args.polar_express:
        raise ValueError("--polar-express is for Muon and its peers, not for --method")
    trains = args.model is not None and not (args.workloads or args.method or args.peers)
    for option in ("batch", "sequence", "autocast"):
        if (value := getattr(args, option)) is not None and not trains:
            raise ValueError(f"--{option} needs --model, with no workloads, --peers or --method")
        if option != "autocast" and value is not None and value < 1:
            raise ValueError(f"--{option} must be at least 1, not {value}")
    with applied(args) as device:
        report = _measure(args, device, trains)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        (show_training if trains else show_methods if args.method else show_peers)(report)


def _measure(args: argparse.Namespace, device: torch.device, trains: bool) -> dict[str, Any]:
    model = users_model(args)
    data = Data(device, dtype_of(args, model), "the model's" if trains else args.gradients)
    workloads = workloads_of(args, model, device)
    coefficients = "polar_express" if args.polar_express else DEFAULT_COEFFICIENTS
    options = {
        "dtype": str(data.dtype).removeprefix("torch."),
        "gradients": data.gradients,
        "polar_express": args.polar_express,
    }
    if trains:
        options["autocast"] = device.type != "cpu" if args.autocast is None else args.autocast
        found = {"training": _train(args, data, options["autocast"], coefficients)}
        found["training"]["engines"] = engines_of(workloads["model"], data, coefficients)
    else:
        options["compile"] = device.type == "cuda" if args.compile is None else args.compile
        found = _race(args, workloads, data, options["compile"], coefficients)
    # Last, since a kernel that fails its check in a step changes what runs.
    setting = {"versions": machine.versions(), "hardware": machine.describe(device)}
    return setting | {"options": options} | found


def _train(
    args: argparse.Namespace, data: Data, autocast: bool, coefficients: Coefficients
) -> dict[str, Any]:
    torch.manual_seed(0)
    model = build_model(args.model, data.device).to(data.dtype).train()
    task = Task(model, args.batch or _BATCH, args.sequence or _SEQUENCE)
    say(f"Training {args.model} from random weights, on random {task.unit}", stderr=True)
    return {"model": args.model} | training_steps(task, autocast, coefficients, args.seconds)


def _race(
    args: argparse.Namespace,
    workloads: dict[str, list[Shape]],
    data: Data,
    compile: bool,
    coefficients: Coefficients,
) -> dict[str, Any]:
    methods = _choose("method", args.method, list(METHODS)) if args.method else []
    field = [] if methods else _peers(args.peers, data.device, compile, coefficients)
    results = []
    for number, (name, seconds) in enumerate(time_shares(workloads, args.seconds).items(), 1):
        shapes = workloads[name]
        for method in methods or [""]:
            say(f"[{number}/{len(workloads)}] {name} {method}".rstrip(), stderr=True)
            if method:
                result = against_baselines(method, shapes, data, seconds / len(methods))
            else:
                result = against_peers(shapes, data, field, seconds, not args.peers, coefficients)
            results.append({"workload": name, "shapes": shape_counts(shapes), **result})
    rates = {
        name: machine.matmul_rate(data.device, getattr(torch, name)) / 1e9
        for name in ("bfloat16", "float32")
    }
    return {"matmul_gflops": rates, "results": results, "geometric_mean": _means(results)}


def _means(results: list[dict[str, Any]]) -> dict[str, float]:
    """The speed-up over the fastest peer, or of each method over each of its baselines."""
    ratios = defaultdict(list)
    for result in results:
        if result.get("speed_up"):
            ratios["fastest peer"].append(result["speed_up"])
        for name, baseline in result.get("baselines", {}).items():
            ratios[f"{result['method']} over {name}"].append(baseline["ratio"])
    return {name: statistics.geometric_mean(values) for name, values in ratios.items()}


def _peers(
    requested: list[str] | None, device: torch.device, compile: bool, coefficients: Coefficients
) -> list[Contestant]:
    if not requested:
        return default_peers(device, compile, coefficients)
    available = peers(device, compile, coefficients)
    if compiled := set(requested) & (peers(device, True).keys() - available.keys()):
        raise ValueError(f"the peer {min(compiled)!r} needs --compile")
    return [available[name] for name in _choose("peer", requested, list(available))]


def _choose(kind: str, requested: list[str], known: list[str]) -> list[str]:
    """The `known` names that were asked for, in any case and with or without hyphens."""

    def plain(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    choices = {plain(name): [name] for name in known} | {"all": known}
    for name in requested:
        if plain(name) not in choices:
            raise ValueError(f"there is no {kind} {name!r} here: use all, {', '.join(known)}")
    return list(dict.fromkeys(choice for name in requested for choice in choices[plain(name)]))
