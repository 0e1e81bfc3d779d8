"""Which of a model's parameters go to the method, and which to the auxiliary AdamW."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from rgkernels.optim.hyperparameters import LAYOUT_KEYS, Group

_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED_CONVOLUTIONS)
_LAYERS = (nn.Linear, nn.Bilinear, *_CONVOLUTIONS)
# Layers of `transformers` that store (fan-in, fan-out) and have no attribute that says so.
_TRANSPOSED_CLASSES = ("Conv1D", "Llama4TextExperts")

# What torch.compile, activation checkpointing and FSDP add to the names below them.
_WRAPPER = re.compile(r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
# A parameter inside a parametrization, such as weight_norm, belongs to the layer around it.
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$")
# Tables and biases that are bare parameters have only their names to tell them by.
_TABLE = re.compile(
    r"(^|_)(\w*emb(ed|eds|edding|eddings)?|pos|position(al|s)?|w?pe|tokens?|cls|table|latents?"
    r"|queries|prompts?|codebook|registers?|a_log)(_|\d*$)"
)
_BIAS = re.compile(r"bias(es)?(_|\d*$)")


class _Place(NamedTuple):
    """Where a parameter is registered. A tied one has several places."""

    name: str
    module: nn.Module
    attribute: str


def param_groups(
    model: nn.Module,
    *,
    adamw_lr: float | Tensor = 3e-4,
    adamw_betas: tuple[float, float] = (0.9, 0.95),
    adamw_weight_decay: float = 0.0,
    exclude: Iterable[str] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Group]:
    """Groups for a whole model, so that `Muon(param_groups(model), lr=0.02)` trains all of it.

    Hidden matrices and convolutions go to the method. Embeddings, the output head, the first
    convolution, biases and other vectors go to AdamW. Frozen parameters are left out.

    Args:
        model: the model, which DDP or `torch.compile` may wrap.
        adamw_lr: the learning rate of the AdamW groups.
        adamw_betas: their betas.
        adamw_weight_decay: the decay of the matrices among them. Vectors are not decayed.
        exclude: glob patterns of more names to send to AdamW.
        options: group keys for the names that match each glob pattern, as in
            `{"*.qkv.weight": {"split": 3}}`. Where patterns overlap, the later one wins.

    Returns:
        The method's groups, then AdamW's for matrices, then AdamW's for vectors. None is empty.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes the model itself, not a {type(model).__name__}")
    model, prefix = _unwrapped(model)
    places = _places(model)
    at_the_ends = {param for module in _end_layers(model) for param in module.parameters()}

    chosen: dict[Tensor, Group] = defaultdict(dict)
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        for param in _matches(pattern, places, prefix):
            chosen[param]["use_muon"] = False
    for pattern, options_here in (options or {}).items():
        for param in _matches(pattern, places, prefix):
            chosen[param].update(options_here)

    groups: dict[tuple[bool, bool, str], Group] = {}
    for param, found in places.items():
        if not param.requires_grad:
            continue
        vector = _is_vector(param, found[0])
        hidden = not (vector or param in at_the_ends or any(_is_table(param, at) for at in found))
        own = chosen[param]
        if own.get("use_muon", hidden and not param.is_complex()):
            keys = {"use_muon": True, **_layout_keys(param, found[0].module), **own}
        else:
            decay = 0.0 if vector else adamw_weight_decay
            # Schedulers write a tensor rate in place, so groups must not share one.
            lr = adamw_lr.clone() if isinstance(adamw_lr, Tensor) else adamw_lr
            keys = {"use_muon": False, "lr": lr, "betas": adamw_betas, "weight_decay": decay}
            keys |= {key: value for key, value in own.items() if key not in LAYOUT_KEYS}
        group = groups.setdefault(
            (not keys["use_muon"], vector, repr(sorted(keys.items()))),
            {"params": [], "param_names": [], **keys},
        )
        group["params"].append(param)
        group["param_names"].append(_WRAPPER.sub("", found[0].name))
    if not groups:
        raise ValueError(f"{type(model).__name__} has no parameter that requires a gradient")
    return [groups[kind] for kind in sorted(groups, key=lambda kind: kind[:2])]


