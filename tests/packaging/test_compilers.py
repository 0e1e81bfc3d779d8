"""What setup.py makes of a compiler that is old, broken or missing. No kernel is compiled."""

import importlib
import platform
import re
import subprocess
import sys

import pytest

from rgkernels.backends import native
from tests.packaging.conftest import EMPTY_OUTPUT, build_ext, script

# GCC 10 has no such flag, and the assembler of binutils 2.35 has no such instruction.
OLD_COMPILER = 'case "$*" in *-mavxvnni*) exit 1;; esac'
OLD_ASSEMBLER = 'case "$*" in *probe.cpp*) grep -q "{vex}" probe.cpp && exit 1;; esac'
ONLY_PROBES_AND_THE_LIST = 'case "$*" in *probe.cpp*|*instruction_sets.cpp*) exec c++ "$@";; esac'
FAILS = 'echo "In file included from pack.h:"; echo "pack.h:3:1: error: no such thing"; exit 1'

ON_WINDOWS = (
    "import platform, runpy; platform.system = lambda: 'Windows'; runpy.run_path('setup.py')"
)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors have one set")
@pytest.mark.parametrize("refusal", [OLD_COMPILER, OLD_ASSEMBLER], ids=["compiler", "assembler"])
def test_an_unknown_instruction_set_costs_only_itself(checkout, tmp_path, refusal):
    compiler = script(tmp_path / "old c++", refusal, ONLY_PROBES_AND_THE_LIST, EMPTY_OUTPUT)
    result = build_ext(checkout, "-t", "objects", CXX=f"'{compiler}'", RGKERNELS_REQUIRE_BUILD="1")
    assert result.returncode == 0, result.stderr
    assert "Leaving out the avx_vnni kernels" in result.stdout

    objects = checkout / "objects" / "rgkernels._cpu"
    compiled = {path.parent.name for path in objects.glob("*/table.o")}
    needed = subprocess.check_output(["nm", "-Cu", objects / "instruction_sets.o"], text=True)
    listed = set(re.findall(r"rg::(\w+)::kKernels", needed))
    assert compiled == listed == {"portable", "avx2", "avx512"}


def test_the_checkout_may_have_any_name(checkout, tmp_path):
    checkout = checkout.rename(tmp_path / "Zoë's $copy (2)")
    compiler = script(tmp_path / "c++", ONLY_PROBES_AND_THE_LIST, EMPTY_OUTPUT)
    result = build_ext(checkout, "--inplace", CXX=compiler)
    assert list(checkout.glob("python_api/rgkernels/_cpu.*.so")), result.stderr


@pytest.fixture
def reason(checkout, monkeypatch):
    """What the package in `checkout` says of its missing CPU module."""

    def missing(name):
        raise ModuleNotFoundError(name)

    def ask():
        with monkeypatch.context() as patch:
            copy = checkout / "python_api" / "rgkernels" / "backends" / "native.py"
            patch.setattr(native, "__file__", str(copy))
            patch.setattr(importlib, "import_module", missing)
            return native.load_extension.__wrapped__("_cpu", "a C++17 compiler")

    return ask


def test_a_failed_build_replaces_the_older_module_with_the_compilers_error(
    checkout, tmp_path, reason
):
    def build(*lines):
        compiler = script(tmp_path / f"c++{len(lines)}", *lines)
        assert build_ext(checkout, "--inplace", CXX=compiler).returncode == 0
        return [path.suffix for path in checkout.glob("python_api/rgkernels/_cpu.*")]

    assert "run `pip install -e .` there" in reason()
    assert build(EMPTY_OUTPUT) == [".so"]
    assert build(FAILS, EMPTY_OUTPUT) == [".txt"]
    assert "(pack.h:3:1: error: no such thing); " in reason()
    (log,) = re.findall(r"; (.*) has the whole log", reason())
    assert "In file included from pack.h:" in (checkout / log).read_text()
    assert build(EMPTY_OUTPUT) == [".so"]


def test_a_required_build_that_fails_is_an_error_with_the_cause(checkout, tmp_path):
    compiler = script(tmp_path / "c++", FAILS)
    result = build_ext(checkout, CXX=compiler, RGKERNELS_REQUIRE_BUILD="1")
    assert result.returncode != 0
    assert "_cpu could not be built: pack.h:3:1: error: no such thing" in result.stderr


def test_windows_is_not_told_to_install_a_compiler(checkout, reason):
    result = build_ext(checkout, "--inplace", python=(sys.executable, "-c", ON_WINDOWS))
    assert result.returncode == 0, result.stderr
    assert "for Linux and macOS; on Windows, WSL" in reason()
    assert "compiler" not in reason()
