"""No kernel touches a user's tensors before it has passed a probe on their device.

Triton and the CUDA module stand or fall apart, since what stops one seldom stops the other.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Set
from functools import partial
from typing import Any

import torch

from rgkernels.backends.cuda import runtime

TRITON, MODULE = "Triton", "CUDA"
# A probe, then its arguments after the device. It raises if the kernels that it names are wrong.
Variant = tuple[Any, ...]

_passed: dict[torch.device, set[Any]] = defaultdict(set)
_failures: dict[tuple[torch.device, str], str] = {}
_probing = threading.Lock()


def failure(device: torch.device, kernels: str) -> str | None:
    """What went wrong in a probe of those `kernels`. One failure rules them all out on `device`."""
    return _failures.get((device, kernels))


def module_passes(device: torch.device, variants: Set[Variant]) -> bool:
    """Whether `variants` may run on `device`. The first call for each probes it, and waits."""
    for variant in variants - _passed[device]:
        probe, *arguments = variant
        check_once(device, MODULE, variant, partial(probe, device, *arguments), probe.__name__)
    return failure(device, MODULE) is None


def has_passed(device: torch.device, key: Any) -> bool:
    return key in _passed[device]


def check_once(
    device: torch.device, kernels: str, key: Any, probe: Callable[[], None], subject: str
) -> None:
    with _probing:
        if has_passed(device, key) or failure(device, kernels):
            return
        if runtime.is_capturing(device):
            raise RuntimeError(
                "rgkernels checks each GPU kernel on first use, which it cannot do during a CUDA "
                "graph capture: make the same call once before capturing it"
            )
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                probe()
        except torch.OutOfMemoryError:
            raise  # this says nothing about the kernel
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2][:300]
            _failures[device, kernels] = (
                f"its {kernels} kernels for {subject} failed a check on {device} "
                f"({type(error).__name__}: {cause})"
            )
        else:
            _passed[device].add(key)
