"""What a step works on and with: the vocabulary that the ops and the back ends share."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from rgkernels.core.iteration import Iteration
from rgkernels.core.layout import Layout

# For each supported dtype, the dtype of its arithmetic and of its state.
COMPUTE_DTYPE = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}


class Stage(IntEnum):
    """What happens to the direction Y just before or just after polar."""

    NONE = 0
    SIGN = 1  # sign(Y)
    EF21 = 2  # E, after E <- E + mean|Y - E| sign(Y - E)
    NEURONS = 3  # NorMuon: equal row norms before polar, equal running RMS after it


class Method(NamedTuple):
    """The stages that a method switches on: D = after(polar(before(M)))."""

    before: Stage = Stage.NONE
    polar: bool = True
    after: Stage = Stage.NONE
    downlink: bool = False  # D moves an exact model X; then W <- W + C(X - W)


class Settings(NamedTuple):
    """The hyperparameters of one step. csrc/common/binding.h reads them in this order."""

    method: Method
    iteration: Iteration
    lr: float | Tensor
    weight_decay: float = 0.0
    momentum: float = 0.0
    nesterov: bool = False
    coupled: bool = False
    cautious: bool = False
    seed: int = 0
    beta2: float = 0.0
    renormalize: bool = False
    moves: bool = True  # if not, the parameter is overwritten with lambda D


@dataclass(slots=True)
class Slot:
    """One parameter's tensors. Back ends get them contiguous and on one device."""

    layout: Layout
    index: int  # the parameter's place in its optimizer, which keys its random bits
    param: Tensor
    grad: Tensor
    momentum: Tensor | None  # with none, the gradient is M
    estimator: Tensor | None = None  # EF21's E
    residual: Tensor | None = None  # the downlink's X - W
    second_moment: Tensor | None = None  # NorMuon's V, as (batch, sum(layout.neurons))
    step: Tensor | None = None  # an int64 count, which keys the rounding of a 16-bit parameter
    direction: Tensor | None = None  # carries M, then polar(M), between stages that run apart
    origin: int = 0  # the position of the first entry, where `param` is a shard


# The slot's tensors that have the parameter's shape, and which of them a step writes.
FULL_SIZE = ("param", "grad", "momentum", "estimator", "residual")
WRITTEN = ("param", "momentum", "estimator", "residual")


def present(tensor: Tensor | None) -> Tensor:
    """A slot's optional tensor, which the method in hand needs."""
    if tensor is None:
        raise ValueError("the slot lacks a tensor that this method needs")
    return tensor


def direction_stacks(slots: Sequence[Slot]) -> list[Tensor]:
    """Views of the slots' directions, a stack for each part of each."""
    return [part for slot in slots for part in slot.layout.parts(present(slot.direction))]
