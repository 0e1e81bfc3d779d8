"""No kernel touches a user's tensors before it has passed a probe on their device."""

import threading
from collections import defaultdict
from collections.abc import Set
from typing import Any

import torch

from rgkernels.backends.cuda import runtime

# A probe, then its arguments after the device. It raises if the kernels that it names are wrong.
Variant = tuple[Any, ...]

_passed: dict[torch.device, set[Variant]] = defaultdict(set)
_failures: dict[torch.device, str] = {}
_probing = threading.Lock()


def failure(device: torch.device) -> str | None:
    """What went wrong in a probe on `device`. One failure rules out every kernel there."""
    return _failures.get(device)


def passes(device: torch.device, variants: Set[Variant]) -> bool:
    """Whether `variants` may run on `device`. The first call for each probes it, and waits."""
    if not variants <= _passed[device]:
        with _probing:
            for variant in variants - _passed[device]:
                if device not in _failures:
                    _probe(device, variant)
    return device not in _failures


def _probe(device: torch.device, variant: Variant) -> None:
    probe, *arguments = variant
    if runtime.is_capturing(device):
        raise RuntimeError(
            "rgkernels checks each GPU kernel on first use, which it cannot do during a CUDA graph "
            "capture: make the same call once before capturing it"
        )
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            probe(device, *arguments)
    except torch.OutOfMemoryError:
        raise  # this says nothing about the kernel
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2][:300]
        _failures[device] = (
            f"its GPU kernel for {probe.__name__} failed a check on {device} "
            f"({type(error).__name__}: {cause})"
        )
    else:
        _passed[device].add(variant)
