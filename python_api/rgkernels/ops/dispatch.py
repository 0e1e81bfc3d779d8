"""Which back end runs a tensor's work."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import cast

import torch
from torch import Tensor

from rgkernels.backends import Backend
from rgkernels.core.overrides import overrides, overriding, warn_once

_MODULES = {
    "torch": "rgkernels.backends.fallback",
    "cpu": "rgkernels.backends.cpu",
    "cuda": "rgkernels.backends.cuda",
}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force `"torch"`, `"cpu"` or `"cuda"` in this thread, as `RGKERNELS_BACKEND` does for all.

    Work that the back end cannot do raises; it never falls back.
    """
    _check_name(name, "use_backend")
    if name != "torch":
        _require(name, torch.device(name))
    with overriding(backend=name):
        yield


def backend_for(tensor: Tensor) -> str:
    """The name of the back end that would run on `tensor`."""
    return _choose(tensor.device)


def backend_on(device: torch.device) -> Backend:
    """The back end that runs on `device`."""
    return load_backend(_choose(device))


def describe(device: torch.device, to_the_bit: bool = False) -> str:
    """All that decides what runs on `device`, as ranks compare it."""
    name, asked = _choose(device), overrides()
    table = asked.table_for(device)
    return (
        f"the {name} back end ({load_backend(name).describe(device, to_the_bit)}), "
        f"RGKERNELS_ENGINE={asked.engine} and the tuning table {table and table.digest}"
    )


@cache
def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name]))


@cache  # since torch formats the name anew at each read
def device_kind(device: torch.device) -> str:
    """The name of the compiled back end that would serve `device`."""
    return device.type


def why_not(name: str, device: torch.device) -> str | None:
    """Why back end `name` cannot run on `device`, or None if it can."""
    if name not in _MODULES:
        return f"there are no kernels for {device.type} devices"
    if name not in ("torch", device_kind(device)):
        return f"the tensors are on {device}"
    return load_backend(name).unavailable(device)


def _choose(device: torch.device) -> str:
    asked = overrides()
    if name := asked.backend:
        _check_name(name, "RGKERNELS_BACKEND")
        _require(name, device)
    elif reason := why_not(name := device_kind(device), device):
        name = "torch"
        warn_once(f"rgkernels runs on its torch fallback, because {reason}.")
    if asked.engine and asked.engine not in load_backend(name).ENGINES:
        raise RuntimeError(
            f"The {asked.engine!r} engine was requested, but the {name!r} back end, which runs on "
            f"{device}, has only {', '.join(load_backend(name).ENGINES)}."
        )
    asked.table_for(device)  # one that does not fit must raise before anything is written
    return name


def _check_name(name: str, source: str) -> None:
    if name not in _MODULES:
        raise ValueError(f"{source} takes one of {', '.join(map(repr, _MODULES))}, not {name!r}")


def _require(name: str, device: torch.device) -> None:
    if reason := why_not(name, device):
        raise RuntimeError(f"The {name!r} back end was requested but cannot run: {reason}.")
