"""The compiled CPU kernels.

Their polar step multiplies in int16. Where another engine is to take that stage, torch's own
products do, and the kernels do the rest.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from rgkernels.backends import Engine, fallback
from rgkernels.backends.cpu.engine_rule import in_int16, uses_amx
from rgkernels.backends.cpu.extension import kernels, unavailable
from rgkernels.backends.cpu.gram_normals import (
    trace_log_correct,
    trace_log_normals,
    trace_log_project,
)
from rgkernels.backends.cpu.plan import iteration_row, plan_of
from rgkernels.backends.native import mark_written, settings_row
from rgkernels.backends.staged import step_in_stages
from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import Settings, Slot

__all__ = [
    "ENGINES",
    "adamw_step",
    "add_signs",
    "apply",
    "describe",
    "ef21_update",
    "engines",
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

ENGINES = ("int16", *fallback.ENGINES)


def describe(device: torch.device, to_the_bit: bool) -> str:
    return "int16" + " and AMX" * uses_amx() + f" on {kernels().name}" * to_the_bit


def engines(stacks: Sequence[Tensor], iteration: Iteration) -> list[Engine]:
    found = fallback.engines(stacks, iteration)
    dtypes = [stack.dtype for stack in stacks]
    for n in in_int16(range(len(stacks)), dtypes, lambda n: stacks[n].shape[1:], iteration)[0]:
        found[n] = Engine("int16", plan_of(iteration, *stacks[n].shape[1:]))
    return found


def prepare(slots: Sequence[Slot], settings: Settings) -> None:
    kernels().prepare(slots, settings_row(settings, 0.0), torch.get_num_threads())


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    pairs, dtypes = list(zip(sources, targets, strict=True)), [stack.dtype for stack in sources]
    fast, others = in_int16(pairs, dtypes, lambda pair: pair[0].shape[1:], iteration)
    if fast:
        kernels().polar(*zip(*fast, strict=True), iteration_row(iteration), torch.get_num_threads())
    if others:
        fallback.polar([pair[0] for pair in others], [pair[1] for pair in others], iteration)


def apply(slots: Sequence[Slot], settings: Settings) -> None:
    row = settings_row(settings, float(settings.lr))
    kernels().apply(slots, row, torch.get_num_threads())
    mark_written([slot.param for slot in slots])


def step(slots: Sequence[Slot], settings: Settings) -> None:
    iteration = settings.iteration
    fused: Sequence[Slot] = slots
    staged: Sequence[Slot] = ()
    if settings.stages.polar:
        dtypes = [slot.param.dtype for slot in slots]
        fused, staged = in_int16(slots, dtypes, lambda slot: slot.layout.largest_shape, iteration)
    if fused:
        row = settings_row(settings, float(settings.lr))
        mark_written([slot.param for slot in fused])
        kernels().step(fused, row, iteration_row(iteration), torch.get_num_threads())
    if staged:
        step_in_stages(sys.modules[__name__], staged, settings)


def adamw_step(slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
    mark_written([slot.param for slot in slots])
    kernels().adamw_step(slots, (float(settings.lr), *settings[1:]), torch.get_num_threads())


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
