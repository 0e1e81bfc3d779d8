"""Heads and stems are found from structure, in models that declare nothing."""

import pytest
import torch
from torch import nn

from rgkernels.models.reading import Role, read_model, read_shapes
from tests.models.handwritten import MODELS

# Only a Sequential, which a checkpoint does not record, tells where these end.
NEEDS_MODULES = {"mlp as wide as its output", "mlp that returns to a width", "trunk"}


def built(name):
    build, ends = MODELS[name]
    with torch.device("meta"):
        return build(), set(ends.split())


def ends_of(readings):
    ends = [found for found in readings.values() if found.role in (Role.HEAD, Role.STEM)]
    return {found.name.removesuffix(".weight") for found in ends}


@pytest.mark.parametrize("name", MODELS)
def test_the_ends_are_found(name):
    model, ends = built(name)
    assert ends_of(read_model(model)) == ends


@pytest.mark.parametrize("name", MODELS)
def test_the_order_of_registration_does_not_matter(name):
    model, ends = built(name)
    for module in model.modules():
        if not isinstance(module, nn.Sequential | nn.ModuleList):
            module._modules = dict(reversed(module._modules.items()))
    assert ends_of(read_model(model)) == ends


@pytest.mark.parametrize("name", [name for name in MODELS if name not in NEEDS_MODULES])
def test_a_checkpoint_shows_the_same_ends(name):
    model, ends = built(name)
    shapes = {name: tensor.shape for name, tensor in sorted(model.state_dict().items())}
    assert ends_of(read_shapes(shapes)) == ends
