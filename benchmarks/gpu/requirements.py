"""What the stages need, looked for before any of them starts."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

# Each module, and the package that has it. What those packages require is taken for granted.
PACKAGES = {
    "torch": "torch",
    "triton": "triton",
    "numpy": "numpy",
    "rich": "rich",
    "safetensors": "safetensors",
    "setuptools": "setuptools",
    "pybind11": "pybind11",
    "ninja": "ninja",
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "hypothesis": "hypothesis",
    "sklearn": "scikit-learn",
}


def missing(rehearsal: bool) -> str | None:
    """A sentence that names what is not here. Without compute-sanitizer, only two stages fail."""
    absent = [package for module, package in PACKAGES.items() if not find_spec(module)]
    if not shutil.which(compiler := shlex.split(os.environ.get("CXX") or "c++")[0]):
        absent.append(compiler)
    if not (rehearsal or cuda_tool("nvcc")):
        absent.append("nvcc")
    if absent:
        return f"These are missing: {', '.join(absent)}. Packages may be put on PYTHONPATH."
    # In a process of its own, so that this one holds none of the GPU's memory.
    look = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not rehearsal and subprocess.run(look).returncode:
        return "torch finds no CUDA device. With --rehearse, the stages run on an emulated one."
    return None


def cuda_tool(name: str) -> str | None:
    homes = filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda"))
    return shutil.which(
        name, path=os.pathsep.join([*os.get_exec_path(), *(f"{h}/bin" for h in homes)])
    )
