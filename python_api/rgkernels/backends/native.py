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
        package = Path(__file__).parents[1]
        if (failure := package / f"{name}.failure.txt").exists():  # written by setup.py
            reason, *log = failure.read_text(encoding="utf-8").splitlines()
            rest = f"; {failure} has the whole log" if log else ""
            return f"{name} could not be built when it was installed ({reason}){rest}"
        if ((root := package.parents[1]) / "setup.py").exists():
            return (
                f"it was imported from the source tree {root}, where {name} is not built: "
                f"run `pip install -e .` there with {compiler}"
            )
        return f"{name} was left out when it was installed: reinstall it with {compiler}"
    except ImportError as error:
        return f"its compiled kernels do not load ({error}): reinstall it"


def settings_row(settings: Settings, lr: float) -> Row:
    return (settings.stages, lr, *settings[3:-1])


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Tell autograd of writes through a pointer, so that a stale graph raises as it should."""
    torch.autograd.graph.increment_version(tensors)
