"""Group keys as users give them: checked for slips, and stored as plain values."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

LAYOUT_KEYS = ("batch_dims", "split", "transposed")
GROUP_KEYS = (
    *LAYOUT_KEYS,
    *("use_muon", "lr", "lr_ratio", "weight_decay", "eps", "seed"),
    *("momentum", "momentum_dtype", "nesterov", "adjust_lr_fn", "precision"),
    *("ns_coefficients", "ns_steps", "decoupled_weight_decay", "cautious_weight_decay"),
    *("betas", "amsgrad", "maximize", "beta2", "equilibrate", "renormalize"),
)


def check_keys(keys: Iterable[str], also_known: Collection[str] = ()) -> None:
    """Raise if a key is one slip from a known key. Others pass: schedulers add their own."""
    known = dict.fromkeys([*GROUP_KEYS, *also_known])
    for key in keys:
        if isinstance(key, str) and key not in known:
            meant = [repr(right) for right in known if _within_one_slip(key.lower(), right.lower())]
            if meant:
                raise ValueError(f"{key!r} is not a group key. Did you mean {' or '.join(meant)}?")


def plain(value: Any) -> Any:
    """`value` with each sequence as a tuple and each mapping as a dict, so that a checkpoint
    holds no class of OmegaConf's or NumPy's, which `torch.load` would refuse."""
    if isinstance(value, str | bytes | Tensor):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return tuple(map(plain, value))
    return plain(value.tolist()) if hasattr(value, "__array_interface__") else value


def _within_one_slip(typed: str, right: str) -> bool:
    """Whether at most one letter was added, dropped, changed, or swapped with the next."""
    start = next((i for i, (a, b) in enumerate(zip(typed, right, strict=False)) if a != b), None)
    if start is None:
        return abs(len(typed) - len(right)) <= 1
    typed, right = typed[start:], right[start:]
    swapped = typed[1::-1] + typed[2:]
    return right in (typed[1:], swapped) or right[1:] in (typed, typed[1:])
