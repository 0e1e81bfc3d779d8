"""One reading of a model: which tensors are hidden matrices, heads, tables or stacks.

The more is known, the better it is: modules, or names and shapes, or a shape alone. It never
looks at a tensor's values, so it works on the meta device and on DTensors.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from rgkernels.models import from_modules, from_shapes
from rgkernels.models.ends import end_roles
from rgkernels.models.outline import Outline, Weight
from rgkernels.models.roles import Reading, Role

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
    return {param: _reading(weights) for param, weights in uses.items()}


def read_shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, Reading]:
    """The same from names and shapes, such as a checkpoint's, under the names as given."""
    outline = from_shapes.outline_of({name: tuple(shape) for name, shape in shapes.items()})
    _settle_roles(outline)
    return {weight.name: _reading([weight]) for weight in outline.weights}


def read_shape(shape: Sequence[int]) -> Reading:
    """A tensor with no name: any matrix or convolution's weight counts as hidden."""
    return Reading((), tuple(shape), from_shapes.role_by_shape(tuple(shape)))


def _settle_roles(outline: Outline) -> None:
    """Mark the ends of the model, and give each adapter the role of the layer that it adapts."""
    roles = end_roles(outline)
    roles |= {w.path: w.role for w in outline.weights if w.role in (Role.TABLE, Role.DEPTHWISE)}
    for weight in outline.weights:
        if weight.role in (Role.HIDDEN, Role.DEPTHWISE):
            weight.role = roles.get(weight.path, weight.role)


def _reading(uses: list[Weight]) -> Reading:
    """A tied weight is a table if any use is, and hidden only if all are."""
    use = min(uses, key=lambda use: (use.role is not Role.TABLE, use.role is Role.HIDDEN))
    names = tuple(dict.fromkeys(use.name for use in uses))
    return Reading(names, use.shape, use.role, use.stacked, use.transposed)
