"""The GPU kernels: Triton for the polar step, and CUDA for everything around it.

The polar step multiplies in float16, on Triton or on the library engine. Where more is asked for,
or a schedule leaves float16's range, the fallback does that stage. Where the CUDA module cannot
run, torch does the other stages. Every kernel runs behind the guard.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rgkernels.backends import Engine, fallback
from rgkernels.backends.cuda import guard, probes, runtime, unguarded
from rgkernels.backends.cuda.engine_rule import Policy
from rgkernels.backends.cuda.guard import MODULE, TRITON, Variant
from rgkernels.backends.cuda.iterate import polar_without_module
from rgkernels.backends.cuda.workspace import Placement, pieces_of, place_slots, place_stacks
from rgkernels.backends.fallback.geometry import correct_in_stages
from rgkernels.backends.float16 import fits_float16
from rgkernels.backends.staged import step_in_stages
from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.correction import Correction, Layer
from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import Settings, Slot, Stage, Stages
from rgkernels.core.overrides import overrides, warn_once

ENGINES = ("triton", *fallback.ENGINES)
_SIGN_SGD = Stages(polar=False, after=Stage.SIGN)


def unavailable(device: torch.device) -> str | None:
    return runtime.unsupported(device)


def why_no_triton(device: torch.device) -> str | None:
    if not runtime.has_triton():
        return "Triton is not installed"
    if not (runtime.shipped_table(device) or overrides().table_for(device)):
        return "it has no tilings for compute capability {}.{}".format(*runtime.capability(device))
    return guard.failure(device, TRITON)


def why_no_module(device: torch.device) -> str | None:
    module = runtime.extension()
    return module if isinstance(module, str) else guard.failure(device, MODULE)


def describe(device: torch.device, to_the_bit: bool) -> str:
    table = runtime.shipped_table(device)
    triton = (
        "no Triton" if why_no_triton(device) else f"Triton with the table {table and table.digest}"
    )
    return f"{triton}, and {'no' if why_no_module(device) else 'the'} CUDA module"


def engines(stacks: Sequence[Tensor], iteration: Iteration) -> list[Engine]:
    device, found = stacks[0].device, fallback.engines(stacks, iteration)
    narrows = _float16_rule(device, iteration)
    numbers = [n for n, stack in enumerate(stacks) if narrows(stack, *stack.shape[1:])]
    for placement in place_stacks([stacks[n] for n in numbers], _policy(device, iteration)):
        for number in (numbers[piece.item] for piece in placement.pieces):
            _, rows, cols = stacks[number].shape
            found[number] = placement.of_shape[rows, cols].engine
    return found


def prepare(slots: Sequence[Slot], settings: Settings) -> None:
    variants = _slot_variants(probes.prepare, slots, settings)
    _compiled(slots[0].param.device, variants).prepare(slots, settings)


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    device = sources[0].device
    narrows = _float16_rule(device, iteration)
    fast: tuple[list[Tensor], list[Tensor]] = ([], [])
    others: tuple[list[Tensor], list[Tensor]] = ([], [])
    for source, target in zip(sources, targets, strict=True):
        inputs, outputs = fast if narrows(source, *source.shape[1:]) else others
        inputs.append(source)
        outputs.append(target)
    if fast[0]:
        placements = _trusted(partial(place_stacks, fast[0]), device, iteration)
        if _module_runs(device, {(probes.normalization, source.dtype) for source in fast[0]}):
            unguarded.polar(*fast, placements)
        else:
            for each in placements:
                polar_without_module(pieces_of(fast[0], each), pieces_of(fast[1], each), each)
    if others[0]:
        fallback.polar(*others, iteration)


def apply(slots: Sequence[Slot], settings: Settings) -> None:
    variants = _slot_variants(probes.apply, slots, settings)
    _compiled(slots[0].param.device, variants).apply(slots, settings)


def step(slots: Sequence[Slot], settings: Settings) -> None:
    stages, iteration = settings[:2]
    device = slots[0].param.device
    narrows = _float16_rule(device, iteration)
    fused: list[Slot] = []
    staged: list[Slot] = []
    for slot in slots:
        fuses = (
            narrows(slot.param, *slot.layout.largest_shape) if stages.polar else stages == _SIGN_SGD
        )
        (fused if fuses else staged).append(slot)
    if fused:
        placements = (
            _trusted(partial(place_slots, fused), device, iteration) if stages.polar else []
        )
        if _module_runs(device, _slot_variants(probes.step, fused, settings)):
            unguarded.step(fused, settings, placements)
        else:
            staged += fused
    if staged:
        step_in_stages(sys.modules[__name__], staged, settings)


def adamw_step(slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
    variants = {(probes.adamw_step, slot.param.dtype) for slot in slots}
    _compiled(slots[0].param.device, variants).adamw_step(slots, settings)


def ef21_update(estimators: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    pairs = zip(estimators, targets, strict=True)
    variants = {(probes.ef21_update, estimator.dtype, target.dtype) for estimator, target in pairs}
    _compiled(targets[0].device, variants).ef21_update(estimators, targets)


def pack_signs(
    sources: Sequence[Tensor],
    bits: Sequence[Tensor],
    scales: Sequence[Tensor],
    keys: Sequence[int],
) -> None:
    variants = {(probes.signs, source.dtype) for source in sources}
    _compiled(bits[0].device, variants).pack_signs(sources, bits, scales, keys)


def unpack_signs(
    bits: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    variants = {(probes.signs, target.dtype) for target in targets}
    _compiled(bits[0].device, variants).unpack_signs(bits, scales, targets)


def vote_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], bits: Sequence[Tensor], keys: Sequence[int]
) -> None:
    variants = {(probes.tallies, scale.dtype) for scale in scales}
    _compiled(ballots[0].device, variants).vote_signs(ballots, scales, bits, keys)


def add_signs(
    ballots: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    variants = {(probes.tallies, scale.dtype) for scale in scales}
    _compiled(ballots[0].device, variants).add_signs(ballots, scales, targets)


trace_log_normals = fallback.trace_log_normals  # an eigensolver and its products, which torch has


def trace_log_project(layers: Sequence[Layer], rule: Correction) -> None:
    variants = {(probes.trace_log_project, layer.before.dtype) for layer in layers}
    _compiled(layers[0].before.device, variants).trace_log_project(layers, rule)


def trace_log_correct(layers: Sequence[Layer], rule: Correction) -> None:
    correct_in_stages(trace_log_project, layers, rule)


def _float16_rule(device: torch.device, iteration: Iteration) -> Callable[[Tensor, int, int], bool]:
    """Whether a tensor's matrices, given their shape, go through the float16 workspace."""
    asked = overrides()
    wanted = iteration.precision in ("auto", "float16") and fits_float16(iteration)
    overruled = iteration.precision == "auto" and (asked.engine or asked.table)

    def narrows(tensor: Tensor, rows: int, cols: int) -> bool:
        choice = asked.choice(device, rows, cols) if overruled else None
        elsewhere = choice and choice.engine not in ("triton", "float16")
        return wanted and tensor.dtype is not torch.float64 and not elsewhere

    return narrows


