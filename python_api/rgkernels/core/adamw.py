"""What AdamW's step works on and with."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class AdamWSettings(NamedTuple):
    """The hyperparameters of one step. csrc/common/adamw_binding.h reads them in this order."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool = False
    seed: int = 0


@dataclass(slots=True)
class AdamWSlot:
    """One parameter's tensors. Back ends get those of 16-bit parameters, laid out alike."""

    index: int  # the parameter's place in its optimizer, which keys its random bits
    param: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    step: Tensor  # a float32 count, as torch keeps it
    peak: Tensor | None = None  # the largest `square` so far, with amsgrad
    dense: bool = False  # its tensors fill their memory, all in the same order
    origin: int = 0  # the position of the first entry, where `param` is a shard

    @property
    def size(self) -> int:
        return self.param.numel()
