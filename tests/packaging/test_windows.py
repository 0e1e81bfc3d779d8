"""What differs on Windows, imitated."""

import sys

import torch

from rgkernels.bench import memory


def test_bench_goes_without_the_peak_memory_where_there_is_no_c_library_to_ask(monkeypatch):
    def as_on_windows(name):
        raise TypeError("argument of type 'NoneType' is not iterable")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(memory.ctypes, "CDLL", as_on_windows)
        peak = memory.peak_extra_bytes(lambda: None, torch.device("cpu"))
    assert peak is None
