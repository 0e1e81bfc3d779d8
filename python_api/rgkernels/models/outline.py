"""A model's tensors and modules as plain data, from which its structure is worked out."""

import math
from dataclasses import dataclass, field

from rgkernels.models import names
from rgkernels.models.names import Path
from rgkernels.models.roles import Role


@dataclass(eq=False)
class Weight:
    """One use of a tensor. It starts with the role that it has when looked at alone."""

    name: str
    path: Path  # of its layer; a bare parameter is a layer of its own
    shape: tuple[int, ...]
    role: Role
    adapter: bool = False
    convolution: bool = False
    stacked: bool = False
    transposed: bool = False
    bare: bool = False  # a matrix in no known layer, so either side may be its fan-out
    groups: int = 1  # of a convolution
    gates: int = 0  # of a recurrent layer, whose rows are that many times its width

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
        return self.shape[self.stacked + self.transposed] // max(self.gates, 1)


@dataclass
class Outline:
    """All but the weights are known only where the modules are at hand."""

    weights: list[Weight]
    classes: dict[Path, str] = field(default_factory=dict)
    sequences: dict[Path, list[str]] = field(default_factory=dict)  # each Sequential's children
    declared_heads: set[Path] = field(default_factory=set)
    output_sizes: set[int] = field(default_factory=set)  # numbers of classes or tokens


def is_vector_shaped(shape: tuple[int, ...]) -> bool:
    return len(shape) < 2 or max(shape) == math.prod(shape)


def read_bare(weight: Weight, attribute: str, holds_experts: bool) -> None:
    """Settle what a parameter is that belongs to no known kind of layer."""
    shape = weight.shape
    if names.VECTOR.search(attribute) or is_vector_shaped(shape):
        weight.role = Role.VECTOR
    elif names.TABLE.search(attribute) or (len(shape) > 2 and shape[0] == 1):  # added to a batch
        weight.role = Role.TABLE
    elif len(shape) == 2:
        weight.bare = not weight.transposed
    elif len(shape) == 3 and holds_experts:
        weight.stacked = True
    else:
        weight.role = Role.UNKNOWN
