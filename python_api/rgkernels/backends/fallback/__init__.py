"""Every op in plain torch: it runs on any device, and is what the kernels are tested against."""

import sys
from collections.abc import Sequence

import torch

from rgkernels.backends.fallback.adamw import adamw_step
from rgkernels.backends.fallback.engine_rule import ENGINES, describe, engines
from rgkernels.backends.fallback.geometry import (
    trace_log_correct,
    trace_log_normals,
    trace_log_project,
)
from rgkernels.backends.fallback.polar import polar
from rgkernels.backends.fallback.signs import (
    add_signs,
    ef21_update,
    pack_signs,
    unpack_signs,
    vote_signs,
)
from rgkernels.backends.fallback.stages import apply, prepare
from rgkernels.backends.staged import step_in_stages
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


def unavailable(device: torch.device) -> None:
    return None


def step(slots: Sequence[Slot], settings: Settings) -> None:
    step_in_stages(sys.modules[__name__], slots, settings)
