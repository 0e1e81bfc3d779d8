"""Builds the kernels with ninja, as docs/installing.md describes. Nothing here imports torch.

A module that cannot be built leaves `<name>.failure.txt` in its place. The package then runs on its
torch fallback, and its warning quotes that file's first line.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"

# name: flags, and its newest instruction, which an assembler older than the compiler may lack.
# Least capable first: of an inline function that several objects hold, the linker keeps the first
# copy, which every later instruction set can run. csrc/cpu/instruction_sets.cpp picks at run time.
X86_INSTRUCTION_SETS = {
    "avx2": ("-mavx2 -mfma -mf16c", "vpmaddwd %ymm0, %ymm0, %ymm0"),
    "avx_vnni": ("-mavx2 -mfma -mf16c -mavxvnni", "{vex} vpdpwssd %ymm0, %ymm0, %ymm0"),
    "avx512": (
        "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni",
        "vpdpwssd %zmm0, %zmm0, %zmm0",
    ),
}

# No -ffast-math: the kernels rely on NaN, and on the order of their sums.
COMPILE_FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -fno-math-errno -fno-strict-aliasing"

# Compiling to PTX once, and assembling that for each GPU, keeps the build short. A later GPU
# assembles the PTX itself.
CUDA_PTX = "compute_80"
CUDA_GPUS = ("sm_80", "sm_90", "sm_100")

# A line in which a compiler, an assembler, nvcc or a linker says what went wrong.
DIAGNOSTIC = re.compile(r"^.*(\b(error|fatal) *:|\bld: (?!warning)).*$", re.I | re.M)


def include_flags() -> str:
    folders = (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    return shlex.join(f"-I{folder}" for folder in folders)


def compiles(command: str, source: str, folder: Path) -> bool:
    (folder / "probe.cpp").write_text(source + "\n")
    probe = f"{command} -c probe.cpp -o probe.o"
    return subprocess.run(probe, shell=True, cwd=folder, capture_output=True).returncode == 0


def instruction_sets(compiler: str, folder: Path) -> dict[str, str]:
    """The flags of each instruction set that this compiler and its assembler know."""
    known = {"portable": ""}
    if platform.machine().lower() in ("x86_64", "amd64"):
        for name, (flags, instruction) in X86_INSTRUCTION_SETS.items():
            if compiles(f"{compiler} {flags}", f'void f() {{ asm("{instruction}"); }}', folder):
                known[name] = flags
            else:
                print(f"Leaving out the {name} kernels, which this compiler cannot build.")
    return known


def threading_flag(compiler: str, folder: Path) -> str:
    """GCC's OpenMP is the one that torch loads on Linux, so the two share their threads.

    Any other would bring a second pool, and the kernels then start plain threads instead.
    """
    gcc_only = "#include <omp.h>\n#ifdef __clang__\n#error\n#endif"
    shared = platform.system() == "Linux" and compiles(f"{compiler} -fopenmp", gcc_only, folder)
    return "-fopenmp" if shared else "-pthread"


def escaped(path: Path) -> str:
    """ninja's writer escapes the spaces in a path, but not a dollar sign."""
    return ninja.escape(str(path))


def write_rules(writer: ninja.Writer, compile: str, link: str) -> None:
    compile = f"{ninja.escape(compile)} $isa -MMD -MF $out.d -c $in -o $out"
    writer.rule("compile", compile, depfile="$out.d", deps="gcc")
    writer.rule("link", f"{ninja.escape(link)} $in -o $out")


