"""Which layers are at the ends of a model: its output heads, and the stems that read its input."""

from collections import Counter

from rgkernels.models.names import Path
from rgkernels.models.outline import Outline
from rgkernels.models.roles import Role


def end_roles(outline: Outline) -> dict[Path, Role]:
    layers = [w for w in outline.weights if w.role is Role.HIDDEN and not w.adapter]
    read = Counter(layer.fan_in for layer in layers)
    roles = {}
    for layer in layers:
        in_block = any(part.isdigit() for part in layer.path[:-1])
        if layer.convolution and layer.fan_in <= 3:
            roles[layer.path] = Role.STEM
        elif layer.path in outline.declared_heads or not (in_block or read[layer.fan_out]):
            roles[layer.path] = Role.HEAD
    return roles
