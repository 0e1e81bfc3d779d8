"""The report of `rgkernels bench` as tables that fit 80 columns."""

from collections import defaultdict
from typing import Any

from rgkernels.bench import training
from rgkernels.bench.peers import TORCH
from rgkernels.cli.output import say, show_table
from rgkernels.core.buckets import grouped

Record = dict[str, Any]
_SPREAD = "Spread: the same at quartiles."


def show_peers(report: Record) -> None:
    _show_setting(report)
    results = report["results"]
    rows = [_time_row(result) for result in results]
    if len(results) > 1 and (mean := report["geometric_mean"].get("fastest peer")):
        rows.append(["geometric mean", "", "", "", "", f"{mean:.2f}x", ""])
    headers = ["workload", "torch", "fastest peer", "", "ours", "speed-up", "spread"]
    show_table("Milliseconds a step; torch is torch.optim.Muon", headers, rows, text=(0, 2))

    pairs = ("first step, ms", "extra MB", "error")
    headers = ["workload", *(f"{name}\ntorch / ours" for name in pairs), "matmul\nshare"]
    show_table("Costs and accuracy", headers, map(_cost_row, results))

    rate = max(report["matmul_gflops"].values())
    say(f"Speed-up: the fastest peer's median over ours. {_SPREAD}")
    say("Error: the worst relative distance from the same step in float64.")
    say(
        "Matmul share: the Gram form's operations (one restart, symmetric products halved) per "
        f"second of our step, over torch's best matmul rate here, {rate:,.0f} GFLOP/s. Our kernels "
        "can pass 100%: on a CPU they multiply in int16."
    )
    if stand_ins := [r["workload"] for r in results if r["baseline"] not in (TORCH, None)]:
        say(f"Costs and accuracy are those of torch-f32 for {', '.join(stand_ins)}.")
    ran = dict.fromkeys(name for result in results for name in result["peers"])
    eagerly = "" if report["options"]["compile"] else " (none compiled; see --compile)"
    say(f"Peers: {', '.join(ran) or 'none'}{eagerly}.")
    _show_engines({result["workload"]: result["engines"] for result in results})
    _show_left_out(results)
    _show_failures(results)


def show_methods(report: Record) -> None:
    _show_setting(report)
    by_workload = defaultdict(list)
    for result in report["results"]:
        own = [result["method"], _number(result["ours"]["median_ms"])]
        own.append(_number(result["times_muon"], "{:.2f}"))
        for name, baseline in (result["baselines"] or {"-": {}}).items():
            times = [name, _number(baseline.get("median_ms")), *_speed_up(baseline)]
            by_workload[result["workload"]].append(own + times)
            own = [""] * len(own)
    headers = ["method", "ours", "x Muon", "baseline", "", "speed-up", "spread"]
    for workload, rows in by_workload.items():
        show_table(f"{workload}: milliseconds a step", headers, rows, text=(0, 3))
    if len(by_workload) > 1:
        means = [[name, f"{mean:.2f}x"] for name, mean in report["geometric_mean"].items()]
        show_table("Geometric means", ["", "speed-up"], means)
    say(f"Speed-up: the baseline's median over ours. {_SPREAD}")
    say("x Muon: our median over that of our own Muon, in the same rounds.")
    _show_failures(report["results"])


