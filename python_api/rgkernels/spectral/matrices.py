"""The spectra of plain matrices: eigenvalues, WeightWatcher's fit, and the columns added to it."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from rgkernels.core.correction import matrix_shape
from rgkernels.core.operands import COMPUTE_DTYPE
from rgkernels.ops.checks import has_own_storage
from rgkernels.spectral.eigenvalues import eigenvalues_of_each
from rgkernels.spectral.shells import shell_columns
from rgkernels.spectral.table import ALL_ZEROS, FIT_COLUMNS, OK, WATCHED_COLUMNS, Row, Spectrum
from rgkernels.spectral.watcher import MIN_EIGENVALUES, watch

_LEAST_COUNT = 3
_BATCH_ENTRIES = 1 << 25  # matrices are analysed side by side until they hold this many


def spectra(weights: Iterable[Tensor], randomize: bool, ridge: float) -> Iterator[Spectrum]:
    """Each weight's analysis, as one flattened matrix. Few of them are held at once."""
    batch: list[tuple[Row, np.ndarray | None]] = []
    entries = 0
    for weight in weights:
        batch.append(_prepared(weight))
        entries += weight.numel()
        if entries >= _BATCH_ENTRIES:
            yield from _batch_spectra(batch, randomize, ridge)
            batch, entries = [], 0
    yield from _batch_spectra(batch, randomize, ridge)


def _prepared(weight: Tensor) -> tuple[Row, np.ndarray | None]:
    """The start of its row and its float32 matrix, or a whole row that says why it has none."""
    width, height = sorted(matrix_shape(weight.shape))
    row: Row = {"N": height, "M": width}
    if weight.is_complex():
        why = "complex"
    elif weight.dtype not in COMPUTE_DTYPE or not has_own_storage(weight):
        why = "quantized"
    elif weight.is_meta:
        why = "on the meta device"
    elif width < MIN_EIGENVALUES:
        why = f"fewer than {MIN_EIGENVALUES} eigenvalues"
    else:
        flat = weight.detach().to_dense().to("cpu", torch.float32).flatten(1).contiguous()
        least, most = flat.aminmax()
        if not (least.isfinite() and most.isfinite()):
            why = "not finite"
        elif least == most == 0:
            why = ALL_ZEROS
        else:
            return row, flat.numpy(force=True)
    return {**row, "status": why}, None


def _batch_spectra(
    batch: list[tuple[Row, np.ndarray | None]], randomize: bool, ridge: float
) -> Iterator[Spectrum]:
    values = iter(eigenvalues_of_each([matrix for _, matrix in batch if matrix is not None]))
    for row, matrix in batch:
        yield (
            Spectrum(row)
            if matrix is None
            else _fitted(row, matrix, next(values), randomize, ridge)
        )


def _fitted(
    row: Row, matrix: np.ndarray, values: np.ndarray, randomize: bool, ridge: float
) -> Spectrum:
    positive = values[values > values[-1] * (row["N"] * np.finfo(float).eps) ** 2][::-1]
    if len(positive) < _LEAST_COUNT:
        return Spectrum({**row, "status": f"fewer than {_LEAST_COUNT} positive eigenvalues"})
    watched = watch(matrix, values, randomize)
    if why := _failure(watched):
        return Spectrum({**row, "status": f"WeightWatcher: {why}"})

    scaled = positive * (row["M"] / positive.sum())
    counts = [watched["num_pl_spikes"], watched["detX_num"]]
    rank = int(np.clip(counts, _LEAST_COUNT, len(scaled)).sum()) // 2
    retained = scaled[:rank]
    row = row | {key: watched[key] for key in WATCHED_COLUMNS | FIT_COLUMNS if key in watched}
    row["midpoint_rank"] = rank
    row["midpoint_residual"] = float(np.log(retained.clip(min=ridge * retained[0])).mean())
    return Spectrum({**row, **shell_columns(retained), "status": OK}, scaled.tolist())


def _failure(watched: Row) -> str:
    """Why WeightWatcher's values mean nothing. It fills a failed fit's columns with -1."""
    if watched["status"] not in ("success", "failed"):
        return watched["status"]
    if watched["status"] == "failed" or not 1 < watched["alpha"] < np.inf:
        return "its power-law fit failed"
    return "its fit of the shuffled matrix failed" if watched.get("num_traps", 0) < 0 else ""
