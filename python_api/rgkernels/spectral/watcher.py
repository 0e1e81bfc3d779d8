"""Running WeightWatcher on one matrix, with none of its side effects."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from rgkernels.spectral.eigenvalues import eigenvalues_of
from rgkernels.spectral.side_effects import fixed_shuffles, python_random_kept, silence

MIN_EIGENVALUES = 8  # WeightWatcher passes over a smaller layer


def watch(matrix: np.ndarray, eigenvalues: np.ndarray, randomize: bool) -> dict[str, Any]:
    """WeightWatcher's row for a float32 matrix, which it fits on these ascending `eigenvalues`.

    If it raised, `status` has the error.
    """
    with silence(), fixed_shuffles() if randomize else nullcontext(), _patched(eigenvalues):
        from weightwatcher import WeightWatcher

        # It would pool a convolution's eigenvalues and skip other layers, so each is a Linear here.
        layer = nn.Linear(0, 0, bias=False, device="cpu")  # an empty one draws no random numbers
        layer.out_features, layer.in_features = matrix.shape
        layer.weight = nn.Parameter(torch.from_numpy(matrix), requires_grad=False)
        try:
            details = WeightWatcher(model=nn.Sequential(layer)).analyze(
                ERG=True,
                randomize=randomize,
                savefig=False,
                max_N=sys.maxsize,
                max_evals=sys.maxsize,
            )
        except Exception as error:  # it raises plain Exception
            return {"status": f"{type(error).__name__}: {error}"}
    return details.to_dict("records")[0] if len(details) else {"status": "no result"}


@contextmanager
def _patched(eigenvalues: np.ndarray) -> Iterator[None]:
    """WeightWatcher with other arithmetic in a few places. Its fits and definitions stand."""
    with python_random_kept():
        from weightwatcher import RMT_Util, __version__, weightwatcher

    largest, smallest = np.sqrt(eigenvalues[[-1, 0]])
    spectrum = (eigenvalues.copy(), largest, smallest, np.nan)  # the last is a rank loss, unused
    patches = [
        (weightwatcher, "torch_T_to_np", Tensor.numpy),  # beside a GPU it would read float16
        (weightwatcher.WeightWatcher, "combined_eigenvalues", lambda *_: spectrum),
        (weightwatcher, "svd_vals", lambda shuffled, **_: np.sqrt(eigenvalues_of(shuffled))),
        (weightwatcher, "detX_constraint", det_x_count),
        (RMT_Util, "KernelDensity", _RememberedDensity),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            if not hasattr(owner, name):
                raise RuntimeError(
                    f"weightwatcher {__version__} has no {name}, which rgkernels must replace: "
                    "install weightwatcher==0.7.7"
                )
            stack.enter_context(patch.object(owner, name, replacement))
        yield


def det_x_count(eigenvalues: np.ndarray, rescale: bool = False) -> tuple[int, int]:
    """How many of the largest it takes to bring their product below 1, and the last one's place.

    WeightWatcher multiplies them, which underflows from about 4,096. This sums their logarithms.
    They ascend, and it has already scaled them to a mean of 1.
    """
    assert not rescale
    size = len(eigenvalues)
    if not eigenvalues[0] < eigenvalues[-1]:
        return 0, 0
    (below_one,) = np.nonzero(np.log(eigenvalues[:0:-1]).cumsum() < 0)
    count = int(below_one[0]) + 1 if len(below_one) else size
    return count, max(size - count, 1)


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
