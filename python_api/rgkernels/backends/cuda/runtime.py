"""All that the back end asks of CUDA, Triton and the compiled module."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch

from rgkernels.backends.native import load_extension
from rgkernels.core.tables import Table, shipped_tables


def extension() -> Any:
    """The compiled module, or a string that says why it cannot be had."""
    return load_extension("_cuda", "nvcc 12.1 or later")


@cache
def triton_kernels() -> Any:
    return importlib.import_module("rgkernels.backends.cuda.triton_kernels")


@cache
def unsupported(device: torch.device) -> str | None:
    """Why no kernel is even tried on `device`, or None."""
    if torch.version.hip:
        return "this torch is built for ROCm, and the GPU kernels are for NVIDIA's GPUs"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    major, minor = capability(device)
    if major < 8:
        return f"{device} has compute capability {major}.{minor}, and the kernels need 8.0"
    return None


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def shipped_table(device: torch.device) -> Table | None:
    return shipped_tables().get(f"sm_{capability(device)[0]}0")


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whichever one holds its arguments."""
    return torch.cuda.device(device)


def stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def is_capturing(device: torch.device) -> bool:
    with current(device):
        return torch.cuda.is_current_stream_capturing()


@contextmanager
def queue(device: torch.device) -> Iterator[Any]:
    """The compiled kernels, on the current stream of `device`."""
    scratch = []  # once this is freed, only later work on the same stream can be given it

    def allocate(count: int) -> int:
        scratch.append(torch.empty(count, dtype=torch.float64, device=device))
        return scratch[-1].data_ptr()

    with current(device):
        yield extension().Queue(device.index or 0, stream(device), allocate)
