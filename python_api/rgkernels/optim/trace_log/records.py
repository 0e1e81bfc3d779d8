"""What the wrapper has done, until it is read: its corrections and its analyses."""

import math
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from rgkernels.core.correction import VANISHING, Correction, Record
from rgkernels.optim.trace_log.supports import Support
from rgkernels.spectral.layers import Index
from rgkernels.spectral.table import Row, Spectrum

MAX_UNREAD_ROWS = 50_000

Matrix = tuple[str, Index]  # its weight's key, and its index there


class Entry(NamedTuple):
    """One matrix on one due step."""

    step: int
    first_due: bool
    rule: Correction
    matrix: Matrix
    name: str
    support: Support
    outcome: Tensor | str  # its `Record`, or why it has none


class StepLog:
    """The newest unread records as the back end wrote them, and what has ever been corrected."""

    def __init__(self) -> None:
        self._corrected: set[Matrix] = set()
        self._pending: list[Entry] = []  # their records may still be in the making on a GPU
        self._settled: deque[tuple[Entry, Record | None, bool]] = deque(maxlen=MAX_UNREAD_ROWS)

    def add(self, entries: list[Entry], records: Mapping[str, Mapping[Index, Tensor]]) -> None:
        """An entry with no outcome yet takes its matrix's record."""
        for entry in entries:
            key, index = entry.matrix
            self._pending.append(entry._replace(outcome=entry.outcome or records[key][index]))

    def settle(self) -> None:
        """Read the pending records, which waits for their device."""
        for entry in self._pending:
            record, first_apply = None, False
            if isinstance(entry.outcome, Tensor):
                record, entry = Record(*entry.outcome.tolist()), entry._replace(outcome="")
                if first_apply := bool(record.factor) and entry.matrix not in self._corrected:
                    self._corrected.add(entry.matrix)
            self._settled.append((entry, record, first_apply))
        self._pending = []

    def corrected(self) -> set[Matrix]:
        self.settle()
        return self._corrected

    def restore(self, corrected: set[Matrix]) -> None:
        self.settle()
        self._corrected = corrected

    def pop(self) -> list[dict[str, Any]]:
        self.settle()
        rows = [_row(*settled) for settled in self._settled]
        self._settled.clear()
        return rows


class SpectraLog:
    """The newest unread rows of the analyses. One that is repeated at a step replaces the first."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, str], Row] = {}

    def add(self, step: int, spectra: Mapping[str, Spectrum]) -> None:
        self._rows |= {(step, name): spectrum.row for name, spectrum in spectra.items()}
        for key in list(islice(self._rows, max(0, len(self._rows) - MAX_UNREAD_ROWS))):
            del self._rows[key]

    def pop(self) -> list[tuple[str, Row]]:
        rows, self._rows = self._rows, {}
        return [(name, {"step": step, **row}) for (step, name), row in rows.items()]


def _row(entry: Entry, record: Record | None, first_apply: bool) -> dict[str, Any]:
    status, reason = ("skipped", entry.outcome) if record is None else _status(record, entry.rule)
    measures = _measures(record or _UNMEASURED)
    return {
        "global_step": entry.step,
        "parameter": entry.name,
        "status": status,
        "reason": reason,
        "mode": entry.rule.mode,
        "normalization": entry.rule.normalization,
        "retained_rank": entry.support.rank,
        **{key: None if math.isnan(value) else value for key, value in measures.items()},
        "actuator_id": "trace_log_rg",
        "ecs_backend": entry.support.source,
        "dose_definition": "correction_frobenius_over_base_step_frobenius",
        "dose_value": measures["correction_ratio"] if status == "ok" else None,
        "is_first_due": entry.first_due,
        "is_first_apply": first_apply,
    }


_UNMEASURED = Record._make([math.nan] * len(Record._fields))._replace(
    coefficient=0.0, factor=0.0, capped=0.0
)


def _measures(record: Record) -> dict[str, float]:
    drift, ratio = record.drift, 0.0
    if record.factor:
        drift += record.factor * record.normal_sq
        stretch = record.normal_sq / record.step_sq if record.step_sq else math.inf
        ratio = abs(record.factor) * math.sqrt(stretch)
    return {
        "trace_log_residual_before": record.coordinate,
        "base_trace_log_drift": record.drift,
        "corrected_trace_log_drift": drift,
        "predicted_trace_log_after": record.coordinate + drift,
        "coefficient": record.coefficient,
        "correction_ratio": ratio,
        "correction_capped": bool(record.capped),
        "gradient_norm_sq": record.normal_sq,
        "gradient_radial_inner_product": record.radial,
        "smallest_retained_singular_value": record.smallest,
        "largest_retained_singular_value": record.largest,
    }


def _status(record: Record, rule: Correction) -> tuple[str, str]:
    """A row's status and reason."""
    if record.factor:
        return "ok", ""
    if record.largest == 0:
        return "skipped", "the weight is all zeros"
    if not math.isfinite(record.largest):
        return "geometry_failed", "the weight is not finite"
    if not math.isfinite(record.coordinate + record.normal_sq):
        return "geometry_failed", "the normal is not finite"
    if not math.isfinite(record.drift + record.step_sq):
        return "geometry_failed", "the base step is not finite"
    if record.normal_sq <= VANISHING:
        return "skipped", "the normal vanishes"
    if record.step_sq == 0:
        return "skipped", "the base step is zero"
    if record.coefficient:
        return "skipped", "correction_scale is zero"
    if rule.mode == "one_sided":
        return "skipped", "the base step does not lower the trace-log"
    return "skipped", "the base step needs no correction"
