"""The CUDA module: what nvcc made of it, and how setup.py treats it."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from rgkernels.backends.cuda import runtime
from tests.cuda.emulation import ROOT
from tests.cuda.test_compiles import cuobjdump, resources

# Stands in for a compiler, and makes an empty output.
FAKE = '#!/bin/sh\nwhile [ $# -gt 1 ]; do [ "$1" = -o ] && : > "$2"; shift; done\nexit {}\n'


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
    ("nvcc_status", "switch", "built"),
    [(0, "", {"_cpu", "_cuda"}), (0, "0", {"_cpu"}), (1, "", {"_cpu"}), (1, "1", None)],
)
def test_a_failed_cuda_build_spares_the_cpu_kernels_unless_it_was_required(
    tmp_path, nvcc_status, switch, built
):
    (tmp_path / "bin").mkdir()
    for name, status in (("c++", 0), ("nvcc", nvcc_status)):
        (tmp_path / "bin" / name).write_text(FAKE.format(status))
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {
        "CXX": str(tmp_path / "bin/c++"),
        "CUDA_HOME": str(tmp_path),
        "RGKERNELS_REQUIRE_BUILD": "1",
        "RGKERNELS_BUILD_CUDA": switch,
    }
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path / "objects"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True)
    modules = {path.name.split(".")[0] for path in tmp_path.glob("rgkernels/*.so")}
    assert (modules if result.returncode == 0 else None) == built, result.stderr
