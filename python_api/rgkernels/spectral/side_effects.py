"""Keeping the libraries that an analysis uses from changing the process."""

import io
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np


@contextmanager
def python_random_kept() -> Iterator[None]:
    """Importing rich draws from Python's generator, and WeightWatcher's imports include it."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def fixed_shuffles() -> Iterator[None]:
    """WeightWatcher shuffles with NumPy's global generator."""
    state = np.random.get_state(legacy=False)
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(state)


@contextmanager
def silence() -> Iterator[None]:
    """Importing WeightWatcher reconfigures logging and warnings, and it prints."""
    root = logging.getLogger()
    levels = {logger: logger.level for logger in (root, logging.getLogger("matplotlib"))}
    handlers, disabled = root.handlers[:], root.manager.disable
    sink = io.StringIO()
    try:
        logging.disable(logging.CRITICAL)
        with (
            warnings.catch_warnings(),
            np.errstate(all="ignore"),
            redirect_stdout(sink),
            redirect_stderr(sink),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        root.handlers[:] = handlers
        for logger, level in levels.items():
            logger.setLevel(level)
        logging.disable(disabled)
