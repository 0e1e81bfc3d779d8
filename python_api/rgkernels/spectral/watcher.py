"""Running WeightWatcher on one matrix, with none of its side effects."""

import io
import logging
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor, nn

MIN_EIGENVALUES = 8  # WeightWatcher passes over a smaller layer


def watch(matrix: Tensor, randomize: bool) -> dict[str, Any]:
    """WeightWatcher's row for a float32 CPU matrix. If it raised, `status` has the error."""
    with _contained():
        from weightwatcher import RMT_Util, weightwatcher

        # It would pool a convolution's eigenvalues and skip other layers, so each is a Linear here.
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.out_features, layer.in_features = matrix.shape
        layer.weight = nn.Parameter(matrix, requires_grad=False)
        # Where it sees a GPU it reads weights as float16, and its "fast" SVD runs there.
        with (
            patch.object(weightwatcher, "torch_T_to_np", Tensor.numpy, create=True),
            patch.object(RMT_Util, "KernelDensity", _RememberedDensity, create=True),
        ):
            try:
                details = weightwatcher.WeightWatcher(model=nn.Sequential(layer)).analyze(
                    ERG=True,
                    randomize=randomize,
                    savefig=False,
                    svd_method="accurate",
                    max_N=sys.maxsize,
                    max_evals=sys.maxsize,
                )
            except Exception as error:  # it raises plain Exception
                return {"status": f"{type(error).__name__}: {error}"}
    return details.to_dict("records")[0] if len(details) else {"status": "no result"}


class _RememberedDensity:
    """scikit-learn's KernelDensity. To count traps, the same one is fitted some 200 times."""

    def __init__(self, **options: Any) -> None:
        self._options = tuple(options.items())

    def fit(self, column: np.ndarray) -> "_RememberedDensity":
        self._samples = column.astype(float).tobytes()
        return self

    def score_samples(self, column: np.ndarray) -> np.ndarray:
        return _log_density(self._options, self._samples, column.astype(float).tobytes())


@lru_cache(maxsize=1)
def _log_density(options: tuple[tuple[str, Any], ...], samples: bytes, points: bytes) -> np.ndarray:
    from sklearn.neighbors import KernelDensity

    density = KernelDensity(**dict(options)).fit(np.frombuffer(samples)[:, None])
    return density.score_samples(np.frombuffer(points)[:, None])


@contextmanager
def _contained() -> Iterator[None]:
    """Silence, and a fixed random stream; afterwards the process is as it was."""
    root = logging.getLogger()
    levels = {logger: logger.level for logger in (root, logging.getLogger("matplotlib"))}
    handlers, disabled = root.handlers[:], root.manager.disable
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    sink = io.StringIO()
    try:
        logging.disable(logging.CRITICAL)
        np.random.seed(0)
        with (
            warnings.catch_warnings(),
            np.errstate(all="ignore"),
            redirect_stdout(sink),
            redirect_stderr(sink),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        root.handlers[:] = handlers
        for logger, level in levels.items():
            logger.setLevel(level)
        logging.disable(disabled)
