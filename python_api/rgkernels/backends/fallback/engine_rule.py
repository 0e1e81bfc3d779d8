"""In which dtype torch's own products take a matrix: a fixed rule on the device and the shape."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from rgkernels.backends import Engine
from rgkernels.backends.float16 import fits_float16
from rgkernels.backends.library import has_full_float32
from rgkernels.core.iteration import Iteration
from rgkernels.core.overrides import overrides
from rgkernels.core.plans import ARITHMETIC, PLAIN, Plan, best_plan, long_runs
from rgkernels.core.tables import architecture

ENGINES = ("float16", "bfloat16", "float32")
# Below this side bfloat16's errors hardly average out, and float32 costs a CPU little more.
_MIN_BFLOAT16_SIDE = 128
# From here the Gram form saves more products than bfloat16, which cannot bear it, gains in rate.
MAX_BFLOAT16_ASPECT = 12


def describe(device: torch.device, to_the_bit: bool) -> str:
    large = _default(device, 1024, 1024)
    return f"torch's {large} products" + f" on {architecture(device)}" * to_the_bit


def engines(stacks: Sequence[Tensor], iteration: Iteration) -> list[Engine]:
    return [engine_for(s.device, s.dtype, s.shape[1], s.shape[2], iteration) for s in stacks]


def engine_for(
    device: torch.device, dtype: torch.dtype, rows: int, cols: int, iteration: Iteration
) -> Engine:
    if iteration.precision == "exact":
        return Engine("svd", ())
    name = "float64" if dtype == torch.float64 else iteration.precision
    if name == "auto":
        asked = overrides().choice(device, rows, cols)
        name = asked.engine if asked and asked.engine in ENGINES else _default(device, rows, cols)
    if name == "float16" and not fits_float16(iteration):
        name = "float32"
    return Engine(name, _plan(name, device, rows, cols, iteration))


def _plan(name: str, device: torch.device, rows: int, cols: int, iteration: Iteration) -> Plan:
    if name == "bfloat16":  # a run rounds X less often, which keeps it ahead of the plain iteration
        return long_runs(iteration, ARITHMETIC[name])
    shortened = name == "float32" and not has_full_float32(device)
    return best_plan(iteration, PLAIN if shortened else ARITHMETIC[name], rows, cols)


def _default(device: torch.device, rows: int, cols: int) -> str:
    if device.type != "cpu":
        return "float16" if _has_fast_float16(device) else "float32"
    short, long = sorted((rows, cols))
    fast = short >= _MIN_BFLOAT16_SIDE and long < MAX_BFLOAT16_ASPECT * short and _has_bfloat16()
    return "bfloat16" if fast else "float32"


@cache
def _has_fast_float16(device: torch.device) -> bool:
    """NVIDIA's GPUs have had tensor cores since compute capability 7."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return not nvidia or torch.cuda.get_device_capability(device)[0] >= 7


@cache
def _has_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated. With them it is 2 to 4 times float32."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("bf16")) and _onednn_has_bfloat16()


@cache
def has_amx() -> bool:
    """Whether torch multiplies bfloat16 on Intel's matrix units, which the kernel must allow."""
    present = torch.cpu.get_capabilities().get("amx_bf16")
    return bool(present and _onednn_has_bfloat16() and torch.cpu._init_amx())


def _onednn_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
