"""The trace-log wrapper: when to correct and when to analyze, around any optimizer."""

import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from rgkernels.backends.fallback.rounding import stream_key
from rgkernels.dispatch import backend_on
from rgkernels.distributed.cuts import is_dtensor
from rgkernels.distributed.wholes import map_wholes
from rgkernels.operands import COMPUTE_DTYPE, present
from rgkernels.ops.checks import has_own_storage
from rgkernels.ops.trace_log import trace_log_correct
from rgkernels.optim.trace_log_records import Entry, StepLog, Support
from rgkernels.optim.trace_log_supports import Supports
from rgkernels.spectral.analysis import table
from rgkernels.spectral.layers import Model
from rgkernels.trace_log import DEFAULT_RIDGE, Layer, Rule, check_rank

if TYPE_CHECKING:
    import pandas as pd
    from torch.distributed import ProcessGroup

# A checkpoint is the base's, with one JSON string under this key in its first group. Tools such as
# torch.distributed.checkpoint drop other top-level keys, and cannot load keys that come and go.
_CHECKPOINT_KEY = "trace_log_rg"
_CHECKPOINT_VERSION = 1
_ROUNDING_SEED = 0x7472_6163_656C_6F67  # the base's rounding must not share its random bits


@dataclass
class _Clocks:
    step: int = 0  # steps taken
    was_due: bool = False
    watched_before: int | None = None  # the step that the last analysis came before


def _forwarded(name: str) -> Any:
    """An attribute that is the base's. Loading a checkpoint replaces the objects."""
    return property(
        lambda self: getattr(self.base, name), lambda self, value: setattr(self.base, name, value)
    )