def _policy(device: torch.device, iteration: Iteration) -> Policy:
    asked = overrides()
    if iteration.precision != "auto" or asked.engine not in (None, "triton"):
        return Policy(iteration, None)
    if reason := why_no_triton(device):
        if asked.engine or (asked.backend and guard.failure(device, TRITON)):
            raise RuntimeError(f"rgkernels cannot run the Triton engine, because {reason}.")
        warn_once(f"rgkernels takes the polar step on torch's float16 products, because {reason}.")
        return Policy(iteration, None)
    table = asked.table_for(device) or runtime.shipped_table(device)
    return Policy(iteration, table, only_triton=asked.engine == "triton")


def _trusted(
    place: Callable[[Policy], list[Placement]], device: torch.device, iteration: Iteration
) -> list[Placement]:
    """Placements in which Triton takes only families that it has got right, at their real size."""
    policy = _policy(device, iteration)
    placements = place(policy)
    for placement in placements:
        for family, piles in placement.families.items():
            key = family, policy.table, frozenset(pile[3:] for pile in piles)
            if family.choice.engine == "triton" and not guard.has_passed(device, key):
                probe = partial(probes.triton_family, device, family, piles, policy)
                shapes = ", ".join(f"{pile.rows}x{pile.cols}" for pile in piles)
                guard.check_once(device, TRITON, key, probe, shapes)
    return place(_policy(device, iteration)) if guard.failure(device, TRITON) else placements


def _slot_variants(probe: Any, slots: Sequence[Slot], settings: Settings) -> set[Variant]:
    dtypes = {
        (slot.param.dtype, slot.grad.dtype, getattr(slot.momentum, "dtype", None)) for slot in slots
    }
    return {(probe, settings.stages, settings.moves, *each) for each in dtypes}


def _module_runs(device: torch.device, variants: set[Variant]) -> bool:
    if not isinstance(runtime.extension(), str):
        if guard.module_passes(device, variants):
            return True
        if overrides().backend:
            raise RuntimeError(f"The 'cuda' back end was requested, but {why_no_module(device)}.")
    warn_once(f"rgkernels runs all but the polar step on torch, because {why_no_module(device)}.")
    return False


def _compiled(device: torch.device, variants: set[Variant]) -> Any:
    """The ops to call: the CUDA module's if `variants` pass the guard, and else the fallback."""
    return unguarded if _module_runs(device, variants) else fallback
