import os
import re
import subprocess
import sys
from collections import defaultdict

import pytest

import rgkernels
from rgkernels.backends.cpu import extension
from rgkernels.backends.cuda import guard, runtime
from tests.cuda.emulation import emulated_gpu


def words(text):
    return " ".join(text.split())


def test_it_names_the_kernels_that_will_run(command):
    assert f"{extension.kernels().name} is the fastest" in words(command("info"))


@pytest.mark.parametrize(
    ("variable", "value", "finding"),
    [
        ("RGKERNELS_BACKEND", "torch", "torch RGKERNELS_BACKEND asks for it"),
        ("RGKERNELS_BACKEND", "gpu", "none RGKERNELS_BACKEND takes"),
        ("RGKERNELS_CPU_ISA", "portable", "portable is what RGKERNELS_CPU_ISA asks for"),
        ("RGKERNELS_CPU_ISA", "mmx", "none RGKERNELS_CPU_ISA='mmx' cannot run"),
    ],
)
def test_it_explains_what_the_environment_asks_for(command, monkeypatch, variable, value, finding):
    monkeypatch.setenv(variable, value)
    assert finding in words(command("info"))


def test_it_says_why_the_fallback_runs(command, monkeypatch):
    monkeypatch.setattr(extension, "load_extension", lambda *_: "no compiler was found")
    out = words(command("info"))
    assert "missing no compiler was found" in out
    assert "torch no compiler was found" in out


def test_it_names_the_engines_of_the_workloads_or_of_given_shapes(command, monkeypatch):
    assert "resnet18 int16" in words(command("info"))
    monkeypatch.setenv("RGKERNELS_ENGINE", "float16")
    assert "float16 (3+2) 64x256 256x64" in words(command("info --shapes 64x256:2 256x64"))


def test_it_says_why_triton_or_the_cuda_module_is_off(command, monkeypatch):
    def old_driver(device):
        raise RuntimeError("the driver is too old")

    with emulated_gpu(), monkeypatch.context() as patch:
        out = words(command("info"))
        assert "gpt2 triton in tiles of" in out
        assert "Tuning table: the one shipped for sm_90 (estimated" in out
        assert " is off" not in out
        patch.setattr(runtime, "has_triton", lambda: False)
        patch.setattr(runtime, "queue", old_driver)
        patch.setattr(guard, "_passed", defaultdict(set))
        out = words(command("info"))
    assert "gpt2 float16" in out
    assert "Triton is off, because Triton is not installed." in out
    assert re.search("The CUDA module is off, because .* the driver is too old", out)


def test_no_subcommand_lists_them_and_a_wrong_one_is_an_error(command):
    assert all(name in command("") for name in ("bench", "info", "scaling", "tune"))
    assert "invalid choice: 'benchmark'" in command.error("benchmark")


def test_the_package_runs_as_a_program():
    program = [sys.executable, "-m", "rgkernels", "bench", "gpt3"]
    root = os.path.dirname(os.path.dirname(rgkernels.__file__))
    done = subprocess.run(program, capture_output=True, text=True, cwd=root)
    assert done.returncode == 1
    assert done.stderr.startswith("rgkernels bench: error: there is no workload")
