"""The GPU kernels: Triton for the polar step, and CUDA for everything around it.

The polar step multiplies in float16. Where more is asked for (float64, a `precision` other than
"auto", or a schedule beyond float16's range), torch's own products do that stage. Where the CUDA
module was not built, torch does the other stages. Every kernel runs behind the guard.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rgkernels.backends import fallback
from rgkernels.backends.cuda import guard, probes, runtime, unguarded
from rgkernels.backends.cuda.guard import Variant
from rgkernels.backends.cuda.schedule import fits_float16
from rgkernels.backends.cuda.tiles import LONGEST_SIDE
from rgkernels.backends.cuda.workspace import Plan
from rgkernels.backends.fallback.geometry import correct_in_stages
from rgkernels.backends.staged import step_in_stages
from rgkernels.core.correction import Correction, Layer
from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import Method, Settings, Slot, Stage
from rgkernels.ops import dispatch

_SIGN_SGD = Method(polar=False, after=Stage.SIGN)


def unavailable(device: torch.device) -> str | None:
    return runtime.unsupported(device) or guard.failure(device)


def prepare(slots: Sequence[Slot], settings: Settings) -> None:
    variants = _slot_variants(probes.prepare, slots, settings)
    _compiled(slots[0].param.device, variants).prepare(slots, settings)


def polar(sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration) -> None:
    fast: tuple[list[Tensor], list[Tensor]] = ([], [])
    precise: tuple[list[Tensor], list[Tensor]] = ([], [])
    for source, target in zip(sources, targets, strict=True):
        inputs, outputs = fast if _in_float16(source, source.shape[1:], iteration) else precise
        inputs.append(source)
        outputs.append(target)
    if fast[0]:
        variants = _polar_variants(unguarded.stack_plans(fast[0], iteration))
        if _is_built():
            variants |= {(probes.normalization, source.dtype) for source in fast[0]}
        _checked(sources[0].device, variants).polar(*fast, iteration)
    if precise[0]:
        fallback.polar(*precise, iteration)


def apply(slots: Sequence[Slot], settings: Settings) -> None:
    variants = _slot_variants(probes.apply, slots, settings)
    _compiled(slots[0].param.device, variants).apply(slots, settings)


def step(slots: Sequence[Slot], settings: Settings) -> None:
    method, iteration = settings[:2]
    fused: list[Slot] = []
    staged: list[Slot] = []
    built = _is_built()
    for slot in slots:
        shape = slot.layout.rows, slot.layout.cols
        fuses = _in_float16(slot.param, shape, iteration) if method.polar else method == _SIGN_SGD
        (fused if built and fuses else staged).append(slot)
    if fused:
        variants = _slot_variants(probes.step, fused, settings)
        if method.polar:
            variants |= _polar_variants(unguarded.slot_plans(fused, iteration))
        _checked(fused[0].param.device, variants).step(fused, settings)
    if staged:
        step_in_stages(sys.modules[__name__], staged, settings)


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


def _in_float16(tensor: Tensor, shape: Sequence[int], iteration: Iteration) -> bool:
    wanted = iteration.precision == "auto" and tensor.dtype is not torch.float64
    return wanted and max(shape) < LONGEST_SIDE and fits_float16(iteration)


def _slot_variants(probe: Any, slots: Sequence[Slot], settings: Settings) -> set[Variant]:
    dtypes = {(slot.param.dtype, slot.grad.dtype, slot.momentum.dtype) for slot in slots}
    return {(probe, settings.method, *each) for each in dtypes}


def _polar_variants(plans: Iterable[Plan]) -> set[Variant]:
    return {(probes.polar, form) for plan in plans for form in plan.forms}


def _is_built() -> bool:
    module = runtime.extension()
    if isinstance(module, str):
        dispatch.warn_once(
            f"rgkernels runs only the polar step on its GPU kernels, because {module}."
        )
    return not isinstance(module, str)


def _compiled(device: torch.device, variants: set[Variant]) -> Any:
    """The ops to call for work that needs the CUDA module."""
    return _checked(device, variants) if _is_built() else fallback


def _checked(device: torch.device, variants: set[Variant]) -> Any:
    """The ops to call: the kernels if `variants` pass the guard, and else the fallback."""
    if guard.passes(device, variants):
        return unguarded
    return dispatch.backend_on(device)  # which now warns, or raises if this back end was forced
