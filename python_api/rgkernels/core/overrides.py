"""What the user has put in place of the fixed rules: a back end, an engine or a tuning table."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch

from rgkernels.core.tables import ENGINES, Choice, Table, architecture, read_table


class Overrides(NamedTuple):
    backend: str | None = None
    engine: str | None = None
    table: Table | None = None
    checks_steps: bool = False
    instruction_set: str | None = None

    def table_for(self, device: torch.device) -> Table | None:
        """The table, if it is for this kind of device."""
        table = self.table
        if table is None or table.device != device.type:
            return None
        if table.architecture != architecture(device):
            raise RuntimeError(
                f"The tuning table is for {table.architecture}, but {device} is "
                f"{architecture(device)}: run `rgkernels tune` here, or unset RGKERNELS_TUNING."
            )
        return table

    def choice(self, device: torch.device, rows: int, cols: int) -> Choice | None:
        """What was asked for a matrix of this shape, if anything."""
        table = self.table_for(device)
        tuned = table.choice(rows, cols) if table else None
        if self.engine and not (tuned and tuned.engine == self.engine):
            return Choice(self.engine)
        return tuned


_in_this_thread: ContextVar[dict[str, Any] | None] = ContextVar("rgkernels", default=None)


# A step asks several times, and `os.environ.get` takes a microsecond for each name that is unset.
_ENVIRONMENT: Any = os.environ
_NAMES = ("BACKEND", "ENGINE", "TUNING", "CHECK", "CPU_ISA")
_KEYS = [_ENVIRONMENT.encodekey(f"RGKERNELS_{name}") for name in _NAMES]


def overrides() -> Overrides:
    found = _of_process(*map(_ENVIRONMENT._data.get, _KEYS))
    local = _in_this_thread.get()
    return found._replace(**local) if local else found


@contextmanager
def overriding(**fields: Any) -> Iterator[None]:
    """Set some fields of `Overrides` in this thread."""
    token = _in_this_thread.set((_in_this_thread.get() or {}) | fields)
    try:
        yield
    finally:
        _in_this_thread.reset(token)


@cache
def _of_process(*values: Any) -> Overrides:
    backend, engine, path, check, isa = (os.fsdecode(value) if value else None for value in values)
    if engine and engine not in ENGINES:
        raise ValueError(f"RGKERNELS_ENGINE takes one of {', '.join(ENGINES)}, not {engine!r}")
    return Overrides(
        backend, engine, read_table(path) if path else None, check not in (None, "0"), isa
    )


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
