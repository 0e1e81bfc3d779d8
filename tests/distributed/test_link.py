from unittest import mock

import torch
import torch.distributed as dist

from rgkernels.distributed.link import Link


def test_python_values_travel_through_the_tensors_gpu_whichever_is_current(monkeypatch):
    """In a script that never calls `set_device`, all ranks would meet on GPU 0."""
    current, used = [0], []

    def exchange(index):
        current[0], before = index, current[0]
        return before

    for name in ("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"):
        monkeypatch.setattr(torch._C, name, exchange)
    monkeypatch.setattr(dist, "all_gather_object", lambda *_: used.extend(current))
    Link(mock.Mock(size=lambda: 2), torch.device("cuda", 1)).gather("value")
    assert (used, current) == ([1], [0])
