"""Where the rows of attention's projections divide into heads, and gated units into halves.

Heads of one size are equal blocks of rows, in whatever order a fused weight keeps its queries,
keys and values. So the work is to find that size, and to make sure that the rows agree with it.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from rgkernels.models import from_modules, names
from rgkernels.models.names import Path
from rgkernels.models.outline import Weight
from rgkernels.models.roles import Role
from rgkernels.models.structure import ancestors

Split = int | tuple[int, ...]

_SUFFIX = r"(_?(b_)?(proj(ection)?|lin(ear)?|attn|net|layer)(_weight)?)?"
_PREFIX = r"(to_|w_?|c_|linear_|proj_)?"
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


def head_splits(model: nn.Module) -> dict[Tensor, Split]:
    """The group key `split` for each weight that holds several heads, or a gate and its up."""
    model, _ = from_modules.unwrapped(model)
    outline, params = from_modules.outline_of(model)
    modules = from_modules.modules_by_path(model)
    projections: dict[Path, dict[str, Weight]] = defaultdict(dict)
    for weight in outline.weights:
        if (
            weight.path
            and weight.role is Role.HIDDEN
            and not (weight.adapter or weight.convolution)
        ):
            for kind, pattern in _PROJECTIONS.items():
                if pattern.fullmatch(weight.path[-1]):
                    projections[weight.path[:-1]][kind] = weight
    splits: dict[Path, Split] = {}
    for path, found in projections.items():
        around = [modules[at] for at in (path, *ancestors(path)) if at in modules]
        configs = [vars(module).get("config") for module in around]
        holders = [around[0], next((config for config in configs if config is not None), None)]
        for kind, split in (_heads(found, holders) | _halves(found, around[0])).items():
            if split != 1:
                splits[found[kind].path] = split
    return {
        param: splits[weight.path]
        for weight, param in zip(outline.weights, params, strict=True)
        if weight.path in splits and weight.role is Role.HIDDEN and _writes_the_rows(weight)
    }


def _writes_the_rows(weight: Weight) -> bool:
    """Of a LoRA pair, only the second has the layer's rows."""
    return not weight.adapter or bool(
        names.LORA_OUTPUT.search(weight.name) and len(weight.shape) == 2
    )


def _halves(found: dict[str, Weight], module: nn.Module) -> dict[str, Split]:
    interleaved = getattr(module, "is_concatenated", True) is False
    return (
        {"gated": 2}
        if "gated" in found and found["gated"].fan_out % 2 == 0 and not interleaved
        else {}
    )


def _heads(found: dict[str, Weight], holders: Sequence[object]) -> dict[str, Split]:
    """`holders` are the attention module and the nearest config."""
    rows = {kind: weight.fan_out for kind, weight in found.items()}
    size = _setting(holders[:1], _HEAD_SIZE)
    heads = _setting(holders, _HEADS)
    if "query" not in rows:
        return _fused_heads(found["fused"], heads, size, holders) if "fused" in rows else {}
    if not heads and size:
        heads = rows["query"] // size
    if not heads or rows["query"] % heads or not rows.keys() & {"key", "fused"}:
        return {}
    if rows["query"] != 2 * heads * size:  # where it is, each head's query comes with a gate
        size = rows["query"] // heads
    splits: dict[str, Split] = {"query": rows["query"] // size}
    if "key" in rows and _are_key_heads(rows["key"], size, heads):
        splits["key"] = key_heads = rows["key"] // size
        if "value" in rows and rows["value"] % key_heads == 0:
            splits["value"] = key_heads
    # Latent attention keeps each head's key and value together, and their sizes may differ.
    latent = _setting(holders, ["qk_nope_head_dim"]), _setting(holders, ["v_head_dim"])
    if all(latent) and rows.get("fused") == heads * sum(latent):
        splits["fused"] = latent * heads
    elif "fused" in rows and _are_key_heads(rows["fused"], 2 * size, heads):
        splits["fused"] = rows["fused"] // size
    return splits


def _fused_heads(
    fused: Weight, heads: int, size: int, holders: Sequence[object]
) -> dict[str, Split]:
    if not heads and size and fused.fan_out == 3 * fused.fan_in:
        heads = fused.fan_in // size
    if not heads:
        return {}
    size = size or _setting(holders, _HEAD_SIZE) or fused.fan_in // heads
    counts = (3 * heads, heads + 2 * (_setting(holders, _KEY_HEADS) or heads))
    return {"fused": fused.fan_out // size} if fused.fan_out in (n * size for n in counts) else {}


def _are_key_heads(rows: int, size: int, query_heads: int) -> bool:
    return rows % size == 0 and query_heads % (rows // size) == 0


def _setting(holders: Sequence[object], keys: Sequence[str]) -> int:
    """The first of these attributes that is a count, or 0."""
    values = (getattr(holder, key, None) for holder in holders for key in keys)
    return next((value for value in values if type(value) is int and value > 0), 0)
