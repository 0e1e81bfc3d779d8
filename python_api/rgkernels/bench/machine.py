"""The hardware and software that a measurement ran on."""

import os
import platform
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

import rgkernels
from rgkernels.backends.cpu.extension import kernels
from rgkernels.bench.engines import engine_notes
from rgkernels.bench.peers import PACKAGES, installed_version
from rgkernels.core.tables import Gpu

# What holds our kernels, or torch's, to a back end or an instruction set.
_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
_LONG_ENOUGH = 0.01  # seconds in which a product reaches the full rate
_COPIED_BYTES, _COPIES = 1 << 28, 10  # more than a cache holds, and enough to hide a launch


def versions() -> dict[str, str]:
    packages = {name: installed_version(name) for name in ("triton", *PACKAGES)}
    return {
        "rgkernels": rgkernels.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        **{name: version for name, version in packages.items() if version},
    }


def environment() -> dict[str, str]:
    """The variables that are set and that change which kernels run."""
    return {k: v for k, v in os.environ.items() if k in _VARIABLES or k.startswith("RGKERNELS_")}


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return name_of(device) if name_of else device.type


def describe(device: torch.device) -> dict[str, Any]:
    backend = rgkernels.backend_for(torch.empty(0, device=device))
    return {
        "device": str(device),
        "name": device_name(device),
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "backend": backend,
        "instruction_set": kernels().name if backend == "cpu" else None,
        "torch_instruction_set": torch.backends.cpu.get_cpu_capability(),
        "environment": environment(),
        "engine_notes": engine_notes(device),
    }


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The time from an idle `device` until it has finished `work`."""
    synchronize = (torch.cpu if device.type == "cpu" else torch.accelerator).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second of torch's (X X^T) X, on the first square X that is slow enough."""
    size, best = 32, 0.0
    while best < _LONG_ENOUGH and size < 8192:
        size *= 2
        best = _best_product_seconds(torch.randn(size, size, device=device).to(dtype))
    return 4 * size**3 / best


def _best_product_seconds(x: torch.Tensor) -> float:
    """A stall makes a small product look long, so a long one is tried for most of a second."""
    times: list[float] = []
    while len(times) < 3 or (min(times) >= _LONG_ENOUGH and sum(times) < 0.8):
        times.append(seconds_of(lambda: x @ x.T @ x, x.device))
    return min(times)


def measured_gpu(device: torch.device) -> Gpu:
    """Its rates on large products and large copies."""
    source = torch.zeros(_COPIED_BYTES, dtype=torch.uint8, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    seconds = min(seconds_of(lambda: [copy() for _ in range(_COPIES)], device) for _ in range(3))
    return Gpu(
        torch.cuda.get_device_properties(device).multi_processor_count,
        three_digits(matmul_rate(device, torch.float16) / 1e12),
        three_digits(2 * _COPIES * source.nbytes / seconds / 1e12),
    )


def three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def fastest_products(device: torch.device) -> torch.dtype:
    """bfloat16, unless this device only emulates it."""
    return max((torch.bfloat16, torch.float32), key=lambda dtype: matmul_rate(device, dtype))
