"""The outline of a model whose modules are at hand."""

import re
from collections.abc import Iterator

from torch import Tensor, nn

from rgkernels.models import names
from rgkernels.models.outline import Outline, Weight, is_vector_shaped, read_bare
from rgkernels.models.roles import Role

# Layers of `transformers` that store (fan-in, fan-out) and have no attribute that says so.
_TRANSPOSED_CLASSES = r"^(Conv1D|Llama4TextExperts)$"
_NORM_CLASSES = r"Norm(\dd)?$"
_TABLE_CLASSES = r"Embedding(s|Bag)?$|PosEmbed|PositionBias$"
_TOWER_END = re.compile(r"(text|visual|image|audio)_projection")
_OUTPUT_SIZES = ("num_classes", "n_classes", "num_labels", "vocab_size")


def unwrapped(model: nn.Module) -> tuple[nn.Module, str]:
    """The model inside any DDP and `torch.compile`, and the prefix that they give its names."""
    parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    child = "module" if parallel else "_orig_mod"
    if (inner := dict(model.named_children()).get(child)) is None:
        return model, ""
    inner, prefix = unwrapped(inner)
    return inner, f"{child}.{prefix}"


def outline_of(model: nn.Module) -> tuple[Outline, list[Tensor]]:
    """The outline, and the parameter that each of its weights stands for."""
    modules = dict(model.named_modules(remove_duplicate=False))
    adapters = _peft_adapters(modules)
    outline = Outline([])
    params: list[Tensor] = []
    for name, param in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name!r} has no shape yet: run one forward pass first")
        place = names.locate(name, adapters)
        outline.weights.append(_weight(name, place, param, _owner(name, modules)))
        params.append(param)
    declared = {head for module in modules.values() for head in _declared_heads(module)}
    for path, module in modules_by_path(model).items():
        outline.classes[path] = type(module).__name__.removeprefix("FSDP")
        outline.output_sizes |= _output_sizes(module)
        if isinstance(module, nn.Sequential):
            outline.sequences[path] = list(module._modules)
    outline.declared_heads = {
        names.locate_module(name).path for name, module in modules.items() if module in declared
    }
    return outline, params


def modules_by_path(model: nn.Module) -> dict[names.Path, nn.Module]:
    """The modules of the model as it was before anything wrapped or adapted them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    adapters = _peft_adapters(modules)
    places = {name: names.locate_module(name, adapters) for name in modules}
    # A wrapper has the path of what it wraps, which comes later and so prevails.
    return {place.path: modules[name] for name, place in places.items() if not place.adapter}


def _peft_adapters(modules: dict[str, nn.Module]) -> set[str]:
    """The attributes under which PEFT's methods, LoRA or any other, keep their weights."""
    tuners = [module for module in modules.values() if "base_layer" in module._modules]
    return {name for tuner in tuners for name in getattr(tuner, "adapter_layer_names", ())}


def _owner(name: str, modules: dict[str, nn.Module]) -> nn.Module:
    """The module that computes with a parameter."""
    holder, _, _ = name.rpartition(".")
    if isinstance(modules[holder], nn.utils.parametrize.ParametrizationList):
        return modules[holder.rpartition("parametrizations.")[0].removesuffix(".")]
    if holder and isinstance(modules[holder], nn.ParameterList | nn.ParameterDict):
        return _owner(holder, modules)
    return modules[holder]


def _weight(name: str, place: names.Place, param: Tensor, module: nn.Module) -> Weight:
    attribute = place.attribute
    shape = tuple(param.shape)
    weight = Weight(names.without_wrappers(name), place.path, shape, Role.HIDDEN, place.adapter)
    is_gain = name.endswith(names.WEIGHT_NORM_GAIN) and is_vector_shaped(shape)
    if len(shape) < 2 or is_gain:
        weight.role = Role.VECTOR
    elif attribute == "weight" and isinstance(module, nn.modules.conv._ConvNd):
        weight.convolution = True
        weight.transposed, weight.groups = module.transposed, module.groups
        if module.groups == module.in_channels > 1:
            weight.role = Role.DEPTHWISE
    elif attribute == "weight" and isinstance(module, nn.Linear | nn.Bilinear):
        if isinstance(module, nn.Linear) and shape[1] == 1:  # perhaps quantised into one column
            weight.shape = module.out_features, module.in_features
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        weight.gates = max(shape[0] // module.hidden_size, 1)
    elif _has_class(module, _NORM_CLASSES):
        weight.role = Role.VECTOR
    elif _has_class(module, _TABLE_CLASSES) and not (
        is_vector_shaped(shape) or names.VECTOR.search(attribute)
    ):
        weight.role = Role.TABLE
    else:
        declares_it = getattr(module, "is_transposed", False) is True
        weight.transposed = declares_it or _has_class(module, _TRANSPOSED_CLASSES)
        read_bare(weight, attribute, _holds_experts(module, name, shape[0]))
    return weight


def _has_class(module: nn.Module, pattern: str) -> bool:
    """By name, since libraries write such layers anew instead of deriving them from torch's."""
    return any(re.search(pattern, base.__name__) for base in type(module).__mro__)


def _holds_experts(module: nn.Module, name: str, count: int) -> bool:
    """Whether a name says so, or an attribute or a router has the same count."""
    counts = [value for key, value in vars(module).items() if names.EXPERTS.search(key)]
    counts += [
        child.out_features
        for child in module.children()
        if isinstance(child, nn.Linear) and child.out_features < child.in_features
    ]
    return bool(names.EXPERTS.search(f"{type(module).__name__} {name}")) or any(
        isinstance(value, int) and value == count for value in counts
    )


def _declared_heads(module: nn.Module) -> Iterator[nn.Module]:
    for getter in ("get_output_embeddings", "get_classifier"):
        if hasattr(type(module), getter):
            try:
                declared = getattr(module, getter)()
            except (AttributeError, NotImplementedError, TypeError):  # no head, or another meaning
                continue
            heads = declared if isinstance(declared, tuple | list) else [declared]  # distilled
            yield from (head for head in heads if isinstance(head, nn.Module))
    if "projection_dim" in vars(module):  # the two towers of a contrastive model end in these
        yield from (child for name, child in module.named_children() if _TOWER_END.fullmatch(name))


def _output_sizes(module: nn.Module) -> set[int]:
    holders = [module, vars(module).get("config")]
    sizes = [
        getattr(holder, "__dict__", {}).get(key) for holder in holders for key in _OUTPUT_SIZES
    ]
    return {size for size in sizes if isinstance(size, int)}
