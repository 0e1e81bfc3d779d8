"""The most memory that a step holds beyond the parameters, gradients and state."""

import contextvars
import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_heaps", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def peak_extra_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """Run `step` once, for an optimizer that has its state. None where nothing keeps count."""
    if device.type != "cpu":
        allocator = torch.get_device_module(device)
        if not hasattr(allocator, "max_memory_allocated"):
            return None
        allocator.reset_peak_memory_stats(device)
        before = allocator.memory_allocated(device)
        step()
        return int(allocator.max_memory_allocated(device) - before)

    # torch's allocator sees neither our workspace nor oneDNN's, so malloc itself is sampled.
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo is None:
        return None
    mallinfo.restype = _MallocInfo

    def in_use() -> int:
        info = mallinfo()
        return int(info.mapped + info.in_heaps)

    # A thread keeps its workspace between steps. A new one has to allocate it while we watch.
    with ThreadPoolExecutor(1) as new_thread:
        peak = before = in_use()
        running = new_thread.submit(contextvars.copy_context().run, step)
        while not running.done():
            peak = max(peak, in_use())
            time.sleep(1e-4)
        running.result()
        return max(peak, in_use()) - before
