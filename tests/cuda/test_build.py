"""The CUDA module: what nvcc made of it, and how setup.py treats it."""

import os
import shutil
import subprocess

import pytest
import torch

from rgkernels.backends.cuda import runtime
from tests.cuda.emulation import ROOT
from tests.cuda.test_compiles import cuobjdump, resources
from tests.packaging.conftest import EMPTY_OUTPUT, build_ext, script


@pytest.fixture
def module():
    extension = runtime.extension()
    if isinstance(extension, str):
        required = os.environ.get("CI") == "true" and shutil.which("nvcc")
        (pytest.fail if required else pytest.skip)(f"no CUDA module: {extension}")
    return extension


def test_every_cuda_kernel_is_built_for_each_gpu_without_spills(module):
    kernels = resources(module.__file__)
    gpus = [gpu for gpu, _ in kernels]
    assert gpus.count("sm_80") == gpus.count("sm_90") == gpus.count("sm_100") > 30
    for gpu, used in kernels:
        assert used["STACK"] == used["LOCAL"] == 0, gpu
        assert used["SHARED"] <= 48 * 1024, gpu
    assert "sm_80.ptx" in cuobjdump("-lptx", module.__file__)


def test_the_module_needs_no_cuda_library_and_reports_a_failed_launch(module):
    libraries = subprocess.check_output(["ldd", module.__file__], text=True)
    assert "libcuda" not in libraries
    no_such_device = module.Queue(torch.cuda.device_count(), 0, None)
    with pytest.raises(RuntimeError, match="CUDA error"):
        no_such_device.unpack_signs([torch.zeros(1).byte()], [torch.ones(())], [torch.ones(1)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nvcc_works", "switch", "built"),
    [
        (True, "", {"_cpu.so", "_cuda.so"}),
        (True, "0", {"_cpu.so"}),
        (False, "", {"_cpu.so", "_cuda.txt"}),
        (False, "1", None),
    ],
)
def test_a_failed_cuda_build_spares_the_cpu_kernels_unless_it_was_required(
    tmp_path, nvcc_works, switch, built
):
    refusal = "nvcc fatal   : Unsupported gpu architecture"
    script(tmp_path / "bin" / "nvcc", EMPTY_OUTPUT if nvcc_works else f"echo '{refusal}'; exit 1")
    result = build_ext(
        ROOT,
        *("-b", tmp_path, "-t", tmp_path / "objects"),
        CXX=script(tmp_path / "bin" / "c++", EMPTY_OUTPUT),
        CUDA_HOME=str(tmp_path),
        RGKERNELS_REQUIRE_BUILD="1",
        RGKERNELS_BUILD_CUDA=switch,
    )
    made = {path.name.split(".")[0] + path.suffix for path in tmp_path.glob("rgkernels/*")}
    assert (made if result.returncode == 0 else None) == built, result.stderr
    if not nvcc_works:
        assert (tmp_path / "rgkernels" / "_cuda.failure.txt").read_text().startswith(refusal)
