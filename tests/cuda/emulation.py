"""The cuda back end on CPU tensors: its CUDA kernels built for the host, its Triton interpreted."""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sysconfig
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import rgkernels
from rgkernels.backends.cuda import guard, runtime
from rgkernels.core import overrides
from rgkernels.ops import dispatch

ROOT = Path(__file__).parents[2]
HOST = Path(__file__).parent / "host"
STREAM = 0x5EED
# A misaligned vector access, which a GPU would refuse, ends the process. The C library's checked
# longjmp would refuse to switch between fibers.
FLAGS = "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE"
SANITIZE = "-fsanitize=alignment,bounds"
OPTIONS = {".cpp": "-O0", ".cu": f"-x c++ -O1 {SANITIZE} -fno-sanitize-recover=all"}

_passed = defaultdict(set)  # probes run once for all tests, and apart from any real device's


@cache
def host_module():
    """rgkernels._cuda, built against the headers in host/. It is kept in build/ between runs."""
    pybind11 = pytest.importorskip("pybind11")
    csrc = ROOT / "csrc"
    files = sorted([*HOST.iterdir(), *csrc.glob("cuda/*"), *csrc.glob("common/*")])
    inputs = [FLAGS, *OPTIONS.values(), *(file.read_text() for file in files)]
    digest = hashlib.sha256("".join(inputs).encode()).hexdigest()[:16]
    path = ROOT / "build" / "host" / f"{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _build(path, [HOST, csrc, pybind11.get_include(), sysconfig.get_path("include")])
    spec = importlib.util.spec_from_file_location("_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build(path, includes):
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {FLAGS}")
    objects = []
    for source in ROOT.glob("csrc/cuda/*"):
        if options := OPTIONS.get(source.suffix):
            objects.append(path.with_name(f"{source.stem}.o"))
            command = [*compiler, *options.split(), *(f"-I{folder}" for folder in includes)]
            subprocess.run([*command, "-c", source, "-o", objects[-1]], check=True)
    draft = path.with_name("draft")
    subprocess.run([*compiler, "-shared", SANITIZE, *objects, "-o", draft], check=True)
    draft.rename(path)


def host_variable(name):
    """`launches` or `last_stream` of host/cuda_runtime.h."""
    return ctypes.c_int64.in_dll(ctypes.CDLL(host_module().__spec__.origin), name).value


@contextmanager
def interpreted_triton():
    """What TRITON_INTERPRET=1 does, but for one test: that variable is read once, on import."""
    triton = pytest.importorskip("triton")
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter needs numpy below 2.4")
    from triton.runtime import interpreter

    interpreted = cache(interpreter.InterpretedFunction)

    def run(kernel, *args, **kwargs):
        with np.errstate(all="ignore"):
            interpreted(kernel.fn).run(*args, **kwargs)

    def call(function, *args, **kwargs):
        return interpreted(function.fn).rewrite()(*args, **kwargs)

    with ExitStack() as stack:
        # Each launch would replace the language with the interpreter's anew, which takes longest.
        for function in (runtime.triton_kernels().gram, triton.language.sum):
            stack.callback(interpreter._patch_lang(function.fn).restore)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(interpreter, "_patch_lang", lambda function: interpreter._LangPatchScope())
        patch.setattr(triton.JITFunction, "run", run)
        patch.setattr(triton.JITFunction, "__call__", call)
        yield


@contextmanager
def emulated_gpu():
    """Make the CPU look like an H100 to the cuda back end, and the one that it dispatches to."""
    with pytest.MonkeyPatch.context() as patch, interpreted_triton():
        patch.setattr(runtime, "extension", host_module)
        patch.setattr(runtime, "unsupported", lambda device: None)
        patch.setattr(runtime, "capability", lambda device: (9, 0))
        patch.setattr(overrides, "architecture", lambda device: "sm_90")
        patch.setattr(runtime, "current", lambda device: nullcontext())
        patch.setattr(runtime, "stream", lambda device: STREAM)
        patch.setattr(runtime, "is_capturing", lambda device: False)
        patch.setattr(guard, "_passed", _passed)
        patch.setattr(guard, "_failures", {})
        patch.setattr(dispatch, "device_kind", lambda device: "cuda")
        yield torch.device("cpu")


@contextmanager
def emulated_backend():
    """Force the cuda back end on CPU tensors, and yield their device."""
    with emulated_gpu() as device, rgkernels.use_backend("cuda"):
        yield device
