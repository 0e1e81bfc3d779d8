"""One reading of a model: which tensors are hidden matrices, heads, tables or stacks.

The more is known, the better it is: modules, or names and shapes, or a shape alone. It never
looks at a tensor's values, so it works on the meta device and on DTensors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from rgkernels.models import from_modules, from_shapes
from rgkernels.models.heads import HeadFinder, reads_one_hot
from rgkernels.models.outline import Outline, Weight
from rgkernels.models.roles import Reading, Role
from rgkernels.models.stems import find_stems
from rgkernels.models.structure import Structure

__all__ = ["Reading", "Role", "read_model", "read_shape", "read_shapes"]


def read_model(model: nn.Module) -> dict[Tensor, Reading]:
    """Every parameter once, frozen or not, in the order of `model.parameters()`.

    Names lack the parts that DDP, `torch.compile`, FSDP and activation checkpointing add.
    """
    outline, params = from_modules.outline_of(from_modules.unwrapped(model)[0])
    _settle_roles(outline)
    uses = defaultdict(list)
    for param, weight in zip(params, outline.weights, strict=True):
        uses[param].append(weight)
    return {param: _reading(weights, param.shape) for param, weights in uses.items()}


def read_shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, Reading]:
    """The same from names and shapes, such as a checkpoint's, under the names as given."""
    outline = from_shapes.outline_of({name: tuple(shape) for name, shape in shapes.items()})
    _settle_roles(outline)
    return {weight.name: _reading([weight], weight.shape) for weight in outline.weights}


def read_shape(shape: Sequence[int]) -> Reading:
    """A tensor with no name: any matrix or convolution's weight counts as hidden."""
    return Reading((), tuple(shape), from_shapes.role_by_shape(tuple(shape)))


def _settle_roles(outline: Outline) -> None:
    """Mark the ends of the model, and give each adapter the role of the layer that it adapts."""
    for weight in filter(lambda weight: reads_one_hot(weight, outline), outline.weights):
        weight.role = Role.TABLE
    structure = Structure(outline)
    stems = find_stems(structure)
    for head in HeadFinder(structure, stems).heads():
        head.role = Role.HEAD
    for stem in stems:
        stem.role = Role.STEM
    # An adapter's host is the layer at its path, or the only one that the module there wraps.
    hosts = {path: layers[0] for path, layers in structure.under.items() if len(layers) == 1}
    hosts |= {weight.path: weight for weight in structure.layers + structure.tables}
    for weight in outline.weights:
        is_matrix = weight.role not in (Role.VECTOR, Role.UNKNOWN)
        if weight.adapter and is_matrix and weight.path in hosts:
            weight.role = hosts[weight.path].role


def _reading(uses: list[Weight], shape: Sequence[int]) -> Reading:
    """A tied weight is a table if any use is, and hidden only if all are."""
    use = min(uses, key=lambda use: (use.role is not Role.TABLE, use.role is Role.HIDDEN))
    names = tuple(dict.fromkeys(use.name for use in uses))
    return Reading(names, tuple(shape), use.role, use.stacked, use.transposed)
