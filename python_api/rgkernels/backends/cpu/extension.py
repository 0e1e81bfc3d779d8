"""The compiled CPU module, and which of its instruction sets runs."""

from functools import cache
from typing import Any

import torch

from rgkernels.backends.native import load_extension
from rgkernels.core.overrides import overrides


def extension() -> Any:
    return load_extension("_cpu", "a C++17 compiler")


def unavailable(device: torch.device) -> str | None:
    module = extension()
    if isinstance(module, str):
        return module
    kernels()  # a bad RGKERNELS_CPU_ISA must raise before a step has touched anything
    return None


def kernels() -> Any:
    """The fastest kernels that this processor runs, or those that `RGKERNELS_CPU_ISA` names."""
    return _kernels(overrides().instruction_set)


def instruction_sets() -> dict[str, bool]:
    """Each instruction set that was built, fastest first, and whether this processor has it."""
    return {isa.name: isa.supported for isa in extension().instruction_sets()}


@cache
def _kernels(requested: str | None) -> Any:
    usable = {isa.name: isa for isa in extension().instruction_sets() if isa.supported}
    if requested and requested not in usable:
        raise RuntimeError(
            f"RGKERNELS_CPU_ISA={requested!r} cannot run here: choose from {', '.join(usable)}"
        )
    return usable[requested or next(iter(usable))]
