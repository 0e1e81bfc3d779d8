"""Where the rows of attention's projections divide into heads, and gated units into halves.

Heads of one size are equal blocks of rows, in whatever order a fused weight keeps its queries,
keys and values. So the work is to find that size, and to make sure that the rows agree with it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product

from torch import Tensor, nn

from rgkernels.models import from_modules, names
from rgkernels.models.names import Path
from rgkernels.models.outline import Outline, Weight
from rgkernels.models.roles import Role

Split = int | tuple[int, ...]

_SUFFIX = r"(_?(b_)?(proj(ection)?|lin(ear)?|attn|net|layer)(_weight)?)?"
_PREFIX = r"(to_|w_?|c_|linear_|proj(ect(ion)?)?_)?"
_PROJECTIONS = {
    kind: re.compile(pattern, re.IGNORECASE)
    for kind, pattern in {
        "query": rf"{_PREFIX}(q|query){_SUFFIX}",
        "key": rf"{_PREFIX}(k|key){_SUFFIX}",
        "value": rf"{_PREFIX}(v|value){_SUFFIX}",
        "fused": rf"{_PREFIX}(q?kv|(query_)?key_value){_SUFFIX}|c_attn|in_proj_weight",
        "gated": r"gate_(and_)?up(_proj)?|w12|w13",
    }.items()
}
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")
_HEAD_SIZE = ("head_dim", "head_size", "attention_head_size", "dim_head", "d_head")
_LATENT_SIZES = ("qk_nope_head_dim", "v_head_dim")


def head_splits(model: nn.Module) -> dict[Tensor, Split]:
    """The group key `split` for each weight that holds several heads, or a gate and its up."""
    model, _ = from_modules.unwrapped(model)
    outline, params = from_modules.outline_of(model)
    modules = from_modules.modules_by_path(model)
    owners = [(modules[path], found) for path, found in _projections(outline) if path in modules]
    splits: dict[Weight, Split] = {}
    for module, found in owners:
        splits |= _heads(found, module, getattr(module, "config", None))
    if not splits:  # only now, since the model's count need not be that of each attention in it
        for module, found in owners:
            splits |= _heads(found, module, getattr(model, "config", None))
    for module, found in owners:
        is_interleaved = getattr(module, "is_concatenated", True) is False
        if "gated" in found and found["gated"].fan_out % 2 == 0 and not is_interleaved:
            splits[found["gated"]] = 2
    by_layer = {weight.path: split for weight, split in splits.items() if split != 1}
    return {
        param: by_layer[weight.path]
        for weight, param in zip(outline.weights, params, strict=True)
        if weight.path in by_layer and _has_the_rows(weight) and weight.shape == param.shape
    }


def _projections(outline: Outline) -> Iterable[tuple[Path, dict[str, Weight]]]:
    """Each module that has any, with its projections by kind."""
    projections: dict[Path, dict[str, Weight]] = defaultdict(dict)
    for weight in outline.weights:
        if weight.role is Role.HIDDEN and not (weight.adapter or weight.convolution):
            for kind, pattern in _PROJECTIONS.items():
                if weight.path and pattern.fullmatch(weight.path[-1]):
                    projections[weight.path[:-1]][kind] = weight
    return projections.items()


def _has_the_rows(weight: Weight) -> bool:
    """Of a LoRA pair, only the second has the layer's rows."""
    is_second = len(weight.shape) == 2 and names.LORA_OUTPUT.search(weight.name) is not None
    return weight.role is Role.HIDDEN and (is_second or not weight.adapter)


def _heads(found: dict[str, Weight], module: nn.Module, config: object) -> dict[Weight, Split]:
    query, key, value, fused = map(found.get, ("query", "key", "value", "fused"))
    if query is None:
        return _fused_heads(fused, module, config) if fused else {}
    size = _setting([module], _HEAD_SIZE)
    by_size = query.fan_out // size if size and query.fan_out % size == 0 else 0
    heads = _setting([module], _HEADS) or by_size or _setting([config], _HEADS)
    if not heads or query.fan_out % heads or not (key or fused or by_size):
        return {}
    if by_size != 2 * heads:  # where it is, each head's query comes with a gate
        size = query.fan_out // heads
    splits: dict[Weight, Split] = {query: query.fan_out // size}
    if key and _are_key_heads(key.fan_out, size, heads):
        splits[key] = key_heads = key.fan_out // size
        if value and value.fan_out % key_heads == 0:
            splits[value] = key_heads
    # Latent attention keeps each head's key and value together, and their sizes may differ.
    latent = tuple(_setting([module, config], [name]) for name in _LATENT_SIZES)
    if fused and all(latent) and fused.fan_out == heads * sum(latent):
        splits[fused] = latent * heads
    elif fused and _are_key_heads(fused.fan_out, 2 * size, heads):
        splits[fused] = fused.fan_out // size
    return splits


def _fused_heads(fused: Weight, module: nn.Module, config: object) -> dict[Weight, Split]:
    heads, size = _setting([module, config], _HEADS), _setting([module, config], _HEAD_SIZE)
    if not heads and size and fused.fan_out == 3 * fused.fan_in:
        heads = fused.fan_in // size
    if not heads:
        return {}
    size = size or fused.fan_in // heads
    counts = (3 * heads, heads + 2 * (_setting([module, config], _KEY_HEADS) or heads))
    return {fused: fused.fan_out // size} if fused.fan_out in (n * size for n in counts) else {}


def _are_key_heads(rows: int, size: int, query_heads: int) -> bool:
    return rows % size == 0 and query_heads % (rows // size) == 0


def _setting(holders: Sequence[object], keys: Sequence[str]) -> int:
    """The first of these attributes that is a count, or 0."""
    for holder, key in product(holders, keys):
        with suppress(AttributeError, RuntimeError):  # raised for one that varies between layers
            if type(value := getattr(holder, key)) is int and value > 0:
                return value
    return 0
