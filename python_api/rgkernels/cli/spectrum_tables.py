"""How `rgkernels spectrum` prints its results."""

import re
from typing import TYPE_CHECKING, Any

from rgkernels.cli.output import say, show_table
from rgkernels.spectral.table import OK

if TYPE_CHECKING:
    import pandas as pd

# The columns that fit a terminal, each with its heading and format. CSV and JSON have them all.
_SHOWN = {
    "alpha": ("alpha", ".2f"),
    "sigma": ("sigma", ".2f"),
    "D": ("D", ".3f"),
    "num_pl_spikes": ("tail", ".0f"),
    "detX_num": ("detX", ".0f"),
    "ERG_gap": ("gap", ".0f"),
    "midpoint_rank": ("rank", ".0f"),
    "midpoint_residual": ("T", ".2f"),
    "num_traps": ("traps", ".0f"),
}
_LONG_NAME = 20
_MOST_CHECKPOINTS = 6  # side by side


def print_csv(table: "pd.DataFrame") -> None:
    """An apostrophe keeps a spreadsheet from taking a name for a formula."""
    rows = table.reset_index()
    for column in {"parameter", "checkpoint"} & set(rows):
        rows[column] = rows[column].str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    print(rows.to_csv(index=False, lineterminator="\n"), end="")


def show_layers(title: str, table: "pd.DataFrame") -> None:
    shown = {key: how for key, how in _SHOWN.items() if key in table}
    heading, labels = _shortened(list(table.index))
    rows = [
        [
            label,
            f"{_cell(row['N'], '.0f')}x{_cell(row['M'], '.0f')}".replace("-x-", "-"),
            *(_cell(row[key], form) for key, (_, form) in shown.items()),
        ]
        for label, row in zip(labels, table.to_dict("records"), strict=True)
    ]
    show_table(title, [heading, "N x M", *(text for text, _ in shown.values())], rows)
    say("sigma: alpha's standard error. D: the fit's Kolmogorov-Smirnov distance.")
    say("tail: eigenvalues in the power-law fit. detX: those whose product is about 1.")
    say("gap: detX - tail. rank: their midpoint. T: the mean log eigenvalue at that rank.")
    _say_failures(table)


def show_series(table: "pd.DataFrame") -> None:
    checkpoints = dict(list(table.groupby("checkpoint", sort=False)))
    traps = "num_traps" in table
    rows = [
        [
            str(number),
            source,
            _cell(own.step.iloc[0], ".0f"),
            _cell(own.alpha.median(), ".2f"),
            _cell(own.ERG_gap.median(), ".0f"),
            *([_cell(own.num_traps.sum(min_count=1), ".0f")] if traps else []),
        ]
        for number, (source, own) in enumerate(checkpoints.items(), 1)
    ]
    headers = ["", "checkpoint", "step", "median alpha", "median gap", *["all traps"] * traps]
    show_table("Each checkpoint, over its layers", headers, rows, text=(1,))

    last = len(checkpoints) - 1
    picked = sorted({round(k * last / (_MOST_CHECKPOINTS - 1)) for k in range(_MOST_CHECKPOINTS)})
    alphas = [list(checkpoints.values())[number].alpha.to_dict() for number in picked]
    names = list(table.index.unique())
    heading, labels = _shortened(names)
    rows = [
        [label, *(_cell(alpha.get(name), ".2f") for alpha in alphas)]
        for name, label in zip(names, labels, strict=True)
    ]
    show_table("alpha of each layer, by checkpoint", [heading, *(str(n + 1) for n in picked)], rows)
    _say_failures(table)


def _shortened(names: list[str]) -> tuple[str, list[str]]:
    """A column of names: its heading and labels. Long ones start at their block's number."""
    labels = [name.removesuffix(".weight") for name in names]
    starts = {found[1] for label in labels if (found := re.match(r"(\D+\.)\d+\.", label))}
    if len(starts) != 1 or max(map(len, labels)) <= _LONG_NAME:
        return "layer", labels
    (start,) = starts
    return f"layer, after {start}", [label.removeprefix(start) for label in labels]


def _cell(value: Any, form: str) -> str:
    import pandas as pd

    return "-" if pd.isna(value) else format(value, form)


def _say_failures(table: "pd.DataFrame") -> None:
    failed = table[table.status != OK]
    for name, status in dict.fromkeys(zip(failed.index, failed.status, strict=True)):
        everywhere = (table.status[table.index == name] == status).all()
        say(f"{name} has no values{'' if everywhere else ' in some checkpoints'}: {status}.")
