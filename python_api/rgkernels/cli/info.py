"""Say what was built, which back end and engines will run on each device, and why."""

import argparse
import os
import warnings
from pathlib import Path

import torch

import rgkernels
from rgkernels.backends.cpu.extension import extension, instruction_sets
from rgkernels.backends.cuda import runtime as cuda_runtime
from rgkernels.bench import machine
from rgkernels.bench.contestants import Entry, ours
from rgkernels.bench.engines import engine_notes, engines_of
from rgkernels.bench.workloads import Data, default_workloads, workload
from rgkernels.cli.output import say, show_table
from rgkernels.cli.shapes import UsersModel, add_shape_arguments, users_model
from rgkernels.core.buckets import grouped
from rgkernels.ops.dispatch import why_not


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a fallback's warning would repeat what is printed
        _show(users_model(args))


def _show(model: UsersModel | None) -> None:
    installed = {**machine.versions(), "location": str(Path(rgkernels.__file__).parent)}
    show_table("Installed", ["package", "version"], installed.items(), text=(0, 1))
    show_table("Built", ["CPU kernels", ""], _cpu_build().items(), text=(0, 1))
    cuda = cuda_runtime.extension()
    say(f"CUDA kernels: {f'missing, because {cuda}' if isinstance(cuda, str) else 'built'}\n")
    running = {device: _what_runs(device) for device in _devices()}
    rows = [[f"{d} ({machine.device_name(d)})", *found] for d, found in running.items()]
    show_table("What will run", ["device", "back end", "why"], rows, text=(0, 1, 2))
    # Devices of one kind differ only if a check fails on one, and each check holds some memory.
    for device, *_ in grouped(running, machine.device_name):
        if running[device][0] != "none":
            _show_engines(device, model)
    if variables := machine.environment():
        show_table("Environment", ["variable", "value"], variables.items(), text=(0, 1))


def _devices() -> list[torch.device]:
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices += [
            torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())
        ]
    return devices


def _cpu_build() -> dict[str, str]:
    module = extension()
    if isinstance(module, str):
        return {"missing": module}
    built = instruction_sets()
    return {
        "compiler": module.compiler,
        "instruction sets": ", ".join(built),
        "this processor has": ", ".join(name for name, usable in built.items() if usable),
        "threads": f"{torch.get_num_threads()} ({module.threading})",
        "workspace": f"up to {module.workspace_per_thread / 2**20:.0f} MiB a thread is kept",
    }


def _show_engines(device: torch.device, model: UsersModel | None) -> None:
    data = Data(device, (model and model.dtype) or torch.float32)
    title = f"Engines on {device}, with the steps between restarts (p: they end in a pair)"
    try:
        # A GPU's kernels are checked on first use, and only then is it known what is off.
        Entry(ours("Muon"), *Data(device).draw([(8, 8)])).step()
        if model:
            found = engines_of(list(model.layers.values()), data)
            rows = [[engine, " ".join(shapes)] for engine, shapes in found.items()]
        else:
            names = default_workloads(device)
            rows = [[name, ", ".join(engines_of(workload(name, device), data))] for name in names]
    except RuntimeError as error:
        say(f"No step can run on {device}: {error}")
    else:
        headers = ["engine", "matrices"] if model else ["workload", "engines"]
        show_table(title, headers, rows, text=(0, 1))
    say(" ".join(engine_notes(device)) + "\n")


def _what_runs(device: torch.device) -> list[str]:
    """The back end and the reason. A request that cannot be met is a finding, not a failure."""
    try:
        choice = machine.describe(device)
    except (RuntimeError, ValueError) as error:
        return ["none", str(error)]
    if os.environ.get("RGKERNELS_BACKEND"):
        reason = "RGKERNELS_BACKEND asks for it"
    else:
        reason = why_not(device.type, device) or "its compiled kernels can run here"
    if isa := choice["instruction_set"]:
        chosen = "is the fastest that the processor has"
        if os.environ.get("RGKERNELS_CPU_ISA"):
            chosen = "is what RGKERNELS_CPU_ISA asks for"
        reason += f"; {isa} {chosen}"
    return [choice["backend"], reason]
