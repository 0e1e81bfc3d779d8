"""A layer's spectrum with WeightWatcher's two boundaries, and the table of them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rgkernels.core.correction import DEFAULT_RIDGE, matrix_shape
from rgkernels.distributed.gather import map_gathered
from rgkernels.spectral.layers import NO_LAYERS, Model, layer_weights, reusable

if TYPE_CHECKING:
    import pandas as pd
    from torch.distributed import ProcessGroup

OK = "ok"
ALL_ZEROS = "all zeros"
_LEAST_COUNT = 3

# Each column's dtype. All of them can hold a missing value.
_COLUMNS = {
    "status": "object",
    "N": "Int64",
    "M": "Int64",
    "alpha": "float64",
    "detX_num": "Int64",
    "num_pl_spikes": "Int64",
    "ERG_gap": "Int64",
    "num_traps": "Int64",
    "midpoint_rank": "Int64",
    "midpoint_residual": "float64",
    "beta_E": "float64",
    "shell_energy_rms": "float64",
    "adjacent_shell_rms": "float64",
    "shells_reliable": "boolean",
}
_WATCHED = ("alpha", "detX_num", "num_pl_spikes", "ERG_gap", "num_traps")


class Spectrum(NamedTuple):
    """One layer's analysis."""

    row: dict[str, Any]  # without the columns that are missing
    eigenvalues: list[float]  # the positive ones, largest first, scaled so that all M average 1


def analyze(model: Model, randomize: bool = True) -> "pd.DataFrame":
    """WeightWatcher's diagnostics of each Linear, convolution and attention weight.

    No value is ever substituted: a layer that fails has a `status` that says why, and missing
    values. Logging, warnings, output and random generators are left as they were.

    Args:
        model: a module, its named parameters or a state dict. If it is sharded, every process
            must make this call.
        randomize: also shuffle each matrix to count `num_traps`, which takes far longer.

    Returns:
        A table with a row for each matrix, indexed by parameter name.
    """
    weights = layer_weights(reusable(model))
    if not weights:
        raise ValueError(f"There is nothing to analyze: {NO_LAYERS}.")
    return table(spectra_of(weights, randomize), randomize)


def spectra_of(
    weights: Mapping[str, Tensor],
    randomize: bool,
    ridge_relative: float = DEFAULT_RIDGE,
    process_group: "ProcessGroup | None" = None,
) -> dict[str, Spectrum]:
    """Each weight's analysis. Processes share the work, and all get the same result."""
    spectra = map_gathered(
        lambda _, wholes: [spectrum_of(weight, randomize, ridge_relative) for (weight,) in wholes],
        [(weight.detach(),) for weight in weights.values()],
        process_group=process_group,
    )
    return dict(zip(weights, spectra, strict=True))


def spectrum_of(weight: Tensor, randomize: bool, ridge_relative: float = DEFAULT_RIDGE) -> Spectrum:
    import numpy as np

    from rgkernels.spectral.shells import shell_columns
    from rgkernels.spectral.watcher import MIN_EIGENVALUES, watch

    width, height = sorted(matrix_shape(weight.shape))
    row: dict[str, Any] = {"N": height, "M": width}

    def failed(why: str) -> Spectrum:
        return Spectrum({**row, "status": why}, [])

    if width < MIN_EIGENVALUES:
        return failed(f"fewer than {MIN_EIGENVALUES} eigenvalues")
    if weight.is_complex():
        return failed("complex")
    matrix = weight.detach().to("cpu", torch.float32, copy=True).flatten(1).contiguous()
    if not matrix.isfinite().all():
        return failed("not finite")
    if not matrix.any():
        return failed(ALL_ZEROS)
    values = torch.linalg.svdvals(matrix.double() if len(matrix) == height else matrix.T.double())
    positive = values[values > values[0] * height * torch.finfo(torch.float64).eps].square()
    if len(positive) < _LEAST_COUNT:
        return failed(f"fewer than {_LEAST_COUNT} positive eigenvalues")
    watched = watch(matrix, randomize)
    if watched["status"] != "success" or not np.isfinite(watched["alpha"]):
        why = watched["status"]
        why = "its power-law fit failed" if why in ("failed", "success") else why
        return failed(f"WeightWatcher: {why}")

    eigenvalues = (positive * (width / positive.sum())).numpy()
    counts = [watched["num_pl_spikes"], watched["detX_num"]]
    rank = int(np.clip(counts, _LEAST_COUNT, len(eigenvalues)).sum()) // 2
    retained = eigenvalues[:rank]
    row |= {column: watched[column] for column in _WATCHED if column in watched}
    row["midpoint_rank"] = rank
    row["midpoint_residual"] = float(np.log(retained.clip(min=ridge_relative * retained[0])).mean())
    return Spectrum({**row, **shell_columns(retained), "status": OK}, eigenvalues.tolist())


def table(spectra: Mapping[str, Spectrum], randomize: bool) -> "pd.DataFrame":
    import pandas as pd

    columns = {
        column: pd.array([spectrum.row.get(column) for spectrum in spectra.values()], dtype)
        for column, dtype in _COLUMNS.items()
        if randomize or column != "num_traps"
    }
    return pd.DataFrame(columns, index=pd.Index(list(spectra), name="parameter"))
