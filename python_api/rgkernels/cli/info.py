"""Say what was built, what will run on each device, and why."""

import argparse
import os
import warnings
from pathlib import Path

import torch

import rgkernels
from rgkernels.backends.cpu.extension import extension, instruction_sets
from rgkernels.backends.cuda import runtime as cuda_runtime
from rgkernels.bench import machine
from rgkernels.cli.output import say, show_table
from rgkernels.ops.dispatch import why_not


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    installed = {**machine.versions(), "location": str(Path(rgkernels.__file__).parent)}
    show_table("Installed", ["package", "version"], installed.items(), text=(0, 1))
    show_table("Built", ["CPU kernels", ""], _cpu_build().items(), text=(0, 1))
    cuda = cuda_runtime.extension()
    say(f"CUDA kernels: {f'missing, because {cuda}' if isinstance(cuda, str) else 'built'}\n")
    rows = [[f"{d} ({machine.device_name(d)})", *_what_runs(d)] for d in _devices()]
    show_table("What will run", ["device", "back end", "why"], rows, text=(0, 1, 2))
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


def _what_runs(device: torch.device) -> list[str]:
    """The back end and the reason. A request that cannot be met is a finding, not a failure."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the fallback's warning would repeat the reason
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
