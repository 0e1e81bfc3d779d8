"""The trace-log wrapper: when to correct and when to analyze, around any optimizer."""

import copy
import math
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from rgkernels.core.correction import DEFAULT_RIDGE, Correction
from rgkernels.optim.dummy_step import is_dummy_step
from rgkernels.optim.grad_scaler import unscale_together
from rgkernels.optim.trace_log import checkpoint
from rgkernels.optim.trace_log.due_step import correct, snapshot, why_skipped
from rgkernels.optim.trace_log.records import Entry, SpectraLog, StepLog
from rgkernels.optim.trace_log.supports import Supports
from rgkernels.optim.trace_log.weights import HeldWeights
from rgkernels.optim.trace_log.wrapper import Closure, OptimizerWrapper
from rgkernels.spectral.layers import Model, left_out, matrix_name
from rgkernels.spectral.table import rows_of, table

if TYPE_CHECKING:
    import pandas as pd
    from torch.distributed import ProcessGroup


class TraceLogRG(OptimizerWrapper):
    """After the base's step dW, W gains -`correction_scale` k G, where G = dT/dW.

    T is the mean log of a layer's m largest eigenvalues, and WeightWatcher chooses m. This is a
    research method: see docs/trace-log.md.

    Args:
        base: any optimizer. `param_groups` and `state` are its own.
        model: a module, or its named parameters.
        mode: to first order, `"tangent"` keeps T, `"one_sided"` keeps it from falling, and
            `"tracking"` takes it to (1 - gamma) T.
        normalization: `"weightwatcher"` scales the eigenvalues to a mean of 1, `"raw"` by 1 / N.
        gamma: the share of T that a tracking step removes.
        correction_scale: the share of the correction that is applied.
        max_correction_ratio: the longest correction, over |dW|. None is no cap.
        ridge_relative: the floor of the eigenvalues, over the largest.
        min_retained: a layer with a lower rank is left alone.
        apply_every_steps: a step is due when its number, from 1, is a multiple of this.
        warmup_steps: none of this many first steps is due.
        watch_every_steps: how long ranks are kept. With None, they change only through
            `refresh_ranks` and `set_supports`.
        process_group: replicas that share the work, as under DDP. By default the base's.
    """

    def __init__(
        self,
        base: Optimizer,
        model: Model,
        mode: str = "one_sided",
        normalization: str = "weightwatcher",
        gamma: float = 0.1,
        correction_scale: float = 1.0,
        max_correction_ratio: float | None = 0.25,
        ridge_relative: float = DEFAULT_RIDGE,
        min_retained: int = 3,
        apply_every_steps: int = 1,
        warmup_steps: int = 0,
        watch_every_steps: int | None = 500,
        *,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(base, Optimizer) or isinstance(base, TraceLogRG):
            raise TypeError(
                "TraceLogRG wraps another optimizer, as in "
                f"TraceLogRG(torch.optim.AdamW(model.parameters()), model), not {type(base)}"
            )
        cap = math.inf if max_correction_ratio is None else max_correction_ratio
        rule = Correction(
            mode, normalization, gamma, correction_scale, cap, ridge_relative
        ).checked()
        super().__init__(base)
        self.rule = rule
        self.min_retained = _count("min_retained", min_retained, 1)
        self.apply_every_steps = _count("apply_every_steps", apply_every_steps, 1)
        self.warmup_steps = _count("warmup_steps", warmup_steps, 0)
        self.watch_every_steps = (
            None if watch_every_steps is None else _count("watch_every_steps", watch_every_steps, 1)
        )
        self.process_group = process_group or getattr(base, "process_group", None)
        self._weights = HeldWeights(base, model)
        self._supports = Supports(self._weights, rule.ridge_relative)
        if watch_every_steps is not None:
            self._supports.layers()
        self._clocks = checkpoint.Clocks()
        self._log, self._spectra = StepLog(), SpectraLog()
        self._copies: dict[str, Tensor] = {}  # of the weights, as room for the next due step's
        checkpoint.reserve_key(self.param_groups)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_copies": {}, "process_group": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TraceLogRG":
        """A copy works among the same ranks."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.process_group = self.process_group
        return twin

    def __repr__(self) -> str:
        return f"TraceLogRG({self.base!r}, {self.rule!r})"

    def refresh_ranks(self) -> "pd.DataFrame":
        """Set every layer's rank to WeightWatcher's midpoint, and return the analysis."""
        spectra = self._supports.analyze_all(False, self.process_group)
        self._spectra.add(self._clocks.step, spectra)
        self._clocks.watched_before = self._clocks.step + 1
        result = table(rows_of(spectra))
        weights = self._weights.current().values()
        result.attrs["left_out"] = left_out({weight.name: weight.reading for weight in weights})
        return result

    def set_supports(self, ranks: Mapping[str, int | None]) -> None:
        """Set ranks by parameter or module name, which the automatic analyses then leave alone.

        None removes a layer. A stack's name sets each of its matrices, and `name[3]` one of them.
        """
        self._supports.set_ranks(ranks)

    def get_supports(self) -> dict[str, int]:
        """The ranks, by parameter name."""
        return self._supports.ranks()

    def pop_step_stats(self) -> list[dict[str, Any]]:
        """A row for each matrix and due step since the last call; the newest 50,000 at most."""
        return self._log.pop()

    def pop_spectra(self) -> "pd.DataFrame":
        """The analyses since the last call, as one table; the newest 50,000 rows at most.

        Its `step` is the number of steps that had been taken.
        """
        return table(self._spectra.pop(), step=True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        checkpoint.reserve_key(self.param_groups)

    def in_backward(self) -> NoReturn:
        """Refused: the base would step alone, and nothing would be corrected."""
        raise RuntimeError(
            "TraceLogRG cannot step in the backward pass, since it corrects the base's completed "
            "step, from a copy of the weights before it: call loss.backward() and then step()."
        )

    @property
    def _has_local_gradients(self) -> bool:
        return getattr(self.base, "gradients", None) == "local"

    # With local gradients, the ranks must skip an overflowed step together.
    _step_supports_amp_scaling = _has_local_gradients

    def _step(self, closure: Closure) -> Any:
        if "found_inf" in vars(self) and not unscale_together(self, self.process_group):
            return None
        if closure is None and not self.state and is_dummy_step(self.base):
            return self.base.step()  # which creates its state
        number = self._clocks.step + 1
        if number > self.warmup_steps and number % self.apply_every_steps == 0:
            return self._due_step(number, closure)
        return self._base_step(closure)

    def _base_step(self, closure: Closure) -> Any:
        loss = self.base.step() if closure is None else self.base.step(closure)
        self._clocks.step += 1
        return loss

    @torch._disable_dynamo  # torch.compiler.disable would import the compiler with this module
    def _due_step(self, number: int, closure: Closure) -> Any:
        self._log.settle()
        watched = self._update_ranks(number)
        entries, snapshots = [], []
        for weight, supports in self._supports.items():
            ranks = {}
            for index, support in supports.items():
                reason = why_skipped(weight, support, self.min_retained)
                matrix, name = (weight.key, index), matrix_name(weight.name, index)
                first = not self._clocks.was_due
                entries.append(Entry(number, first, self.rule, matrix, name, support, reason))
                if support.rank and not reason:
                    ranks[index] = support.rank
            if ranks:
                snapshots.append(snapshot(weight, ranks, self._copies.get(weight.key)))
        if not snapshots:
            _warn_of_idleness(entries)

        loss = self._base_step(closure)
        self._clocks.was_due = True
        if watched:  # only now, so that a step that raised is analysed again
            self._clocks.watched_before = number

        corrected = correct(snapshots, number, self.rule, self.process_group)
        records = {one.weight.key: own for one, own in zip(snapshots, corrected, strict=True)}
        self._log.add(entries, records)
        # Fresh pages are slow on a CPU. Other devices cache them, and need them for activations.
        self._copies = {one.weight.key: one.before for one in snapshots if one.before.is_cpu}
        return loss

    def _update_ranks(self, number: int) -> bool:
        """Run the automatic analysis that step `number` needs. True if that covered every layer."""
        clocks = self._clocks
        if self.watch_every_steps is None:
            if not any(self._supports.items()):
                raise RuntimeError(
                    f"Step {number} is due, but no layer has a rank: call set_supports() or "
                    "refresh_ranks() first, or pass watch_every_steps."
                )
            return False
        stale = (
            not clocks.was_due
            or clocks.watched_before is None
            or number - clocks.watched_before >= self.watch_every_steps
        )
        if stale:
            self._spectra.add(clocks.step, self._supports.analyze_all(True, self.process_group))
        else:
            self._spectra.add(clocks.step, self._supports.analyze_new(self.process_group))
        return stale

    def _save(self) -> StateDict:
        checkpoint.reserve_key(self.param_groups)
        own = checkpoint.OwnState(self._clocks, self._supports.by_key, self._log.corrected())
        return checkpoint.with_own_state(self.base.state_dict(), own, self._weights.current())

    def _load(self, saved: StateDict) -> None:
        of_base, own = checkpoint.split(saved)
        groups = [{**group, "params": list(group["params"])} for group in self.param_groups]
        before = {"state": copy.copy(self.state), "param_groups": groups}
        self.base.load_state_dict(of_base)  # first, since it may regroup the parameters
        checkpoint.reserve_key(self.param_groups)
        if own:
            try:
                state = checkpoint.resolved(own, self._weights)
            except ValueError:
                self.base.__setstate__(before)
                raise
            self._clocks, self._supports.by_key = state.clocks, state.supports
            self._log.restore(state.corrected)


def _warn_of_idleness(entries: list[Entry]) -> None:
    listed = [f"{entry.name}: {entry.outcome}" for entry in entries[:3]]
    causes = "; ".join(listed) or "none has a rank"
    warnings.warn(f"TraceLogRG can correct no layer ({causes}).", RuntimeWarning, 2)


def _count(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer >= {least}, not {value!r}")
    return int(value)
