"""Every architecture of transformers, timm and torchvision, built without weights.

A builder takes `other`: if true, it builds the same model for another number of classes, tokens
and input channels.
"""

import inspect
import re
from collections import defaultdict
from functools import partial

import timm
import torch
import torchvision
import transformers
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

OTHER_CLASSES = 1013
OTHER_CHANNELS = 7
_DEPTH = 4
_DEPTH_KEYS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "depth")


class _NoInitialisation(TorchFunctionMode):
    """Drawing random numbers on the meta device takes most of the time of a build."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name.endswith(("uniform_", "normal_", "erfinv_", "clamp_", "fill_", "zero_")):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **(kwargs or {}))


def hollow(build):
    try:
        with torch.device("meta"), _NoInitialisation():
            return build()
    except (RuntimeError, NotImplementedError):  # it computes its widths with tensors
        with init_empty_weights(), _NoInitialisation():
            return build()


def _configs(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _configs(value)


def _transformer(class_name, other):
    kind = getattr(transformers, class_name)

    def build(shallow):
        config = kind.config_class()
        for part in _configs(config):
            settings = vars(part)
            for key in _DEPTH_KEYS if shallow else ():
                key = part.attribute_map.get(key, key)
                if isinstance(settings.get(key), int):
                    settings[key] = min(settings[key], _DEPTH)
            if other:
                part.num_labels = OTHER_CLASSES
                if isinstance(settings.get("vocab_size"), int):
                    settings["vocab_size"] += OTHER_CLASSES
                if settings.get("num_channels") == 3:
                    settings["num_channels"] = OTHER_CHANNELS
        return hollow(lambda: kind(config))

    try:
        return build(shallow=True)
    except (IndexError, TypeError, ValueError):  # another setting depends on the depth
        return build(shallow=False)


def _timm(name, other):
    sizes = {"num_classes": OTHER_CLASSES, "in_chans": OTHER_CHANNELS} if other else {}
    return hollow(lambda: timm.create_model(name, **{"num_classes": 1000, **sizes}))


def _torchvision(name, other):
    accepted = inspect.signature(torchvision.models.get_model_builder(name)).parameters
    arguments = {"weights_backbone": None} if "weights_backbone" in accepted else {}
    if other:
        arguments["num_classes"] = OTHER_CLASSES
    return hollow(lambda: torchvision.models.get_model(name, **arguments))


def transformers_architectures():
    """{model type: {class name: builder}}, for the bare model and for each of its tasks."""
    classes = defaultdict(dict)
    for title, mapping in vars(modeling_auto).items():
        if title.startswith("MODEL_") and title.endswith("_NAMES"):
            for model_type, names in mapping.items():
                for name in [names] if isinstance(names, str) else names:
                    classes[model_type][name] = partial(_transformer, name)
    return classes


def timm_architectures():
    """The first model of each family, such as `seresnext`, in each of timm's modules."""
    families = {}
    for module in timm.list_modules():
        for name in timm.list_models(module=module):
            families.setdefault((module, re.match(r"[a-z]*", name)[0]), name)
    return {name: {name: partial(_timm, name)} for name in families.values()}


def torchvision_architectures():
    families = {}
    for name in torchvision.models.list_models(exclude="quantized*"):
        families.setdefault(re.match(r"[a-z]*(_v\d)?", name)[0], name)
    return {name: {name: partial(_torchvision, name)} for name in families.values()}
