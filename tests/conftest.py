import pytest
import torch

import rgkernels
from rgkernels.backends.cpu.extension import instruction_sets
from rgkernels.backends.fallback import engine_rule

BACKENDS = ("torch", "cpu", "cuda")  # each but the first is named after its device type
ISAS = ("avx512", "avx_vnni", "avx2", "portable")


def _forced(name):
    """Forces back end `name`, and yields the device to put tensors on."""
    device = torch.device("cpu" if name == "torch" else name)
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"no {name} device")
    with rgkernels.use_backend(name):
        assert rgkernels.backend_for(torch.empty(0, device=device)) == name
        yield device


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs the test on each back end."""
    yield from _forced(request.param)


@pytest.fixture(params=["torch", *ISAS, *BACKENDS[2:]])
def kernel_device(request, monkeypatch):
    """Runs the test on each back end, and on each instruction set of the CPU's."""
    name = request.param
    if name in ISAS:
        if not instruction_sets().get(name):
            pytest.skip(f"this processor has no {name}")
        monkeypatch.setenv("RGKERNELS_CPU_ISA", name)
        name = "cpu"
    yield from _forced(name)


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    """So that a test means the same on every processor."""
    monkeypatch.setattr(engine_rule, "has_amx", lambda: False)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
