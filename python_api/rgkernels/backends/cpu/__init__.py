"""The compiled CPU kernels.

Their polar step multiplies in int16. Where more is asked for (float64, or a `precision` other than
"auto"), torch's own products do that stage, and the kernels do the rest.
"""

import sys
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from rgkernels.backends import fallback
from rgkernels.backends.cpu.extension import kernels, unavailable
from rgkernels.backends.cpu.gram_normals import (
    trace_log_correct,
    trace_log_normals,
    trace_log_project,
)
from rgkernels.backends.cpu.plan import iteration_row
from rgkernels.backends.native import mark_written, settings_row
from rgkernels.backends.staged import step_in_stages
from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import COMPUTE_DTYPE, Settings, Slot

__all__ = [
    "add_signs",
    "apply",
    "ef21_update",
    "pack_signs",
    "polar",
    "prepare",
    "step",
    "trace_log_correct",
    "trace_log_normals",
    "trace_log_project",
    "unavailable",
    "unpack_signs",
    "vote_signs",
]


def prepare(slots: Sequence[Slot], settings: Settings) -> None:
    kernels().prepare(slots, settings_row(settings, 0.0), torch.get_num_threads())


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    fast: list[tuple[Tensor, Tensor]] = []
    precise: list[tuple[Tensor, Tensor]] = []
    for pair in zip(sources, targets, strict=True):
        (fast if pair[0].dtype in _int16_dtypes(iteration) else precise).append(pair)
    if fast:
        kernels().polar(*zip(*fast, strict=True), iteration_row(iteration), torch.get_num_threads())
    if precise:
        fallback.polar([pair[0] for pair in precise], [pair[1] for pair in precise], iteration)


def apply(slots: Sequence[Slot], settings: Settings) -> None:
    row = settings_row(settings, float(settings.lr))
    kernels().apply(slots, row, torch.get_num_threads())
    mark_written([slot.param for slot in slots])


def step(slots: Sequence[Slot], settings: Settings) -> None:
    iteration = settings.iteration
    dtypes = _int16_dtypes(iteration) if settings.method.polar else COMPUTE_DTYPE
    staged = [slot for slot in slots if slot.param.dtype not in dtypes]
    fused = [slot for slot in slots if slot.param.dtype in dtypes] if staged else slots
    if fused:
        row = settings_row(settings, float(settings.lr))
        mark_written([slot.param for slot in fused])
        kernels().step(fused, row, iteration_row(iteration), torch.get_num_threads())
    if staged:
        step_in_stages(sys.modules[__name__], staged, settings)


def ef21_update(estimators: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    kernels().ef21_update(estimators, targets, torch.get_num_threads())
    mark_written(estimators)


def pack_signs(
    sources: Sequence[Tensor],
    bits: Sequence[Tensor],
    scales: Sequence[Tensor],
    keys: Sequence[int],
) -> None:
    kernels().pack_signs(sources, bits, scales, keys, torch.get_num_threads())


def unpack_signs(
    bits: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    kernels().unpack_signs(bits, scales, targets, torch.get_num_threads())


def vote_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], bits: Sequence[Tensor], keys: Sequence[int]
) -> None:
    kernels().vote_signs(ballots, scales, bits, keys, torch.get_num_threads())


def add_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    kernels().add_signs(ballots, scales, targets, torch.get_num_threads())


def _int16_dtypes(iteration: Iteration) -> Container[torch.dtype]:
    """The dtypes whose polar stage the kernels take."""
    return (torch.float32, torch.bfloat16, torch.float16) if iteration.precision == "auto" else ()