class TraceLogRG(Optimizer):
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

    defaults = _forwarded("defaults")
    param_groups = _forwarded("param_groups")
    state = _forwarded("state")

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
        rule = Rule(mode, normalization, gamma, correction_scale, cap, ridge_relative).checked()
        self.base, self.rule = base, rule
        self.min_retained = _count("min_retained", min_retained, 1)
        self.apply_every_steps = _count("apply_every_steps", apply_every_steps, 1)
        self.warmup_steps = _count("warmup_steps", warmup_steps, 0)
        self.watch_every_steps = (
            None if watch_every_steps is None else _count("watch_every_steps", watch_every_steps, 1)
        )
        self.process_group = process_group or getattr(base, "process_group", None)
        self._supports = Supports(base, model, rule.ridge_relative, self.process_group)
        if watch_every_steps is not None:
            self._supports.layers()
        self._clocks = _Clocks()
        self._log = StepLog()
        self._copies: dict[int, Tensor] = {}
        self.__setstate__({})  # the tables of hooks; Optimizer.__init__ would make new groups

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, hooks stay behind, and so does a scheduler's patch of `step`.
        kept = {k: v for k, v in vars(self).items() if not k.startswith(("_optimizer_", "step"))}
        return {**kept, "_copies": {}}

    def __repr__(self) -> str:
        return f"TraceLogRG({self.base!r}, {self.rule!r})"

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.base.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the base. Its layers get their ranks at the next analysis."""
        self.base.add_param_group(param_group)

    def refresh_ranks(self) -> "pd.DataFrame":
        """Set each layer's rank to WeightWatcher's midpoint, and return the analysis."""
        spectra = self._supports.analyze(self._supports.layers())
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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take the base's step, correct it if it is due, and return what the base returned."""
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks:
            return self._step_with_hooks(closure)
        return self._step(closure)

    # torch would wrap `step` in a profiler range, which alone is 5% of a small model's fused step.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        number = self._clocks.step + 1
        if number > self.warmup_steps and number % self.apply_every_steps == 0:
            return self._due_step(number, closure)
        return self._base_step(closure)

    _step_with_hooks = Optimizer.profile_hook_step(_step)

    def _base_step(self, closure: Callable[[], Any] | None) -> Any:
        loss = self.base.step() if closure is None else self.base.step(closure)
        self._clocks.step += 1
        return loss

    @torch._disable_dynamo  # torch.compiler.disable would import the compiler with this module
    def _due_step(self, number: int, closure: Callable[[], Any] | None) -> Any:
        self._log.settle()
        self._update_ranks(number)
        params, supports = self._supports.params(), self._supports.items()
        outcomes: dict[int, Tensor | str] = {
            index: self._why_skipped(params[index], support) for index, support in supports
        }
        self._warn_if_idle(outcomes)
        layers = {
            index: self._layer(index, params[index], support, number)
            for index, support in supports
            if not outcomes[index]
        }
        loss = self._base_step(closure)
        outcomes.update(zip(layers, self._correct(list(layers.values())), strict=True))
        # Fresh pages are slow on a CPU. Other devices cache them, and need them for activations.
        self._copies = {i: layer.before for i, layer in layers.items() if layer.before.is_cpu}

        first, names = not self._clocks.was_due, self._supports.names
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
            self._supports.analyze_woken()

    def _why_skipped(self, param: Tensor, support: Support) -> str:
        if support.rank is None:
            return f"its analysis failed: {support.reason}"
        if support.rank < self.min_retained:
            return f"its rank is below min_retained={self.min_retained}"
        if param.dtype not in COMPUTE_DTYPE:
            return f"it is {param.dtype}"
        if param.layout != torch.strided or not (has_own_storage(param) or is_dtensor(param)):
            return "it is sparse, or wraps other tensors"
        return "" if param.requires_grad or param.grad is not None else "it is frozen"

    def _warn_if_idle(self, reasons: Mapping[int, Tensor | str]) -> None:
        if all(reasons.values()):
            listed = [f"{self._supports.names[i]}: {why}" for i, why in reasons.items()][:3]
            causes = "; ".join(listed) or "none has a rank"
            warnings.warn(f"TraceLogRG can correct no layer ({causes}).", RuntimeWarning, 2)

    def _layer(self, index: int, param: Tensor, support: Support, number: int) -> Layer:
        """The layer as it is now. Whatever can fail must do so before the base steps."""
        backend_on(param.device)
        rank = check_rank(support.rank or 0, param.shape, self._supports.names[index])
        weight, before = param.detach(), self._copies.get(index)
        if before is not None and _kind(before) == _kind(weight):
            before.copy_(weight)
        else:
            before = weight.clone(memory_format=torch.contiguous_format)
        key = stream_key(_ROUNDING_SEED, index, number) if param.dtype.itemsize == 2 else 0
        return Layer(before, rank, param, key)

    def _correct(self, layers: list[Layer]) -> list[Tensor]:
        """Corrects each layer, on whichever process owns it, and returns the records."""

        def correct(numbers: Sequence[int], wholes: Sequence[Sequence[Tensor]]) -> list[Tensor]:
            local = [
                Layer(before, layers[number].rank, param, layers[number].key)
                for number, (before, param) in zip(numbers, wholes, strict=True)
            ]
            trace_log_correct(local, self.rule)
            records = [present(layer.record) for layer in local]
            return [record.to("cpu", copy=True) for record in records] if shared else records

        tensors = [(layer.before, present(layer.param).detach()) for layer in layers]
        shared = self.process_group or not all(has_own_storage(param) for _, param in tensors)
        return map_wholes(correct, tensors, written=(1,), process_group=self.process_group)

    def state_dict(self) -> StateDict:
        """The base's checkpoint, which also holds the ranks, the clocks and the "first" flags."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        own = {
            "version": _CHECKPOINT_VERSION,
            "clocks": asdict(self._clocks),
            "supports": {index: support._asdict() for index, support in self._supports.items()},
            "corrected": self._log.corrected(),
        }
        saved = self.base.state_dict()
        first, *others = saved["param_groups"]
        saved = {**saved, "param_groups": [{**first, _CHECKPOINT_KEY: json.dumps(own)}, *others]}
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume. A checkpoint of the base alone loads too, and leaves the wrapper as it is."""
        saved = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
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
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)


def _count(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer >= {least}, not {value!r}")
    return int(value)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
