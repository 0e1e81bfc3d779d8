"""The tests' emulated GPU, with stand-ins for what else the stages ask of CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from rgkernels.bench import machine, tuning
from tests.cuda.emulation import emulated_gpu
from tests.cuda.test_launches import Graph


class _Graph(Graph):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An optimizer marks its step for the profiler, and checks a rate that lies on the CPU.
        if op.namespace == "profiler" or op is torch.ops.aten._local_scalar_dense.default:
            return op(*args, **kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)


@contextmanager
def rehearsed_gpu() -> Iterator[torch.device]:
    properties = SimpleNamespace(multi_processor_count=132)
    with emulated_gpu() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "architecture", lambda device: "sm_90")
        patch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        patch.setattr(torch.cuda, "CUDAGraph", _Graph)
        patch.setattr(torch.cuda, "graph", Graph.capture)
        # To save time: one schedule, no compiler behind the tracing, and no measuring of rates.
        patch.setattr(tuning, "SCHEDULES", list(tuning.SCHEDULES)[:1])
        patch.setattr(machine, "_best_product_seconds", lambda x: 0.1)
        patch.setattr(machine, "_COPIED_BYTES", 1 << 10)
        patch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
        yield device
