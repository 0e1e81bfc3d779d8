"""Loading a compiled module, and what its callers share."""

import importlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.operands import Settings

Row = tuple[Any, ...]


@cache
def load_extension(name: str, compiler: str) -> Any:
    """The module `rgkernels.<name>`, or a string that says why it cannot be had."""
    try:
        return importlib.import_module(f"rgkernels.{name}")
    except ModuleNotFoundError:
        root = Path(__file__).parents[3]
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


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Tell autograd of writes through a pointer, so that a stale graph raises as it should."""
    torch.autograd.graph.increment_version(tensors)
