"""Builds the kernels with ninja. Nothing here imports torch.

Without a working compiler the package still installs, and runs on its torch fallback.
RGKERNELS_REQUIRE_BUILD=1 makes that an error. CXX, CXXFLAGS and LDFLAGS are honoured.

The CUDA kernels are built wherever nvcc is found, GPU or not: in CUDA_HOME, on the PATH or in
/usr/local/cuda. RGKERNELS_BUILD_CUDA=0 leaves them out, and =1 makes a failure to build them an
error. NVCC_APPEND_FLAGS is honoured.
"""

import os
import platform
import shlex
import shutil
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
        "avx2": "-mavx2 -mfma -mf16c",
        "avx_vnni": "-mavx2 -mfma -mf16c -mavxvnni",
        "avx512": "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
    }

# No -ffast-math: the kernels rely on NaN, and on the order of their sums.
COMPILE_FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -fno-math-errno -fno-strict-aliasing"

# Compiling to PTX once, and assembling that for each GPU, keeps the build short. A later GPU
# assembles the PTX itself.
CUDA_PTX = "compute_80"
CUDA_GPUS = ("sm_80", "sm_90", "sm_100")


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
        for source in sorted(CSRC.glob("cpu/*/*.cpp")):
            variables = {"isa": f"-DRG_ISA={name} {isa}"}
            objects += writer.build(
                f"{name}/{source.stem}.o", "compile", str(source), variables=variables
            )
    writer.build(str(module), "link", objects)


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = ([f"{home}/bin/nvcc"] if home else []) + ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def write_cuda_build(writer: ninja.Writer, module: Path) -> None:
    if (nvcc := find_nvcc()) is None:
        raise CompileError("nvcc was not found: set CUDA_HOME")
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    code = ",".join([gpu for gpu in CUDA_GPUS if gpu in known] + [CUDA_PTX])
    target = shlex.quote(f"-gencode=arch={CUDA_PTX},code=[{code}]")
    nvcc = shlex.quote(nvcc)
    flags = f"-std=c++17 -O2 -Xcompiler=-fPIC,-fvisibility=hidden {target} {include_flags()}"
    writer.rule(
        "compile", f"{nvcc} {flags} -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc"
    )
    # With its own hidden copy of the runtime, the module loads beside any torch and with no driver.
    linking = "-shared -cudart=static -Xlinker=--exclude-libs,ALL"
    writer.rule("link", f"{nvcc} {linking} {target} $in -o $out")
    objects = []
    for source in sorted([*CSRC.glob("cuda/*.cpp"), *CSRC.glob("cuda/*.cu")]):
        objects += writer.build(f"{source.stem}.o", "compile", str(source))
    writer.build(str(module), "link", objects)


BUILDS = {"rgkernels._cpu": write_cpu_build, "rgkernels._cuda": write_cuda_build}


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp, ext.name)
        folder.mkdir(parents=True, exist_ok=True)
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        try:
            with open(folder / "build.ninja", "w") as file:
                BUILDS[ext.name](ninja.Writer(file), module)
            subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        except (subprocess.CalledProcessError, OSError) as error:
            module.unlink(missing_ok=True)  # an older build must not pass for this one
            raise CompileError(str(error)) from error


def extensions() -> list[Extension]:
    optional = os.environ.get("RGKERNELS_REQUIRE_BUILD") != "1"
    modules = [Extension("rgkernels._cpu", sources=[], optional=optional)]
    cuda = os.environ.get("RGKERNELS_BUILD_CUDA")
    if cuda == "1" or (cuda != "0" and sys.platform == "linux" and find_nvcc()):
        modules.append(Extension("rgkernels._cuda", sources=[], optional=cuda != "1"))
    return modules


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": NinjaBuild},
)
