"""Builds the kernels with ninja. Nothing here imports torch.

Without a working compiler the package still installs, and runs on its torch fallback.
RGKERNELS_REQUIRE_BUILD=1 makes that an error. CXX, CXXFLAGS and LDFLAGS are honoured.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"

# Least capable first: of an inline function that several objects hold, the linker keeps the first
# copy, which every later instruction set can run. csrc/cpu/instruction_sets.cpp picks at run time.
INSTRUCTION_SETS = {"portable": ""}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {
        "avx2": "-mavx2 -mfma",
        "avx_vnni": "-mavx2 -mfma -mavxvnni",
        "avx512": "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
    }

# No -ffast-math: the kernels rely on NaN, and on the order of their sums.
COMPILE_FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -fno-math-errno -fno-strict-aliasing"


def include_flags() -> str:
    folders = (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    return shlex.join(f"-I{folder}" for folder in folders)


def write_cpu_build(writer: ninja.Writer, module: Path) -> None:
    compiler = os.environ.get("CXX", "c++")
    # GCC's OpenMP is the one that torch loads on Linux, so the two share their threads.
    # Any other would bring a second pool, and the kernels then start plain threads instead.
    macros = subprocess.check_output(f"{compiler} -dM -E -x c++ {os.devnull}", shell=True)
    threads = "-fopenmp" if sys.platform == "linux" and b"__clang__" not in macros else "-pthread"
    flags = f"{COMPILE_FLAGS} {threads} {include_flags()} {os.environ.get('CXXFLAGS', '')}"
    linking = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
    writer.rule(
        "compile",
        f"{compiler} {flags} $isa -MMD -MF $out.d -c $in -o $out",
        depfile="$out.d",
        deps="gcc",
    )
    writer.rule(
        "link",
        f"{compiler} -shared {threads} {linking} {os.environ.get('LDFLAGS', '')} $in -o $out",
    )
    objects = []
    for source in sorted(CSRC.glob("cpu/*.cpp")):
        objects += writer.build(f"{source.stem}.o", "compile", str(source))
    for name, isa in INSTRUCTION_SETS.items():
        for source in sorted(CSRC.glob("cpu/kernels/*.cpp")):
            variables = {"isa": f"-DRG_ISA={name} {isa}"}
            objects += writer.build(
                f"{name}/{source.stem}.o", "compile", str(source), variables=variables
            )
    writer.build(str(module), "link", objects)


BUILDS = {"rgkernels._cpu": write_cpu_build}


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp, ext.name)
        folder.mkdir(parents=True, exist_ok=True)
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        try:
            with open(folder / "build.ninja", "w") as file:
                BUILDS[ext.name](ninja.Writer(file), module)
            subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        except subprocess.CalledProcessError as error:
            module.unlink(missing_ok=True)  # an older build must not pass for this one
            raise CompileError(str(error)) from error


optional = os.environ.get("RGKERNELS_REQUIRE_BUILD") != "1"
setup(
    ext_modules=[Extension(name, sources=[], optional=optional) for name in BUILDS],
    cmdclass={"build_ext": NinjaBuild},
)
