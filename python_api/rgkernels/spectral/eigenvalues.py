"""The eigenvalues of W^T W, in float64."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from threadpoolctl import threadpool_limits

# Below this ratio to the largest, an eigenvalue of the Gram matrix has under four good digits.
_GRAM_RESOLUTION = 1e-12


def eigenvalues_of(matrix: np.ndarray) -> np.ndarray:
    """In ascending order. Only a matrix that is nearly singular takes an SVD."""
    tall = (matrix if len(matrix) >= matrix.shape[1] else matrix.T).astype(np.float64)
    values = np.linalg.eigvalsh(tall.T @ tall)
    if values[0] > _GRAM_RESOLUTION * values[-1]:
        return values
    return np.linalg.svd(tall, compute_uv=False)[::-1] ** 2


def eigenvalues_of_each(matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Side by side on torch's number of threads, which one eigenproblem cannot keep busy."""
    threads = torch.get_num_threads()
    workers = max(1, min(threads, len(matrices)))
    with threadpool_limits(threads // workers, "blas"), ThreadPoolExecutor(workers) as pool:
        return list(pool.map(eigenvalues_of, matrices))
