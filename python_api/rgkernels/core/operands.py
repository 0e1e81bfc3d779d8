"""What a step works on and with: the vocabulary that the ops and the back ends share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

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

ROUNDED = frozenset({torch.bfloat16, torch.float16})  # stochastically, so they count their steps
SECOND_MOMENT = "second_momentum_buffer"  # NorMuon's key in the state


class Stage(IntEnum):
    """What happens to the direction Y just before or just after polar."""

    NONE = 0
    SIGN = 1  # sign(Y)
    EF21 = 2  # E, after E <- E + mean|Y - E| sign(Y - E)
    NEURONS = 3  # NorMuon: equal row norms before polar, equal running RMS after it


class Stages(NamedTuple):
    """The fused stages that a method switches on: D = after(polar(before(M)))."""

    before: Stage = Stage.NONE
    polar: bool = True
    after: Stage = Stage.NONE
    downlink: bool = False  # D moves an exact model X; then W <- W + C(X - W)


# The combinations that every back end and every strategy among ranks implements.
FUSED = frozenset(
    {
        Stages(),
        Stages(polar=False, after=Stage.SIGN),
        Stages(after=Stage.SIGN),
        Stages(before=Stage.SIGN),
        Stages(before=Stage.SIGN, after=Stage.SIGN),
        Stages(after=Stage.EF21),
        Stages(before=Stage.EF21),
        Stages(before=Stage.EF21, downlink=True),
        Stages(after=Stage.NEURONS),
        Stages(before=Stage.NEURONS, after=Stage.NEURONS),
    }
)

# From a stack of M, and the state of those matrices, to their D.
Direction = Callable[[Tensor, dict[str, Tensor]], Tensor]


class Settings(NamedTuple):
    """The hyperparameters of one step. csrc/common/binding.h reads them in this order."""

    stages: Stages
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
    direction: Direction | None = None  # in place of the stages; the ops call it, and no back end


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
    buffers: dict[str, Tensor] | None = None  # the state of `Settings.direction`

    def mapped(self, function: Callable[[Tensor], Tensor], **changes: Any) -> "Slot":
        """This slot with `function` of each tensor that has the parameter's shape."""
        tensors = {
            name: function(t) for name in _FULL_SIZE if (t := getattr(self, name)) is not None
        }
        buffers = self.buffers and {key: function(t) for key, t in self.buffers.items()}
        return replace(self, **{**tensors, "buffers": buffers, **changes})

    def written(self) -> list[Tensor]:
        """The tensors that a step changes, apart from the count."""
        fixed = self.param, self.momentum, self.estimator, self.residual, self.second_moment
        return [*(t for t in fixed if t is not None), *(self.buffers or {}).values()]

    def members(self, start: int, stop: int) -> "Slot":
        """Some matrices of a stack, whose first dimension holds whole ones."""
        layout, length = self.layout, len(self.param)
        batch = layout.batch // length
        return self.mapped(
            lambda tensor: tensor[start:stop],
            layout=replace(layout, batch=batch * (stop - start)),
            origin=self.origin + start * batch * layout.rows * layout.cols,
            second_moment=None
            if self.second_moment is None
            else self.second_moment[start * batch : stop * batch],
        )


_FULL_SIZE = ("param", "grad", "momentum", "estimator", "residual")


class SlotError(RuntimeError):
    """A fault of the optimizer's parameter number `index`, which the optimizer can name."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def present(tensor: Tensor | None) -> Tensor:
    """A slot's optional tensor, which the method in hand needs."""
    if tensor is None:
        raise ValueError("the slot lacks a tensor that this method needs")
    return tensor


def direction_stacks(slots: Sequence[Slot]) -> list[Tensor]:
    """Views of the slots' directions, a stack for each part of each."""
    return [part for slot in slots for part in slot.layout.parts(present(slot.direction))]