def show_training(report: Record) -> None:
    _show_setting(report)
    result = report["training"]
    unit, optimizers = result["unit"], result["optimizers"]
    rows = [
        [
            name,
            *map(_number, (result["pass_ms"], times["optimizer_ms"], times["median_ms"])),
            _number(times["units_a_second"], "{:,.1f}" if unit == "images" else "{:,.0f}"),
            _number(times["state_mb"]),
        ]
        for name, times in optimizers.items()
    ]
    title = (
        f"{result['model']}: {result['parameters'] / 1e6:,.1f} million parameters, "
        f"{result['units_a_step']:,} {unit} a step"
        f"{', under bfloat16 autocast' * report['options']['autocast']}"
    )
    headers = ["optimizer", "forward and\nbackward, ms", "optimizer,\nms", "step,\nms"]
    show_table(title, [*headers, f"{unit} a\nsecond", "state,\nMB"], rows)
    _show_engines({result["model"]: result["engines"]})
    over_torch, over_adamw = (
        "{} ({})".format(*_speed_up(optimizers[name])) for name in (training.TORCH, training.ADAMW)
    )
    say(f"A step runs at {over_adamw} the speed of one with AdamW.")
    say(f"Training is {over_torch} as fast as with torch.optim.Muon.")


def _engine_names(engines: dict[str, list[str]]) -> str:
    """Without their plans, which the JSON has."""
    return ", ".join(dict.fromkeys(engine.partition(" (")[0] for engine in engines))


def _show_engines(by_workload: dict[str, dict[str, list[str]]]) -> None:
    alike = grouped(by_workload, lambda name: _engine_names(by_workload[name]))
    for names in alike:
        where = f" on {', '.join(names)}" * (len(alike) > 1)
        say(f"Engines{where}: {_engine_names(by_workload[names[0]])}.")


def _show_setting(report: Record) -> None:
    versions, hardware, options = report["versions"], report["hardware"], report["options"]
    isa = f" ({hardware['instruction_set']})" if hardware["instruction_set"] else ""
    say(
        f"rgkernels {versions['rgkernels']}, back end {hardware['backend']}{isa}; "
        f"torch {versions['torch']} ({hardware['torch_instruction_set']})"
    )
    say(
        f"{hardware['name']}, threads: {hardware['threads']}; "
        f"{options['dtype']} weights, {options['gradients']} gradients"
        f"{', Polar Express' * options['polar_express']}"
    )
    say(" ".join(hardware["engine_notes"]) + "\n")


def _time_row(result: Record) -> list[str]:
    peers = result["peers"]
    fastest = peers.get(result["fastest_peer"], {})
    return [
        result["workload"],
        _number(peers.get(TORCH, {}).get("median_ms")),
        result["fastest_peer"] or "-",
        _number(fastest.get("median_ms")),
        _number(result["ours"]["median_ms"]),
        *_speed_up(fastest),
    ]


def _cost_row(result: Record) -> list[str]:
    both = (result["peers"].get(result["baseline"], {}), result["ours"])
    forms = {"first_step_ms": "{:.0f}", "peak_extra_mb": "{:.1f}", "error": "{:.4f}"}
    pairs = [" / ".join(_number(one.get(key), form) for one in both) for key, form in forms.items()]
    return [result["workload"], *pairs, f"{result['matmul_share']:.0%}"]


def _speed_up(rival: Record) -> list[str]:
    if not rival:
        return ["-", "-"]
    return [f"{rival['ratio']:.2f}x", "{:.2f}-{:.2f}".format(*rival["spread"])]


def _number(value: float | None, form: str | None = None) -> str:
    if value is None:
        return "-"
    return (form or ("{:.2f}" if value < 10 else "{:.1f}")).format(value)


def _show_left_out(results: list[Record]) -> None:
    workloads = defaultdict(list)
    for result in results:
        if result["left_out"]:
            workloads[", ".join(result["left_out"])].append(result["workload"])
    for names, where in workloads.items():
        say(f"There was no time for {names} on {', '.join(where)}.")
    if workloads:
        longest = max(seconds for result in results for seconds in result["left_out"].values())
        say(f"A step would take up to {longest:.2g} s. Raise --seconds, or name them in --peers.")


def _show_failures(results: list[Record]) -> None:
    workloads = defaultdict(list)
    for result in results:
        for failure in result["failed"].items():
            workloads[failure].append(result["workload"])
    for (name, reason), where in workloads.items():
        say(f"{name} failed on {', '.join(where)}: {reason}")