def write_cpu_build(writer: ninja.Writer, folder: Path, module: Path) -> None:
    if platform.system() == "Windows":
        raise CompileError("the kernels are for Linux and macOS; on Windows, WSL can run them")
    compiler = os.environ.get("CXX") or "c++"
    program, *arguments = shlex.split(compiler)
    if (found := shutil.which(program)) is None:
        raise CompileError(
            f"the compiler {program} was not found; install a C++17 compiler, or name one in CXX"
        )
    compiler = shlex.join([os.path.abspath(found), *arguments])  # it runs in `folder`
    user_flags = os.environ.get("CXXFLAGS", "")
    threads = threading_flag(f"{compiler} {user_flags}", folder)
    known = instruction_sets(f"{compiler} {user_flags}", folder)
    linking = "-undefined dynamic_lookup" if platform.system() == "Darwin" else ""
    write_rules(
        writer,
        compile=f"{compiler} {COMPILE_FLAGS} {threads} {include_flags()} {user_flags}",
        link=f"{compiler} -shared {threads} {linking} {os.environ.get('LDFLAGS', '')}",
    )
    objects = []
    variables = {"isa": " ".join(f"-DRG_BUILT_{name.upper()}" for name in known)}
    for source in sorted(CSRC.glob("cpu/*.cpp")):
        objects += writer.build(f"{source.stem}.o", "compile", escaped(source), variables=variables)
    for name, flags in known.items():
        variables = {"isa": f"-DRG_ISA={name} {flags}"}
        for source in sorted(CSRC.glob("cpu/*/*.cpp")):
            target = f"{name}/{source.stem}.o"
            objects += writer.build(target, "compile", escaped(source), variables=variables)
    writer.build(escaped(module), "link", objects)


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    places = ([f"{home}/bin/nvcc"] if home else []) + ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for found in filter(None, map(shutil.which, places)):
        return os.path.abspath(found)
    raise CompileError("nvcc was not found; install version 12.1 or later, or set CUDA_HOME")


def write_cuda_build(writer: ninja.Writer, folder: Path, module: Path) -> None:
    if platform.system() != "Linux":
        raise CompileError("the CUDA kernels are for Linux")
    nvcc = find_nvcc()
    known = output_of([nvcc, "--list-gpu-code"]).split()
    code = ",".join([gpu for gpu in CUDA_GPUS if gpu in known] + [CUDA_PTX])
    nvcc = shlex.join([nvcc, f"-gencode=arch={CUDA_PTX},code=[{code}]"])
    write_rules(
        writer,
        compile=f"{nvcc} -std=c++17 -O2 -Xcompiler=-fPIC,-fvisibility=hidden {include_flags()}",
        # With a hidden copy of the runtime, the module loads beside any torch and with no driver.
        link=f"{nvcc} -shared -cudart=static -Xlinker=--exclude-libs,ALL",
    )
    objects = []
    for source in sorted([*CSRC.glob("cuda/*.cpp"), *CSRC.glob("cuda/*.cu")]):
        objects += writer.build(f"{source.stem}.o", "compile", escaped(source))
    writer.build(escaped(module), "link", objects)


BUILDS = {"rgkernels._cpu": write_cpu_build, "rgkernels._cuda": write_cuda_build}


def output_of(command: list[str]) -> str:
    """If `command` fails, the error is a line that says why, and then all of its output."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        diagnostic = DIAGNOSTIC.search(output)
        reason = diagnostic[0] if diagnostic else f"{Path(command[0]).name} failed"
        raise CompileError(f"{reason}\n\n{output}")
    return output


class NinjaBuild(build_ext):
    def run(self) -> None:
        # What stays in the list is what setuptools expects to find.
        self.extensions = [ext for ext in self.extensions if self.builds(ext)]

    def builds(self, ext: Extension) -> bool:
        folder = Path(self.build_temp, ext.name)
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        failure = module.with_name(f"{ext.name.partition('.')[2]}.failure.txt")
        for needed in (folder, module.parent):
            needed.mkdir(parents=True, exist_ok=True)
        try:
            with open(folder / "build.ninja", "w", encoding="utf-8") as file:
                BUILDS[ext.name](ninja.Writer(file), folder, module)
            print(output_of([os.path.join(ninja.BIN_DIR, "ninja"), "-C", str(folder)]))
        except (CompileError, OSError) as error:
            module.unlink(missing_ok=True)  # an older build must not pass for this one
            failure.write_text(str(error), encoding="utf-8")
            message = f"{ext.name} could not be built: {error}"
            if not ext.optional:
                raise CompileError(message) from error
            self.warn(message)
            return False
        failure.unlink(missing_ok=True)
        return True


def extensions() -> list[Extension]:
    optional = os.environ.get("RGKERNELS_REQUIRE_BUILD") != "1"
    modules = [Extension("rgkernels._cpu", sources=[], optional=optional)]
    if (cuda := os.environ.get("RGKERNELS_BUILD_CUDA")) != "0":
        modules.append(Extension("rgkernels._cuda", sources=[], optional=cuda != "1"))
    return modules


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": NinjaBuild},
)
