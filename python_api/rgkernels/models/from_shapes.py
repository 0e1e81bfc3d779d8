"""The outline of a model of which only the names and shapes are known."""

import re
from collections.abc import Mapping

from rgkernels.models import names
from rgkernels.models.outline import Outline, Weight, is_vector_shaped, read_bare
from rgkernels.models.roles import Role

Shape = tuple[int, ...]

_LONGEST_KERNEL = 11  # of a nameless Conv1d; a longer last dimension is a matrix's side
_RECURRENT = re.compile(r"weight_(ih|hh)(.*)")


def outline_of(shapes: Mapping[str, Shape]) -> Outline:
    places = {name: names.locate(name) for name in shapes}
    by_path = {place.path: shapes[name] for name, place in places.items() if not place.adapter}
    weights = [_weight(name, places[name], shape, by_path) for name, shape in shapes.items()]
    _mark_transposed(weights, by_path)
    _mark_depthwise(weights)
    return Outline(weights)


def role_by_shape(shape: Shape) -> Role:
    """The role of a tensor that has no name."""
    if len(shape) < 2 or (len(shape) > 2 and is_vector_shaped(shape)):
        return Role.VECTOR
    if len(shape) == 2:
        return Role.HIDDEN
    if shape[0] == 1:  # shaped to be added to a batch
        return Role.TABLE
    kernel = shape[2:]
    is_square = len(kernel) > 1 and (kernel[-1] == kernel[-2] or 1 in kernel)
    is_kernel = len(kernel) <= 3 and (is_square or max(kernel) <= _LONGEST_KERNEL)
    return Role.HIDDEN if is_kernel else Role.UNKNOWN


def _weight(
    name: str, place: names.Place, shape: Shape, by_path: dict[names.Path, Shape]
) -> Weight:
    layer, is_layer = place.path, place.attribute == "weight"
    word = names.last_word(layer) if is_layer else place.attribute
    weight = Weight(name, layer, shape, Role.HIDDEN, place.adapter)
    is_gain = name.endswith(names.WEIGHT_NORM_GAIN) and is_vector_shaped(shape)
    if not is_layer and (names.BUFFER.search(word) or _is_causal_mask(word, shape)):
        weight.role = Role.BUFFER
    elif len(shape) < 2 or is_gain:
        weight.role = Role.VECTOR
    elif is_layer:
        _read_layer(weight, word, bias=by_path.get((*layer, "bias")))
    elif len(shape) == 2 and (recurrent := _RECURRENT.fullmatch(word)):
        loop = by_path.get((*layer[:-1], f"weight_hh{recurrent[2]}")) or shape
        weight.gates = max(shape[0] // max(loop[-1], 1), 1)
    else:
        read_bare(weight, word, holds_experts=names.EXPERTS.search(name) is not None)
    return weight


def _read_layer(weight: Weight, word: str, bias: Shape | None) -> None:
    shape = weight.shape
    if bias == shape:  # a norm over several dimensions
        weight.role = Role.VECTOR
    elif len(shape) == 2:
        if bias is None and names.TABLE_MODULE.search(word):
            weight.role = Role.TABLE
    elif len(shape) == 3 and shape[2] > _LONGEST_KERNEL and _are_experts(weight):
        weight.stacked = True
    else:
        weight.convolution = True


def _are_experts(weight: Weight) -> bool:
    """They are named so, or are a few matrices that are each too large for a Conv1d's filter."""
    count, *sides = weight.shape
    return names.EXPERTS.search(weight.name) is not None or min(sides) >= 64 * count


def _is_causal_mask(word: str, shape: Shape) -> bool:
    """GPT-2 and its descendants call theirs `bias`."""
    return word == "bias" and len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 1


def _mark_transposed(weights: list[Weight], by_path: dict[names.Path, Shape]) -> None:
    """A bias is as long as its weight's fan-out. A square matrix follows the layers beside it."""
    parents = set()
    for weight in weights:
        bias = by_path.get((*weight.path, "bias"))
        if weight.role is Role.HIDDEN and not weight.adapter and bias != weight.shape[:1]:
            weight.transposed = bias == weight.shape[1:2]
            if weight.transposed and len(weight.shape) == 2:
                parents.add(weight.path[:-1])
    for weight in weights:
        bias = by_path.get((*weight.path, "bias"), ())
        if weight.path[:-1] in parents and bias and weight.shape == (*bias, *bias):
            weight.transposed = True


def _mark_depthwise(weights: list[Weight]) -> None:
    """A kernel that reads one channel is depthwise, unless it is the only one: that is a stem."""
    single = [w for w in weights if w.convolution and w.fan_in == 1 < w.fan_out and not w.adapter]
    for weight in single if len(single) > 1 else ():
        weight.role, weight.groups = Role.DEPTHWISE, weight.shape[0]
