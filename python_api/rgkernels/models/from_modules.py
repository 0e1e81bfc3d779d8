"""The outline of a model whose modules are at hand."""

from collections.abc import Iterator

from torch import Tensor, nn

from rgkernels.models import names
from rgkernels.models.outline import Outline, Weight, is_vector_shaped
from rgkernels.models.roles import Role

# Layers of `transformers` that store (fan-in, fan-out) and have no attribute that says so.
_TRANSPOSED_CLASSES = ("Conv1D", "Llama4TextExperts")
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_HOLDERS = (nn.ParameterList, nn.ParameterDict, nn.utils.parametrize.ParametrizationList)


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
    # Wrappers share a path with what they wrap, which comes later and so prevails.
    paths = {name: module_path(name) for name in modules}
    plain = {path: modules[name] for name, path in paths.items() if path is not None}
    outline = Outline([])
    params: list[Tensor] = []
    for name, param in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name!r} has no shape yet: run one forward pass first")
        path, adapter = names.locate(name)
        if adapter:
            holder = modules[name.rpartition(".")[0]]
            weight = _weight(name, (*path, "weight"), param, holder)
            weight.adapter, weight.path = True, path
        else:
            owner = path[:-1]
            while owner and isinstance(plain[owner], _HOLDERS):
                owner = owner[:-1]
            weight = _weight(name, path, param, plain[owner], path[len(owner)])
        outline.weights.append(weight)
        params.append(param)
    declared = {head for module in modules.values() for head in _declared_heads(module)}
    outline.declared_heads = {
        path for name, path in paths.items() if path is not None and modules[name] in declared
    }
    for path, module in plain.items():
        outline.classes[path] = type(module).__name__.removeprefix("FSDP")
        if isinstance(module, nn.Sequential):
            outline.sequences[path] = list(module._modules)
    return outline, params


def module_path(name: str) -> names.Path | None:
    """Where a module would be in the plain model, or None if it is part of an adapter."""
    path, adapter = names.locate(f"{name}.weight" if name else "weight")
    return None if adapter else path[:-1]


def _weight(
    name: str, path: names.Path, param: Tensor, module: nn.Module, attribute: str = "weight"
) -> Weight:
    shape = tuple(param.shape)
    layer = path[:-1] if path[-1] == "weight" else path
    weight = Weight(names.without_wrappers(name), layer, shape, Role.HIDDEN)
    is_gain = name.endswith(("weight_g", ".original0")) and is_vector_shaped(shape)
    if param.ndim < 2 or is_gain or names.BIAS.search(attribute) or isinstance(module, _NORMS):
        weight.role = Role.VECTOR
    elif attribute == "weight" and isinstance(module, nn.modules.conv._ConvNd):
        weight.convolution, weight.transposed, weight.groups = (
            True,
            module.transposed,
            module.groups,
        )
        if module.groups == module.in_channels > 1:
            weight.role = Role.DEPTHWISE
    elif attribute == "weight" and isinstance(module, nn.Linear | nn.Bilinear):
        pass
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        weight.gates = 1 if attribute.startswith("weight_hr") else shape[0] // module.hidden_size
    elif is_vector_shaped(shape):
        weight.role = Role.VECTOR
    elif (
        isinstance(module, nn.Embedding | nn.EmbeddingBag)
        or names.TABLE.search(attribute)
        or (param.ndim > 2 and shape[0] == 1)  # shaped to be added to a batch
    ):
        weight.role = Role.TABLE
    else:
        weight.stacked = param.ndim == 3 and _holds_experts(module, name, shape[0])
        weight.transposed = getattr(module, "is_transposed", False) is True or any(
            base.__name__ in _TRANSPOSED_CLASSES for base in type(module).__mro__
        )
        if param.ndim > 2 and not weight.stacked:
            weight.role = Role.UNKNOWN
    return weight


def _holds_experts(module: nn.Module, name: str, count: int) -> bool:
    counts = [value for key, value in vars(module).items() if names.EXPERTS.search(key)]
    return bool(names.EXPERTS.search(f"{type(module).__name__} {name}")) or any(
        isinstance(value, int) and value == count for value in counts
    )


def _declared_heads(module: nn.Module) -> Iterator[nn.Module]:
    for getter in ("get_output_embeddings", "get_classifier"):
        if hasattr(type(module), getter):
            declared = getattr(module, getter)()
            heads = declared if isinstance(declared, tuple | list) else [declared]  # distilled
            yield from (head for head in heads if isinstance(head, nn.Module))
