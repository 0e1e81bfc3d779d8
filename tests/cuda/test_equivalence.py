"""The tests that every back end shares, on the emulated GPU."""

import inspect

import pytest

from tests.distributed import test_tallies
from tests.ops import test_polar, test_rounding, test_signs, test_stages, test_trace_log

pytestmark = pytest.mark.slow


@pytest.fixture
def device(emulated):
    return emulated


@pytest.fixture
def kernel_device(emulated):
    return emulated


@pytest.fixture(autouse=True)
def _short_sides(monkeypatch):
    """The longest shapes are there for the CPU's chunks, and would take the interpreter minutes."""
    shapes = [shape for shape in test_polar.ODD_SHAPES if max(shape) < 1100]
    layouts = [layout for layout in test_stages.LAYOUTS if max(layout[0]) < 1100]
    monkeypatch.setattr(test_polar, "ODD_SHAPES", shapes)
    monkeypatch.setattr(test_stages, "LAYOUTS", layouts)


def shared_tests(module):
    """Those that take a back end, less any that is slow even on compiled kernels."""
    for name, test in vars(module).items():
        if name.startswith("test_"):
            slow = any(mark.name == "slow" for mark in getattr(test, "pytestmark", []))
            if not slow and {"device", "kernel_device"} & set(inspect.signature(test).parameters):
                yield name, test


for module in (test_polar, test_rounding, test_signs, test_stages, test_tallies, test_trace_log):
    globals().update(shared_tests(module))
