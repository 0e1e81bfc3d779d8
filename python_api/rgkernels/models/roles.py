"""What a tensor can be in a model."""

from dataclasses import dataclass
from enum import Enum


class Role(Enum):
    HIDDEN = "hidden"  # a matrix, a convolution or a stack of experts between the model's ends
    HEAD = "head"  # it writes an output of the model
    STEM = "stem"  # a convolution that reads an input of the model
    DEPTHWISE = "depthwise"  # a convolution with one filter for each channel
    TABLE = "table"  # embeddings, positions, learned queries
    VECTOR = "vector"  # a bias, a gain or a class token, whatever its shape
    UNKNOWN = "unknown"  # three or more dimensions, and no known division into matrices
    BUFFER = "buffer"  # a checkpoint's tensor that is not trained, such as a causal mask


@dataclass(frozen=True)
class Reading:
    """A tensor's role, and how it divides into matrices."""

    names: tuple[str, ...]  # several if it is tied; none if only its shape was given
    shape: tuple[int, ...]
    role: Role
    stacked: bool = False  # the first dimension counts independent matrices
    transposed: bool = False  # stored as (fan-in, fan-out)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_layer(self) -> bool:
        """Whether it is the weight of a linear map: not a table, a vector or an unknown tensor."""
        return self.role in (Role.HIDDEN, Role.HEAD, Role.STEM, Role.DEPTHWISE)

    @property
    def layout_keys(self) -> dict[str, int]:
        """The group keys that it needs, which are also keywords of `matrix_layout`."""
        keys: dict[str, int] = {"batch_dims": int(self.stacked)} if len(self.shape) == 3 else {}
        return keys | ({"transposed": True} if self.transposed else {})
