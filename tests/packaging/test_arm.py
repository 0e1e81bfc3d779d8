"""The portable kernels on an emulated Arm processor, against the fallback in float64."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rgkernels.backends import fallback
from rgkernels.backends.cpu.plan import iteration_row, plans
from rgkernels.core.operands import COMPUTE_DTYPE
from tests.accuracy import real_gradients, relative_error
from tests.ops.slots import METHODS, copy_slot, make_settings, make_slot, tensors_of
from tests.packaging.conftest import ROOT

pytestmark = pytest.mark.slow

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """The kernels built for Arm. They have no OpenMP here, as on macOS."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"needs {COMPILER} and {EMULATOR}")
    folder = tmp_path_factory.mktemp("arm")
    cpu = ROOT / "csrc" / "cpu"
    sources = [*cpu.glob("*/*.cpp"), cpu / "thread_pool.cpp", cpu / "instruction_sets.cpp"]
    sources.append(Path(__file__).with_name("portable_step.cpp"))
    command = [COMPILER, "-std=c++17", "-O2", "-fno-strict-aliasing", "-pthread", "-static"]

    def compile_one(source):
        options = ["-DRG_ISA=portable", f"-I{cpu.parent}", "-c"]
        subprocess.run([*command, *options, source], cwd=folder, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_one, sources))
    subprocess.run([*command, *folder.glob("*.o"), "-o", folder / "step"], check=True)
    return [EMULATOR, folder / "step"]


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_step_and_packing_match_the_fallback(program, name, dtype):
    method = METHODS[name]
    shapes = [(1, 1), (3, 50), (5, 5), (37, 21), (33, 1100), (130, 127), (64, 200)]
    gradients = [torch.randn(shape) for shape in shapes] + real_gradients()[5:8]
    for gradient in gradients:
        slot = make_slot(gradient.shape, method, dtype)
        for tensor in tensors_of(slot).values():
            tensor.zero_()
        slot.grad.copy_(gradient / gradient.abs().max())
        slot.layout = replace(slot.layout, scales=(1.0,))
        code = list(COMPUTE_DTYPE).index(dtype)
        arguments = [*gradient.shape, int(method.before), int(method.after), code]
        given = slot.param.numpy().tobytes() + slot.grad.numpy().tobytes()
        iteration = make_settings(method).iteration
        for plan, packed in zip(plans(iteration), iteration_row(iteration)[0], strict=True):
            given += bytes([sum(map(len, plan))]) + packed
        output = bytearray(subprocess.check_output([*program, *map(str, arguments)], input=given))

        exact = copy_slot(slot, dtype=torch.float64)
        fallback.step([exact], make_settings(method))
        weights = torch.frombuffer(output, dtype=dtype, count=gradient.numel())
        assert relative_error(weights.view_as(gradient), exact.param) < 0.02
        bits = torch.empty((gradient.numel() + 7) // 8, dtype=torch.uint8)
        fallback.pack_signs([slot.grad.flatten()], [bits], [torch.empty(())], [5])
        assert output[slot.param.nbytes :] == bits.numpy().tobytes()
