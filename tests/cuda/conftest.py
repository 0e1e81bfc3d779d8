import pytest

from rgkernels.core.overrides import overriding
from tests.conftest import _forced
from tests.cuda.emulation import emulated_backend


@pytest.fixture
def emulated():
    """Forces the cuda back end, emulated on the CPU."""
    with emulated_backend() as device:
        yield device


@pytest.fixture(params=["emulated", "cuda"])
def gpu(request):
    """Runs the test on the cuda back end: emulated, and on a real GPU."""
    if request.param == "emulated":
        yield request.getfixturevalue("emulated")
    else:
        yield from _forced("cuda")


@pytest.fixture(params=["triton", "float16"])
def engine(request):
    """Runs the test on each engine of the float16 workspace."""
    with overriding(engine=request.param):
        yield request.param


@pytest.fixture
def triton_only():
    with overriding(engine="triton"):
        yield
