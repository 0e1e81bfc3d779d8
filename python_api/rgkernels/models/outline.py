"""A model's tensors and modules as plain data, from which its structure is worked out."""

import math
from dataclasses import dataclass, field

from rgkernels.models.names import Path
from rgkernels.models.roles import Role


@dataclass(eq=False)
class Weight:
    """One name of a tensor. Its role is the one that it has when looked at alone."""

    name: str
    path: Path  # of its layer; a bare parameter is a layer of its own
    shape: tuple[int, ...]
    role: Role
    adapter: bool = False
    convolution: bool = False
    stacked: bool = False
    transposed: bool = False
    groups: int = 1  # of a convolution
    gates: int = 1  # of a recurrent layer, whose rows are that many times its width

    @property
    def fan_in(self) -> int:
        """The features or channels that it reads."""
        if self.convolution and not self.transposed:
            return self.shape[1] * self.groups
        return self.shape[self.stacked + (not self.transposed)]

    @property
    def fan_out(self) -> int:
        if self.convolution and self.transposed:
            return self.shape[1] * self.groups
        return self.shape[self.stacked + self.transposed] // self.gates


@dataclass
class Outline:
    weights: list[Weight]
    # The children of each module that runs them in order, with or without weights.
    sequences: dict[Path, list[str]] = field(default_factory=dict)
    classes: dict[Path, str] = field(default_factory=dict)
    declared_heads: set[Path] = field(default_factory=set)


def is_vector_shaped(shape: tuple[int, ...]) -> bool:
    return max(shape, default=1) == math.prod(shape) or len(shape) < 2
