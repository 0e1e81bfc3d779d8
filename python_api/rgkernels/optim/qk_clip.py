"""QK-clip, from the Kimi K2 report (2025): shrink the heads whose attention logits grew too far."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def qk_clip(
    query: Tensor,
    key: Tensor,
    max_logits: Tensor | Sequence[float],
    *,
    key_heads: int | None = None,
    threshold: float = 100.0,
    biases: Sequence[Tensor | None] | None = None,
) -> None:
    """Multiply the rows of each key head, and of its query heads, by sqrt(min(1, threshold / S)),
    where S is the largest logit among those query heads. Call it after a step; it works in place.

    Args:
        query: the query projection's weight, with its heads in order along the rows. It may be a
            DTensor, or a view such as a slice of a fused weight.
        key: the key projection's weight, in the same way.
        max_logits: each query head's largest attention logit, maximised over the ranks.
        key_heads: how many heads `key` has. By default they are as large as the query's.
        threshold: the largest logit to allow.
        biases: the query's bias and the key's, if the projections have them. Either may be None.
    """
    if not threshold > 0:
        raise ValueError(f"threshold must be positive, not {threshold}")
    if biases is not None and (isinstance(biases, Tensor) or len(biases) != 2):
        raise ValueError("biases must be a pair: the query's bias and the key's")
    logits = _checked_logits(max_logits)
    key_heads = _checked_key_heads(query, key, len(logits), key_heads)
    largest = logits.view(key_heads, -1).amax(1)
    factors = (threshold / largest).sqrt().where(largest > threshold, 1.0)

    targets = []  # all are checked before any is written
    for name, weight, bias in zip(
        ("query", "key"), (query, key), biases or (None, None), strict=True
    ):
        row_factors = factors.repeat_interleave(len(weight) // key_heads)
        targets.append(_local_rows(name, weight, row_factors))
        if bias is not None:
            if len(bias) != len(weight):
                raise ValueError(f"the {name} has {len(weight)} rows, but its bias {len(bias)}")
            targets.append(_local_rows(f"{name}'s bias", bias, row_factors))
    if (largest > threshold).any():
        for rows, row_factors in targets:
            _scale(rows, row_factors)


def _checked_logits(max_logits: Any) -> Tensor:
    whole = max_logits.full_tensor() if _is_dtensor(max_logits) else max_logits
    logits = torch.as_tensor(whole, dtype=torch.float64, device="cpu").detach()
    if logits.ndim != 1 or not len(logits):
        raise ValueError(
            "max_logits must have one value for each query head, but its shape is "
            f"{tuple(logits.shape)}: take the maximum over the batch and the positions"
        )
    if not (logits < math.inf).all():
        raise ValueError(
            f"max_logits is not finite, and would erase a head: {logits.tolist()}. "
            "Compute the logits in float32"
        )
    return logits


def _checked_key_heads(query: Tensor, key: Tensor, heads: int, key_heads: int | None) -> int:
    if query.ndim < 2 or key.ndim < 2 or len(query) % heads:
        raise ValueError(
            f"max_logits has {heads} heads, which do not fit a query weight of shape "
            f"{tuple(query.shape)} and a key weight of shape {tuple(key.shape)}"
        )
    head_rows = len(query) // heads
    count = len(key) // head_rows if key_heads is None else key_heads
    if count < 1 or heads % count or len(key) != count * head_rows:
        claim = "a count of heads" if key_heads is None else f"key_heads={key_heads} heads"
        raise ValueError(
            f"The query has {heads} heads of {head_rows} rows. The key's {len(key)} rows must be "
            f"{claim} of that size, among which the query's divide evenly"
        )
    same_base = key._base is query._base is not None
    if key is query or (same_base and key.storage_offset() == query.storage_offset()):
        raise ValueError("query and key are the same rows: pass each one's slice of a fused weight")
    return count


def _local_rows(name: str, tensor: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """The memory of `tensor` that this rank holds, and factors that broadcast to it."""
    if not tensor.is_floating_point():
        raise TypeError(f"the {name} is {tensor.dtype}, which cannot be scaled")
    if not (tensor if tensor._base is None else tensor._base).is_leaf:
        raise ValueError(f"the {name} is computed from a parameter, so scaling it would do nothing")
    if _is_dtensor(tensor) and tensor._base is not None:
        tensor, factors = _in_the_whole(name, tensor, factors)
    factors = factors.view(-1, *[1] * (tensor.ndim - 1))
    factors = factors.to(tensor.device, torch.promote_types(tensor.dtype, torch.float32))
    return _shards(tensor, factors) if _is_dtensor(tensor) else (tensor.detach(), factors)


def _in_the_whole(name: str, view: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """The DTensor that `view` is cut from, and a factor for each of its rows.

    A slice across the shards is a gathered copy, though torch calls it a view.
    """
    assert view._base is not None
    whole = view._base.detach()
    if whole.ndim == 2 and view.stride(-1) != whole.stride(-1):
        whole = whole.T
    leading = view.ndim - (whole.ndim - 1)  # the dimensions that count rows
    if leading < 1 or view.shape[leading:] != whole.shape[1:]:
        raise ValueError(f"the {name} is a view of a DTensor, so it must consist of whole rows")
    every_row = factors.new_ones(len(whole))
    strides = [stride // whole.stride(0) for stride in view.stride()[:leading]]
    start = (view.storage_offset() - whole.storage_offset()) // whole.stride(0)
    rows = every_row.as_strided(view.shape[:leading], strides, start)
    rows.copy_(factors.view(-1, *[1] * (leading - 1)))
    return whole, every_row


def _shards(tensor: Any, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Every rank has all the factors, so it takes its own without communication."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    by_row = [p if getattr(p, "dim", None) == 0 else Replicate() for p in tensor.placements]
    mine = distribute_tensor(factors, tensor.device_mesh, by_row, src_data_rank=None)
    return tensor.detach().to_local(), mine.to_local()


def _scale(rows: Tensor, factors: Tensor) -> None:
    """A 16-bit product is rounded towards zero: to nearest, a slight clip would change nothing."""
    exact = rows * factors
    rows.copy_(exact)
    if rows.dtype != exact.dtype:
        smaller = rows.nextafter(torch.zeros_like(rows))
        rows.copy_(smaller.where(rows.abs() > exact.abs(), rows))


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and needless if absent
    return module is not None and isinstance(value, module.DTensor)
