"""Routes of every architecture in three libraries, against an oracle that needs no labels."""

import re
import socket
from collections import Counter, defaultdict

import huggingface_hub
import pytest
from torch import nn

from rgkernels.core.layout import matrix_layout
from rgkernels.optim import param_groups
from rgkernels.optim.routing.options import LAYOUT_KEYS
from tests.models import zoo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CONVOLUTIONS = nn.modules.conv._ConvNd
# Where the routes and the oracle disagree, and why.
_NORMALISED_TOKENIZER = "its visual tokenizer's logits go through a norm, as a hidden layer's do"
_READS_LOGITS = "a hidden layer reads a classifier's logits, so the oracle takes it for an end"
MISROUTED = {
    "ovis2": _NORMALISED_TOKENIZER,
    "ovis2_5": _NORMALISED_TOKENIZER,
    "inkling_mm_model": "all its hidden widths follow from the input's, so all look like ends",
    **dict.fromkeys(["pe_video", "pe_video_encoder"], _READS_LOGITS),
    **dict.fromkeys(["pe_audio_video", "pe_audio_video_encoder"], _READS_LOGITS),
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("building a model reached for the network")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def on_the_method(model):
    """The parameters that go to the method. Each must be listed once, with a layout that fits."""
    try:
        groups = param_groups(model, split_heads=True)
    except ValueError as error:
        if "nothing to split" not in str(error):
            raise
        groups = param_groups(model)
    listed = Counter(param for group in groups for param in group["params"])
    assert listed == Counter(param for param in model.parameters() if param.is_floating_point())
    hidden = [group for group in groups if group["use_muon"]]
    for group in hidden:
        for shape in {param.shape for param in group["params"]}:
            matrix_layout(shape, **{key: group[key] for key in LAYOUT_KEYS if key in group})
    return {param for group in hidden for param in group["params"]}


def at_the_ends(model, other):
    """What changes shape with the number of classes, tokens or input channels."""
    shapes = {name: param.shape for name, param in other.named_parameters(remove_duplicate=False)}
    ends = set()
    for name, param in model.named_parameters(remove_duplicate=False):
        shape = shapes.get(name, param.shape)
        # A Linear layer that reads pixels is as hidden as the first layer of an MLP.
        reads_pixels = param.ndim == 2 and 3 * shape[1] == zoo.OTHER_CHANNELS * param.shape[1]
        if shape != param.shape and not reads_pixels:
            ends.add(param)
    return ends


def in_repeated_blocks(model):
    """The weights of wide, dense layers in lists of modules of one class."""
    weights = set()
    for parent in model.modules():
        if isinstance(parent, nn.ModuleList | nn.Sequential):
            kinds = Counter(type(child) for child in parent.children())
            for block in parent.children():
                if kinds[type(block)] > 1 and not type(block).__module__.startswith("torch.nn"):
                    wide = set(filter(is_wide, block.modules())) - open_ends(block)
                    weights |= {layer.weight for layer in wide}
    return weights


def open_ends(block):
    """The last layer of a plain MLP. A list of those may be a head for each decoder layer or each
    mask, which no oracle without labels can know."""
    layers = [module for module in block.modules() if module._parameters]
    if len(layers) < 2 or not all(isinstance(layer, nn.Linear) for layer in layers):
        return set()
    read = {layer.in_features for layer in layers}
    return {layer for layer in layers if layer.out_features not in read}


def is_wide(layer):
    is_dense = isinstance(layer, nn.Linear | CONVOLUTIONS) and "weight" in layer._parameters
    return is_dense and min(layer.weight.shape[:2]) >= 32


def misroutes(model, other):
    hidden, ends = on_the_method(model), at_the_ends(model, other)
    in_blocks = in_repeated_blocks(model) - ends
    ways, faults = defaultdict(set), {}
    for name, param in model.named_parameters():
        place = re.sub(r"(?<=\.)\d+(?=\..*\.)", "*", name)
        ways[place, param.shape].add(param in hidden)
        if param in ends and param in hidden:
            faults[place] = "an end of the model goes to the method"
        elif param in in_blocks and param not in hidden:
            faults[place] = "a block's matrix goes to AdamW"
        elif len(ways[place, param.shape]) > 1:
            faults[place] = "repeated blocks go both ways"
    return faults


def built(build, other):
    try:
        return build(other)
    except Exception:  # a default config that is incomplete, or a library that is not installed
        return None


def test_at_most_one_architecture_in_a_hundred_is_misrouted_and_each_for_a_known_reason():
    libraries = {
        "transformers": zoo.transformers_architectures(),
        "timm": zoo.timm_architectures(),
        "torchvision": zoo.torchvision_architectures(),
    }
    wrong, total = defaultdict(dict), 0
    for library, architectures in libraries.items():
        swept = Counter()
        for architecture, builders in architectures.items():
            for name, build in builders.items():
                if (model := built(build, other=False)) is not None:
                    swept[architecture] += 1
                    if faults := misroutes(model, built(build, other=True) or model):
                        wrong[architecture][name] = faults
        print(f"{library}: {len(swept)} of {len(architectures)} built, as {swept.total()} models")
        assert len(swept) >= 0.9 * len(architectures)
        total += len(swept)
    print(f"{len(wrong)} of {total} misrouted:", *wrong.items(), sep="\n")
    assert {name: faults for name, faults in wrong.items() if name not in MISROUTED} == {}
    assert len(wrong) <= 0.01 * total
