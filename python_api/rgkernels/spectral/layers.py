"""Which of a model's parameters are the weights of layers."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

Model = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

NO_LAYERS = (
    "no Linear, convolution or attention weight was found (embeddings, and heads tied to them, "
    "are left out)"
)

_EMBEDDING = re.compile(r"(emb(ed[^.]*|s?\d*(_[^.]*)?)|wte|wpe|shared)(\.weight)?$", re.IGNORECASE)
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def reusable(model: Model) -> nn.Module | dict[str, Tensor]:
    """`model` in a form that can be read more than once."""
    if isinstance(model, nn.Module):
        return model
    pairs = list(model.items() if isinstance(model, Mapping) else model)
    if not all(isinstance(pair, tuple) and isinstance(pair[0], str) for pair in pairs):
        raise TypeError(
            "the layers need names: pass the model itself, or model.named_parameters(), "
            "not model.parameters()"
        )
    return {name: tensor for name, tensor in pairs if isinstance(tensor, Tensor)}


def named_tensors(model: nn.Module | dict[str, Tensor]) -> dict[str, Tensor]:
    """Every parameter, a tied one under each of its names."""
    if isinstance(model, nn.Module):
        return dict(model.named_parameters(remove_duplicate=False))
    return model


def layer_weights(model: nn.Module | dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of Linear, convolution and attention layers, each once, and no embeddings.

    Without modules to go by, names and shapes tell them apart.
    """
    named = named_tensors(model)
    if isinstance(model, nn.Module):
        modules = list(model.modules())
        weights = {param for module in modules for param in _weights_of(module)}
        tables = (m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        weights -= {param for table in tables for param in table.parameters()}
    else:
        weights = {tensor for name, tensor in named.items() if _looks_like_weight(name, tensor)}
        weights -= {t for name, t in named.items() if t.ndim == 2 and _EMBEDDING.search(name)}
    first_names = {tensor: name for name, tensor in reversed(named.items())}
    return {n: t for n, t in named.items() if t in weights and first_names[t] == n}


def _weights_of(module: nn.Module) -> list[Tensor]:
    names: tuple[str, ...] = ()
    if isinstance(module, nn.MultiheadAttention):
        names = _ATTENTION_WEIGHTS
    elif isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or _is_conv1d(module):
        names = ("weight",)
    return [param for name, param in module.named_parameters(recurse=False) if name in names]


def _is_conv1d(module: nn.Module) -> bool:
    """Whether it is the transposed Linear layer of `transformers`."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def _looks_like_weight(name: str, tensor: Tensor) -> bool:
    attribute = name.rpartition(".")[2]
    is_matrix = tensor.ndim == 2 and "bias" not in attribute
    return tensor.is_floating_point() and (is_matrix or (tensor.ndim > 2 and attribute == "weight"))
