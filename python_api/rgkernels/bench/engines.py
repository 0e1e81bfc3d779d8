"""Which engine takes each matrix of a workload, and what decided that."""

import os
from collections.abc import Sequence

import torch

import rgkernels
from rgkernels.backends import cuda
from rgkernels.bench.contestants import five_steps
from rgkernels.bench.workloads import Data, Shape, shape_text
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients
from rgkernels.core.overrides import overrides
from rgkernels.ops.dispatch import backend_on


def stacks_of(shapes: Sequence[Shape], data: Data) -> list[torch.Tensor]:
    """Stacks that take no memory, for the rules, which read only their shapes."""
    entry = torch.empty((), dtype=data.dtype, device=data.device)
    return [entry.expand(shape if len(shape) == 3 else (1, *shape)) for shape in shapes]


def engines_of(
    shapes: Sequence[Shape], data: Data, coefficients: Coefficients = DEFAULT_COEFFICIENTS
) -> dict[str, list[str]]:
    """The shapes that each engine takes, when all of `shapes` are in one step."""
    engines = backend_on(data.device).engines(stacks_of(shapes, data), five_steps(coefficients))
    found: dict[str, list[str]] = {}
    for engine, shape in dict.fromkeys(zip(map(str, engines), shapes, strict=True)):
        found.setdefault(engine, []).append(shape_text(shape))
    return found


def engine_notes(device: torch.device) -> list[str]:
    """Sentences on what chooses the engines, and on what cannot run. A step may add to those."""
    asked, notes = overrides(), []
    has_kernels = rgkernels.backend_for(torch.empty(0, device=device)) == "cuda"
    if asked.engine:
        notes.append(f"RGKERNELS_ENGINE asks for the {asked.engine} engine.")
    if table := asked.table_for(device):
        name = os.environ.get("RGKERNELS_TUNING", table.digest)
        notes.append(f"Tuning table: {name}, with {len(table.shapes)} shapes ({table.source}).")
    elif has_kernels and (table := cuda.runtime.shipped_table(device)):
        notes.append(f"Tuning table: the one shipped for {table.architecture} ({table.source}).")
    elif asked.table:
        notes.append(f"Tuning table: none, since the one named is for {asked.table.device}.")
    else:
        notes.append("Tuning table: none.")
    if has_kernels and (reason := cuda.why_no_triton(device)):
        notes.append(f"Triton is off, because {reason}.")
    if has_kernels and (reason := cuda.why_no_module(device)):
        notes.append(f"The CUDA module is off, because {reason}.")
    return notes
