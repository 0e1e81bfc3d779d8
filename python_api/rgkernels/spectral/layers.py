"""The matrices that a model's reading gives the spectral code, and their names."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rgkernels.models.reading import Reading, Role, read_model, read_shapes
from rgkernels.ops.checks import has_own_storage

Model = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Index = tuple[int, ...]  # of a matrix in a stack; () is a whole tensor

NO_LAYERS = (
    "no Linear, convolution or attention weight was found (embeddings, and heads tied to them, "
    "are left out)"
)
UNKNOWN_LAYOUT = "its layout is unknown"
_LEFT_OUT = {Role.TABLE: "an embedding or another table", Role.BUFFER: "a buffer"}


class Parameter(NamedTuple):
    """One of a model's tensors. A tied one is listed once."""

    tensor: Tensor
    names: tuple[str, ...]  # as the model gives them; the reading's lack the wrappers' parts
    reading: Reading


def reusable(model: Model) -> nn.Module | dict[str, Tensor]:
    """`model` in a form that can be read more than once."""
    if isinstance(model, nn.Module):
        return model
    pairs = list(model.items() if isinstance(model, Mapping) else model)
    if not all(isinstance(pair, tuple) and isinstance(pair[0], str) for pair in pairs):
        raise TypeError(
            "the layers need names: pass the model itself, or model.named_parameters(), "
            "not model.parameters()"
        )
    return {name: tensor for name, tensor in pairs if isinstance(tensor, Tensor)}


def parameters_of(model: nn.Module | dict[str, Tensor]) -> list[Parameter]:
    """The model's tensors, read as the optimizers read them."""
    names: dict[Any, list[str]] = defaultdict(list)
    if isinstance(model, nn.Module):
        for name, param in model.named_parameters(remove_duplicate=False):
            names[param].append(name)
        return [Parameter(p, tuple(names[p]), reading) for p, reading in read_model(model).items()]
    for name, tensor in model.items():
        if tensor.is_floating_point() or tensor.is_complex() or name.endswith("weight"):
            names[_memory_of(tensor)].append(name)
    readings = read_tied({tuple(tied): model[tied[0]].shape for tied in names.values()})
    return [Parameter(model[name], reading.names, reading) for name, reading in readings.items()]


def read_tied(shapes: Mapping[tuple[str, ...], Sequence[int]]) -> dict[str, Reading]:
    """The reading of each tensor, under the first of its names. It is a table if any name is."""
    each = read_shapes({name: shape for names, shape in shapes.items() for name in names})
    readings = {}
    for names in shapes:
        decisive = next((name for name in names if each[name].role is Role.TABLE), names[0])
        readings[names[0]] = replace(each[decisive], names=names)
    return readings


def _memory_of(tensor: Tensor) -> Any:
    """What tied weights share in a state dict, where each is a tensor of its own."""
    if tensor.layout != torch.strided or not has_own_storage(tensor) or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def has_rows(reading: Reading) -> bool:
    """Whether an analysis lists it. A tensor of unknown layout gets a row that says so."""
    return reading.is_layer or reading.role is Role.UNKNOWN


def left_out(readings: Mapping[str, Reading]) -> dict[str, str]:
    """What each matrix that has no row is instead."""
    return {
        name: _LEFT_OUT[reading.role]
        for name, reading in readings.items()
        if reading.role in _LEFT_OUT and len(reading.shape) > 1
    }


def matrix_indices(reading: Reading, batch_dims: int | None = None) -> list[Index]:
    """The tensor's matrices, or none if its layout is unknown. `batch_dims` overrules the reading.

    Transposition needs no care, since it changes neither a spectrum nor its correction.
    """
    if batch_dims is None or batch_dims > len(reading.shape) - 2:
        if reading.role is Role.UNKNOWN:
            return []
        batch_dims = int(reading.stacked)
    return list(product(*map(range, reading.shape[:batch_dims])))


def matrix_name(name: str, index: Sequence[int]) -> str:
    """As in `experts.down_proj[3]`."""
    return f"{name}{list(index)}" if index else name
