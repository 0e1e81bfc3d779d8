"""The prepare and apply stages in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rgkernels.backends.fallback.rounding import store_rounded
from rgkernels.backends.fallback.signs import compress_, ef21_update, sign_
from rgkernels.core.operands import COMPUTE_DTYPE, Settings, Slot, Stage, direction_stacks, present
from rgkernels.core.random_bits import stream_key


def prepare(slots: Sequence[Slot], settings: Settings) -> None:
    directions = [present(slot.direction) for slot in slots]
    if slots[0].momentum is None:
        torch._foreach_copy_(directions, [slot.grad for slot in slots])
    else:
        _advance(slots, directions, settings)
    for slot in slots:
        if settings.stages.before == Stage.NEURONS:
            _equilibrate(slot)
        else:
            _compress(slot, settings.stages.before)


def _advance(slots: Sequence[Slot], directions: list[Tensor], settings: Settings) -> None:
    """Advance the momentum, and write M."""
    grads = [slot.grad.to(COMPUTE_DTYPE[slot.grad.dtype]) for slot in slots]
    if settings.coupled and settings.weight_decay:
        grads = [*torch._foreach_add(grads, _exact_models(slots), alpha=settings.weight_decay)]

    stored = [present(slot.momentum) for slot in slots]
    buffers = [momentum.to(COMPUTE_DTYPE[momentum.dtype]) for momentum in stored]
    torch._foreach_lerp_(buffers, grads, 1 - settings.momentum)
    for momentum, buffer in zip(stored, buffers, strict=True):
        if buffer is not momentum:
            momentum.copy_(buffer)
    if not settings.nesterov:
        torch._foreach_copy_(directions, buffers)
    elif directions[0].is_cpu:  # one pass, where a call for each tensor is cheap
        for direction, grad, buffer in zip(directions, grads, buffers, strict=True):
            torch.lerp(grad, buffer, settings.momentum, out=direction)
    else:
        torch._foreach_copy_(directions, grads)
        torch._foreach_lerp_(directions, buffers, settings.momentum)


def apply(slots: Sequence[Slot], settings: Settings) -> None:
    for slot in slots:
        if settings.stages.after == Stage.NEURONS:
            _normalize_neurons(slot, settings)
        else:
            _compress(slot, settings.stages.after)

    directions, parts = [present(slot.direction) for slot in slots], direction_stacks(slots)
    scales = [scale for slot in slots for scale in slot.layout.scales]
    if not settings.moves:
        torch._foreach_mul_(parts, scales)
        torch._foreach_copy_([slot.param for slot in slots], directions)
        return

    # Each direction becomes its displacement: -lr (lambda D + decay W).
    lr = settings.lr
    rate = 1.0 if isinstance(lr, Tensor) else -lr  # a float rides on the passes below
    decayed = _exact_models(slots) if settings.weight_decay and not settings.coupled else []
    if decayed and settings.cautious:
        decayed = [w * (d * w >= 0) for w, d in zip(decayed, directions, strict=True)]
    torch._foreach_mul_(parts, [rate * scale for scale in scales])
    if decayed:
        torch._foreach_add_(directions, decayed, alpha=rate * settings.weight_decay)
    if isinstance(lr, Tensor):
        torch._foreach_mul_(directions, -lr.reshape(()))

    if settings.stages.downlink:
        for slot in slots:
            _downlink(slot, settings.seed)
    else:
        _move(slots, settings.seed)


def _exact_models(slots: Sequence[Slot]) -> list[Tensor]:
    return [slot.param if slot.residual is None else slot.param + slot.residual for slot in slots]


def _compress(slot: Slot, stage: Stage) -> None:
    direction = present(slot.direction)
    if stage == Stage.SIGN:
        sign_(direction)
    elif stage == Stage.EF21:
        estimator = present(slot.estimator)
        ef21_update(slot.layout.parts(estimator), slot.layout.parts(direction))
        direction.copy_(estimator)


def _equilibrate(slot: Slot) -> None:
    """Scale each row of M to the norm |M| / sqrt(rows)."""
    for part in slot.layout.logical_parts(present(slot.direction)):
        peak = part.abs().amax((1, 2), keepdim=True).clamp_(min=1e-30)  # keeps the squares in range
        energies = (part / peak).square_().sum(2, keepdim=True)
        target = energies.mean(1, keepdim=True).sqrt_() * peak
        part.div_((energies.sqrt_() * peak).clamp_(min=1e-6)).mul_(target)


def _normalize_neurons(slot: Slot, settings: Settings) -> None:
    """Divide each neuron by its running RMS, and keep the matrix's norm."""
    layout = slot.layout
    moments = present(slot.second_moment).view(layout.batch, -1).split(layout.neurons, dim=1)
    for part, moment in zip(
        slot.layout.logical_parts(present(slot.direction)), moments, strict=True
    ):
        neurons = part if part.shape[1] >= part.shape[2] else part.mT
        width = neurons.shape[2]
        if settings.renormalize:
            norm = neurons.square().sum((1, 2), keepdim=True).sqrt_()
            neurons *= math.sqrt(width) / norm.clamp_(min=1e-6)
        energy = neurons.square().sum(2)
        moment.lerp_(energy / width, 1 - settings.beta2)
        factor = moment.clamp(min=1e-10).rsqrt_()
        before, after = energy.sum(1, keepdim=True), (energy * factor**2).sum(1, keepdim=True)
        neurons *= (factor * before.sqrt_() / after.sqrt_().clamp_(min=1e-10)).unsqueeze(2)


def _downlink(slot: Slot, seed: int) -> None:
    """Move the exact model by the displacement, and the parameter by C(X - W) toward it."""
    residual, direction = present(slot.residual), present(slot.direction)
    residual += direction
    direction.copy_(residual)
    for part in slot.layout.parts(direction):
        compress_(part)
    before = slot.param.to(residual.dtype, copy=True)
    _move([slot], seed)
    residual += before.sub_(slot.param)


def _move(slots: Sequence[Slot], seed: int) -> None:
    """Add each direction to its parameter."""
    params, moves = [], []
    for slot in slots:
        move = present(slot.direction)
        if move.dtype == slot.param.dtype:
            params.append(slot.param)
            moves.append(move)
        else:
            key = stream_key(seed, slot.index, present(slot.step))
            store_rounded(slot.param, move.add_(slot.param), key, slot.origin)
    if params:
        torch._foreach_add_(params, moves)
