"""Loading a compiled module, and describing tensors to it as csrc/common/binding.h reads them."""

import importlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgkernels.operands import Settings, Slot

DTYPE_CODE = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}

Row = tuple[Any, ...]


@cache
def load_extension(name: str, compiler: str) -> Any:
    """The module `rgkernels.<name>`, or a string that says why it cannot be had."""
    try:
        return importlib.import_module(f"rgkernels.{name}")
    except ModuleNotFoundError:
        root = Path(__file__).parents[2]
        if (root / "setup.py").exists():
            return (
                f"it was imported from the source tree {root}, where {name} is not built: "
                f"start Python in another folder, or run `pip install -e .` there with {compiler}"
            )
        return (
            f"{name} was not compiled when it was installed: install {compiler}, then "
            "reinstall with RGKERNELS_REQUIRE_BUILD=1 and --no-cache-dir"
        )
    except ImportError as error:
        return f"its compiled kernels do not load ({error}): reinstall it"


def settings_row(settings: Settings, lr: float) -> Row:
    return (settings.method, lr, *settings[3:])


def slot_rows(slots: Sequence[Slot]) -> list[Row]:
    code = DTYPE_CODE
    return [
        (
            slot.layout.packed,
            slot.index,
            slot.origin,
            slot.param.data_ptr(),
            code[slot.param.dtype],
            slot.grad.data_ptr(),
            code[slot.grad.dtype],
            slot.momentum.data_ptr(),
            code[slot.momentum.dtype],
            0 if slot.estimator is None else slot.estimator.data_ptr(),
            0 if slot.residual is None else slot.residual.data_ptr(),
            0 if slot.direction is None else slot.direction.data_ptr(),
            0 if slot.second_moment is None else slot.second_moment.data_ptr(),
            0 if slot.step is None else slot.step.data_ptr(),
        )
        for slot in slots
    ]


def stack_rows(stacks: Sequence[Tensor]) -> list[Row]:
    return [(s.data_ptr(), DTYPE_CODE[s.dtype], *s.shape, *s.stride()[:2]) for s in stacks]


def signs_rows(
    values: Sequence[Tensor], bits: Sequence[Tensor], scales: Sequence[Tensor], keys: Sequence[int]
) -> list[Row]:
    return [
        (v.data_ptr(), DTYPE_CODE[v.dtype], v.numel(), packed.data_ptr(), scale.data_ptr(), key)
        for v, packed, scale, key in zip(values, bits, scales, keys, strict=True)
    ]


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Tell autograd of writes through a pointer, so that a stale graph raises as it should."""
    torch.autograd.graph.increment_version(tensors)