def _unwrapped(model: nn.Module) -> tuple[nn.Module, str]:
    """The model inside any DDP and `torch.compile`, and the prefix that they give its names."""
    parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    child = "module" if parallel else "_orig_mod"
    if (inner := dict(model.named_children()).get(child)) is None:
        return model, ""
    inner, prefix = _unwrapped(inner)
    return inner, f"{child}.{prefix}"


def _places(model: nn.Module) -> dict[Tensor, list[_Place]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    places: dict[Tensor, list[_Place]] = defaultdict(list)
    for name, param in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name!r} has no shape yet: run one forward pass first")
        path, _, attribute = _PARAMETRIZED.sub(r"\1", name).rpartition(".")
        if isinstance(modules[path], nn.ParameterList | nn.ParameterDict):
            path, _, attribute = path.rpartition(".")
        places[param].append(_Place(name, modules[path], attribute.lower()))
    return places


def _matches(pattern: str, places: dict[Tensor, list[_Place]], prefix: str) -> list[Tensor]:
    """The parameters with a name that matches `pattern`, with or without the wrappers' part."""
    matches = [
        param
        for param, found in places.items()
        if any(
            fnmatchcase(name, pattern)
            for place in found
            for name in (_WRAPPER.sub("", place.name), prefix + place.name)
        )
    ]
    if not matches:
        names = [found[0].name for found in places.values()]
        raise ValueError(
            f"The pattern {pattern!r} matches no parameter. It must match a whole name, "
            f"like {' or '.join(map(repr, names[len(names) // 2 :][:2]))}; * stands for any text"
        )
    return matches


def _end_layers(model: nn.Module) -> list[nn.Module]:
    """The first convolution and the output head."""
    modules = list(model.modules())
    ends = [module for module in modules if _is_a(module, _CONVOLUTIONS)][:1]
    if heads := _declared_heads(model):
        return ends + heads
    # A model inside a training wrapper still knows its own head.
    ends += [head for module in modules for head in _declared_heads(module)]
    adapters = {part for m in modules if hasattr(m, "base_layer") for part in list(m.modules())[1:]}
    return ends + [m for m in modules if _is_a(m, (nn.Linear,)) and m not in adapters][-1:]


def _is_a(module: nn.Module, types: tuple[type, ...]) -> bool:
    """A layer with LoRA adapters counts as the layer that it wraps."""
    return isinstance(getattr(module, "base_layer", module), types)


def _declared_heads(module: nn.Module) -> list[nn.Module]:
    for getter in ("get_output_embeddings", "get_classifier"):
        declared = getattr(module, getter, lambda: None)()
        if declared is not None:  # a distilled model has two
            heads = declared if isinstance(declared, tuple | list) else [declared]
            return [head for head in heads if isinstance(head, nn.Module)]
    return []


def _is_vector(param: Tensor, place: _Place) -> bool:
    """True for gains and biases, whatever their shape."""
    if param.ndim < 2 or _BIAS.search(place.attribute):
        return True
    if isinstance(place.module, nn.LayerNorm | nn.RMSNorm):
        return True
    is_weight = isinstance(place.module, _LAYERS) and place.name.rpartition(".")[2] == "weight"
    return not is_weight and sum(size > 1 for size in param.shape) < 2


def _is_table(param: Tensor, place: _Place) -> bool:
    if isinstance(place.module, _LAYERS):
        return False
    return (
        isinstance(place.module, nn.Embedding | nn.EmbeddingBag)
        or _TABLE.search(place.attribute) is not None
        or (param.ndim > 2 and len(param) == 1)  # shaped to be added to a batch
    )


def _layout_keys(param: Tensor, module: nn.Module) -> Group:
    keys: Group = {}
    if param.ndim == 3:
        keys["batch_dims"] = 0 if isinstance(module, _LAYERS) else 1
    if (
        isinstance(module, _TRANSPOSED_CONVOLUTIONS)
        or getattr(module, "is_transposed", False) is True
        or any(base.__name__ in _TRANSPOSED_CLASSES for base in type(module).__mro__)
    ):
        keys["transposed"] = True
    return keys
