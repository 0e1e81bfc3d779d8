"""The trace-log wrapper: when to correct and when to analyze, around any optimizer."""

import copy
import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from rgkernels.core.correction import DEFAULT_RIDGE, Correction
from rgkernels.optim.ranks import unscale_together
from rgkernels.optim.trace_log.due_step import correct_layers, layer_before, why_skipped
from rgkernels.optim.trace_log.records import Entry, StepLog, Support
from rgkernels.optim.trace_log.supports import Supports
from rgkernels.optim.trace_log.wrapper import Closure, OptimizerWrapper
from rgkernels.spectral.analysis import table
from rgkernels.spectral.layers import Model

if TYPE_CHECKING:
    import pandas as pd
    from torch.distributed import ProcessGroup

# A checkpoint is the base's, with one JSON string under this key in its first group. Tools such as
# torch.distributed.checkpoint drop other top-level keys, and cannot load keys that come and go.
_CHECKPOINT_KEY = "trace_log_rg"
_CHECKPOINT_VERSION = 1


@dataclass
class _Clocks:
    step: int = 0  # steps taken
    was_due: bool = False
    watched_before: int | None = None  # the step that the last analysis came before


class TraceLogRG(OptimizerWrapper):
    """After the base's step dW, W gains -`correction_scale` k G, where G = dT/dW.

    T is the mean log of a layer's m largest eigenvalues, and WeightWatcher chooses m. This is a
    research method: see docs/trace-log.md.

    Args:
        base: any optimizer. `param_groups` and `state` are its own. The layers of a group that
            is added later get their ranks at the next analysis.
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
        self._supports = Supports(base, model, rule.ridge_relative)
        if watch_every_steps is not None:
            self._supports.layers()
        self._clocks = _Clocks()
        self._log = StepLog()
        self._copies: dict[int, Tensor] = {}  # of the weights, as room for the next due step's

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
        """Set each layer's rank to WeightWatcher's midpoint, and return the analysis."""
        spectra = self._supports.analyze(self._supports.layers(), self.process_group)
        self._clocks.watched_before = self._clocks.step + 1
        return table(spectra, randomize=False)

    def set_supports(self, ranks: Mapping[str, int | None]) -> None:
        """Set ranks by parameter or module name. None removes a layer; others keep their ranks."""
        self._supports.set_ranks(ranks)
        if self.watch_every_steps is not None and not self._clocks.was_due:
            warnings.warn(
                "WeightWatcher will replace the layers' ranks before the first correction: pass "
                "watch_every_steps=None to keep them.",
                stacklevel=2,
            )

    def get_supports(self) -> dict[str, int]:
        """The ranks, by parameter name."""
        return self._supports.ranks()

    def pop_step_stats(self) -> list[dict[str, Any]]:
        """A row for each layer and due step since the last call; the newest 50,000 at most."""
        return self._log.pop()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """With local gradients, the ranks must skip an overflowed step together."""
        return getattr(self.base, "gradients", None) == "local"

    def _step(self, closure: Closure) -> Any:
        if hasattr(self, "found_inf") and not unscale_together(self, self.process_group):
            return None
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
        self._update_ranks(number)
        params, supports = self._supports.params(), self._supports.items()
        names = self._supports.names
        reasons = {i: why_skipped(params[i], support, self.min_retained) for i, support in supports}
        self._warn_if_idle(reasons)
        layers = {
            i: layer_before(params[i], names[i], support, i, number, self._copies.get(i))
            for i, support in supports
            if not reasons[i]
        }
        loss = self._base_step(closure)
        records = correct_layers(list(layers.values()), self.rule, self.process_group)
        # Fresh pages are slow on a CPU. Other devices cache them, and need them for activations.
        self._copies = {i: layer.before for i, layer in layers.items() if layer.before.is_cpu}

        outcomes = reasons | dict(zip(layers, records, strict=True))
        first = not self._clocks.was_due
        self._log.add(
            [Entry(number, first, self.rule, i, names[i], s, outcomes[i]) for i, s in supports]
        )
        self._clocks.was_due = True
        return loss

    def _update_ranks(self, number: int) -> None:
        clocks = self._clocks
        if self.watch_every_steps is None:
            if not self._supports.by_index:
                raise RuntimeError(
                    f"Step {number} is due, but no layer has a rank: call set_supports() or "
                    "refresh_ranks() first, or pass watch_every_steps."
                )
        elif (
            not clocks.was_due
            or clocks.watched_before is None
            or number - clocks.watched_before >= self.watch_every_steps
        ):
            self.refresh_ranks()
        else:
            self._supports.analyze_woken(self.process_group)

    def _warn_if_idle(self, reasons: Mapping[int, str]) -> None:
        if all(reasons.values()):
            listed = [f"{self._supports.names[i]}: {why}" for i, why in reasons.items()][:3]
            causes = "; ".join(listed) or "none has a rank"
            warnings.warn(f"TraceLogRG can correct no layer ({causes}).", RuntimeWarning, 2)

    def _save(self) -> StateDict:
        own = {
            "version": _CHECKPOINT_VERSION,
            "clocks": asdict(self._clocks),
            "supports": {index: support._asdict() for index, support in self._supports.items()},
            "corrected": self._log.corrected(),
        }
        saved = self.base.state_dict()
        first, *others = saved["param_groups"]
        return {**saved, "param_groups": [{**first, _CHECKPOINT_KEY: json.dumps(own)}, *others]}

    def _load(self, saved: StateDict) -> None:
        groups = [dict(group) for group in saved["param_groups"]]
        own = json.loads(groups[0].pop(_CHECKPOINT_KEY, "null"))
        if own:
            if own["version"] > _CHECKPOINT_VERSION:
                raise ValueError("This checkpoint is from a later rgkernels: upgrade to load it.")
            supports = {int(index): Support(**one) for index, one in own["supports"].items()}
            supports = self._supports.checked(supports)
        self.base.load_state_dict({**saved, "param_groups": groups})
        if own:
            self._supports.by_index = supports
            self._clocks = _Clocks(**own["clocks"])
            self._log.restore(own["corrected"])


def _count(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer >= {least}, not {value!r}")
    return int(value)
