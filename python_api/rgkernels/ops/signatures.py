"""The signature of some tensors: all that a check can see of them, as one value.

Tensors whose signature has passed the checks would pass them again, so a step checks only those
whose signature has changed. A signature holds no reference to a tensor, and no address.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from rgkernels.backends.cpu.extension import extension

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def signature_in_python(*tensors: Any) -> Hashable | None:
    """The signature of `tensors`, any of which may be None.

    There is none if one of them is of a subclass, has no memory, is negated lazily, or is not a
    dense tensor at all.
    """
    if not all(t is None or _is_plain(t) for t in tensors):
        return None
    return tuple(None if t is None else _facts(t) for t in tensors)


def _is_plain(t: Any) -> bool:
    return (
        type(t) in _PLAIN_TYPES
        and t.layout is torch.strided
        and not (t.is_nested or t.is_meta or t._is_zerotensor() or t.is_neg())
    )


def _facts(t: Tensor) -> Hashable:
    return t.dtype, t.device, t.shape, t.stride(), t.storage_offset(), t.untyped_storage().nbytes()


def signature_reader() -> Callable[..., Hashable | None]:
    """`signature_in_python`, or its compiled twin if the CPU's module was built."""
    module = extension()
    return signature_in_python if isinstance(module, str) else module.signature_of
