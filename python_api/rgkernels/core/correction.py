"""What a trace-log correction works on and with: the vocabulary of its op and its back ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from rgkernels.core.buckets import in_buckets

MODES = ("tangent", "one_sided", "tracking")  # in the order of `Mode` in csrc/common/trace_log.h
NORMALIZATIONS = ("raw", "weightwatcher")
DEFAULT_RIDGE = 1e-6
VANISHING = 1e-12  # a normal with no more than this squared norm has no direction


class Correction(NamedTuple):
    """The hyperparameters of a correction."""

    mode: str = "one_sided"
    normalization: str = "weightwatcher"
    gamma: float = 0.1
    correction_scale: float = 1.0
    max_correction_ratio: float = 0.25  # infinite for no cap
    ridge_relative: float = DEFAULT_RIDGE

    def checked(self) -> "Correction":
        """This rule in plain floats, or an error that names the bad value."""
        for name, choices in (("mode", MODES), ("normalization", NORMALIZATIONS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        for name, allowed, holds in (
            ("gamma", "from 0 to 1", lambda x: 0 <= x <= 1),
            ("correction_scale", "finite and >= 0", lambda x: 0 <= x < math.inf),
            ("max_correction_ratio", "> 0, or None", lambda x: x > 0),
            ("ridge_relative", ">= 0 and < 1", lambda x: 0 <= x < 1),
        ):
            value = getattr(self, name)
            if not (isinstance(value, Real) and holds(value)):
                raise ValueError(f"{name} must be {allowed}, not {value!r}")
        return Correction(self.mode, self.normalization, *map(float, self[2:]))

    @property
    def packed(self) -> tuple[Any, ...]:
        """This rule as `read_rule` in csrc/common/trace_log_binding.h takes it."""
        return (MODES.index(self.mode), self.normalization == "weightwatcher", *self[2:])


class Record(NamedTuple):
    """What a correction saw and did. A back end writes these as float64, in this order."""

    # The geometry, written with the normal G.
    coordinate: float  # T
    smallest: float  # of the retained singular values, before the floor
    largest: float
    # The projection.
    drift: float  # <G, dW>
    normal_sq: float  # |G|^2
    radial: float  # <G, W>
    step_sq: float  # |dW|^2
    coefficient: float  # k
    factor: float  # the parameter gained this times G; 0 if it was left untouched
    capped: float  # 0 or 1


GEOMETRY = slice(0, 3)
PROJECTION = slice(3, len(Record._fields))


@dataclass(slots=True)
class Layer:
    """One weight's tensors. Back ends get contiguous matrices, as stored, on one device."""

    before: Tensor  # W
    rank: int
    param: Tensor | None = None  # W + dW, in W's dtype; it gains the correction
    key: int = 0  # of the random bits that round a 16-bit parameter; entry i takes position i
    normal: Tensor | None = None  # G, in W's compute dtype
    record: Tensor | None = None  # a `Record`


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A convolution is one matrix, with a row for each entry of its first dimension."""
    return shape[0], math.prod(shape[1:])


def check_rank(rank: int, shape: Sequence[int], name: str) -> int:
    if len(shape) < 2:
        raise ValueError(f"{name} must be a matrix or a convolution, not of shape {tuple(shape)}")
    most = min(matrix_shape(shape))
    if isinstance(rank, bool) or not isinstance(rank, Integral) or not 1 <= rank <= most:
        raise ValueError(
            f"{name}, of shape {tuple(shape)}, needs an integer rank from 1 to {most}, not {rank!r}"
        )
    return int(rank)


def buckets(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Runs of `layers` whose normals or copies fit in a bounded workspace."""
    return in_buckets(layers, lambda layer: layer.before.numel(), 1 << 24)
