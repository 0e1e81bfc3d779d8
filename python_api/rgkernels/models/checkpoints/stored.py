"""What a file holds, as far as that is known without reading a tensor."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class UnreadableFileError(ValueError):
    """Its message names the file and the cause."""


class StoredTensor(NamedTuple):
    """A tensor that is still in its file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # on the CPU; nothing is kept
    unreadable: str = ""  # why its values are not the layer's true weights
    other_names: tuple[str, ...] = ()  # of a tied weight


class Contents(NamedTuple):
    """The model in one file."""

    tensors: dict[str, StoredTensor]
    step: int | None = None  # of the training run, if the file records it
    passed_over: tuple[str, ...] = ()  # the keys of other models in the file
