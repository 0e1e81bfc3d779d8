"""Slots and settings for testing the stages below the optimizers."""

from dataclasses import fields, replace

import torch

from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, make_iteration
from rgkernels.core.layout import matrix_layout
from rgkernels.core.operands import COMPUTE_DTYPE, Settings, Slot, Stage, Stages

METHODS = {
    "Muon": Stages(),
    "SignSGD": Stages(polar=False, after=Stage.SIGN),
    "MuonSign": Stages(before=Stage.SIGN, after=Stage.SIGN),
    "EF21SignMuon": Stages(after=Stage.EF21),
    "EF21MuonSign": Stages(before=Stage.EF21, downlink=True),
    "NorMuon": Stages(before=Stage.NEURONS, after=Stage.NEURONS),
}


def make_settings(method, **options):
    iteration = make_iteration(DEFAULT_COEFFICIENTS, 5, 1e-7, "auto")
    defaults = {"weight_decay": 0.25, "momentum": 0.75, "nesterov": True, "beta2": 0.9, "seed": 7}
    return Settings(method, iteration, 0.125, **defaults | options)


def dyadic(shape, dtype):
    """Multiples of 1/16, some of them zero. Dyadic settings then round nothing, so that every
    back end takes the signs of identical numbers."""
    return (torch.randn(shape) * 16).round().div(16).clamp(-4, 4).to(dtype)


def make_slot(shape, method, dtype=torch.float32, index=0, **keys):
    layout = matrix_layout(shape, lambda m, n: 2.0 if m > n else 1.0, **keys)
    wide = COMPUTE_DTYPE[dtype]
    narrow = dtype if dtype == torch.bfloat16 else wide
    slot = Slot(layout, index, dyadic(shape, dtype), dyadic(shape, dtype), dyadic(shape, narrow))
    slot.direction = dyadic(shape, wide)
    if Stage.EF21 in (method.before, method.after):
        slot.estimator = dyadic(shape, wide)
    if method.downlink:
        slot.residual = dyadic(shape, wide)
    if method.after == Stage.NEURONS:
        slot.second_moment = torch.rand(layout.batch, sum(layout.neurons), dtype=wide)
    if dtype != wide:
        slot.step = torch.tensor(3)
    return slot


def tensors_of(slot):
    values = {field.name: getattr(slot, field.name) for field in fields(slot)}
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def copy_slot(slot, device="cpu", dtype=None):
    copies = {
        name: tensor.to(device, None if name == "step" else dtype, copy=True)
        for name, tensor in tensors_of(slot).items()
    }
    return replace(slot, **copies)
