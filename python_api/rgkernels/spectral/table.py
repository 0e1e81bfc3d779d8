"""The result of analysing a matrix, and the table of such results."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

OK = "ok"
ALL_ZEROS = "all zeros"

Row = dict[str, Any]  # without the columns that are missing

# Each column's dtype. All of them can hold a missing value.
WATCHED_COLUMNS = {
    "alpha": "float64",
    "detX_num": "Int64",
    "num_pl_spikes": "Int64",
    "ERG_gap": "Int64",
    "num_traps": "Int64",
}
FIT_COLUMNS = dict.fromkeys(("D", "sigma", "xmin", "alpha_weighted", "stable_rank"), "float64")
_COLUMNS = {
    "checkpoint": "str",
    "step": "Int64",
    "status": "str",
    "N": "Int64",
    "M": "Int64",
    **WATCHED_COLUMNS,
    "midpoint_rank": "Int64",
    "midpoint_residual": "float64",
    "beta_E": "float64",
    "shell_energy_rms": "float64",
    "adjacent_shell_rms": "float64",
    "shells_reliable": "boolean",
    **FIT_COLUMNS,
}
_OPTIONAL = ("checkpoint", "step", "num_traps")


class Spectrum(NamedTuple):
    """One matrix's analysis."""

    row: Row
    eigenvalues: Sequence[float] = ()  # the positive ones, largest first; all M average 1


def table(rows: Sequence[tuple[str, Row]], **optional: bool) -> "pd.DataFrame":
    """The named `rows`. An optional column is asked for by its name, as in `step=True`."""
    import pandas as pd

    columns = {
        column: pd.Series([row.get(column) for _, row in rows], dtype=dtype)
        for column, dtype in _COLUMNS.items()
        if column not in _OPTIONAL or optional.get(column)
    }
    names = pd.Index([name for name, _ in rows], dtype="str", name="parameter")
    return pd.DataFrame(columns).set_index(names)


def rows_of(spectra: Mapping[str, Spectrum], **shared: Any) -> list[tuple[str, Row]]:
    """Each spectrum's name and row, with the `shared` columns added."""
    return [(name, {**shared, **spectrum.row}) for name, spectrum in spectra.items()]
