"""The one optimizer class: groups in, checked slots out, and a strategy steps them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, ClassVar, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from rgkernels.core.adamw import AdamWSettings
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients
from rgkernels.core.layout import Layout
from rgkernels.core.operands import Settings, SlotError, Stages
from rgkernels.core.overrides import overrides
from rgkernels.core.rate_rules import Family, Multiplier
from rgkernels.distributed.link import Traffic
from rgkernels.distributed.strategies import Single, compare_work, strategy_for
from rgkernels.ops.polar import polar
from rgkernels.optim import checkpoints, checks, groups, keywords
from rgkernels.optim.dummy_step import is_dummy_step
from rgkernels.optim.grad_scaler import unscale_together
from rgkernels.optim.hooks import is_watched
from rgkernels.optim.hyperparameters import Group, adamw_settings, group_layout, group_settings
from rgkernels.optim.in_backward import refuse_loss_scaling, stepping_in_backward
from rgkernels.optim.merged_rates import RateWatch, refuse_filled_rate
from rgkernels.optim.routing.routes import Routes
from rgkernels.optim.schedules import extend_schedules
from rgkernels.optim.slots import SlotMaker
from rgkernels.optim.state import Entry, Method, hand_on, size_in_bytes
from rgkernels.optim.summary import summary
from rgkernels.optim.trainers.lightning import leave_frozen_to_callback


class MatrixOptimizer(Optimizer):
    """B <- mu B + (1 - mu) G, then W <- (1 - lr wd) W - lr lambda D, with D from `direction`.

    A method is a subclass that defines `direction`, and may set these.

    Attributes:
        family: `"lmo"` if D has singular values near 1, or `"sign"` if it has entries near +-1. It
            chooses the lambda that each `adjust_lr_fn` gives.
        buffers: the names of state that has the parameter's shape, and starts at zero.
        hyperparameters: more keywords of the constructor, and keys of each group, with defaults.
    """

    family: ClassVar[Family] = "lmo"
    buffers: ClassVar[tuple[str, ...]] = ()
    hyperparameters: ClassVar[Mapping[str, Any]] = {}

    _stages: ClassVar[Stages] = Stages()  # the kernels that stand in for a built-in `direction`
    _method: ClassVar[Method]
    _adamw_defaults: ClassVar[Group] = groups.ADAMW_DEFAULTS

    # These describe a run, not its state, so they are in no group and no checkpoint.
    process_group: Any = None
    gradients = "averaged"
    _strategy = Single()
    _routes: Routes | None = None
    _rates = RateWatch()
    _left_out: Sequence[Group] = ()  # frozen parameters, which a checkpoint or a trainer left out
    _listed: list[int]  # the ids of the parameters, as they last were
    _is_built = True
    _has_had_gradients = False
    _stepped_early: frozenset[int] | set[int] = frozenset()
    _scaling_was_checked = False

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | Multiplier | None = None,
        *,
        precision: str = "auto",
        decoupled_weight_decay: bool = True,
        cautious_weight_decay: bool = False,
        seed: int = 0,
        momentum_dtype: torch.dtype | str | None = None,
        process_group: Any = None,
        gradients: str = "averaged",
        adamw_lr: float | Tensor | None = None,
        adamw_betas: Sequence[float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float = 0.0,
        exclude: Iterable[str] = (),
        options: Mapping[str, Mapping[str, Any]] | None = None,
        split_heads: bool = False,
        **own: Any,
    ) -> None:
        """The arguments up to `momentum_dtype` can also be set for each group, and changed between
        steps. A group with `use_muon=False` takes AdamW's step, with defaults of its own.

        Args:
            params: a model; or parameters, named parameters or groups.
            lr: the learning rate, a float or a one-element tensor.
            weight_decay: wd.
            momentum: mu.
            nesterov: the method sees M = (1 - mu) G + mu B, and not M = B.
            ns_coefficients: one triple, a triple for each step, or `"polar_express"`.
            eps: the floor of the norm that polar divides by.
            ns_steps: the number of Newton-Schulz steps.
            adjust_lr_fn: the rule, or the function, that gives lambda from (fan-out, fan-in).
            precision: `"auto"`, `"float16"`, `"float32"` or `"exact"`, as for `rgkernels.polar`.
            decoupled_weight_decay: if false, wd W is added to the gradient instead.
            cautious_weight_decay: decay only the entries where D W >= 0.
            seed: keys the stochastic rounding of 16-bit parameters.
            momentum_dtype: `torch.bfloat16` halves the momentum of float32 matrices.
            process_group: the ranks that share the work of a step.
            gradients: `"averaged"` if DDP or FSDP2 has averaged them, or `"local"` to exchange only
                what the method needs.
            adamw_lr: the rate of what is routed to AdamW. Giving it routes bare parameters by their
                shapes. For a model, None is `lr` under `"match_rms_adamw"`, and otherwise 3e-4.
            adamw_betas: as for `param_groups`.
            adamw_eps: as for `param_groups`.
            adamw_weight_decay: as for `param_groups`.
            exclude: as for `param_groups`.
            options: as for `param_groups`.
            split_heads: as for `param_groups`.
        """
        if type(self).direction is MatrixOptimizer.direction:
            raise TypeError(
                f"{type(self).__name__} is no method yet: define direction() in a subclass"
            )
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "precision": precision,
            "decoupled_weight_decay": decoupled_weight_decay,
            "cautious_weight_decay": cautious_weight_decay,
            "seed": seed,
            **({} if momentum_dtype is None else {"momentum_dtype": momentum_dtype}),
            **keywords.own_defaults(type(self), own),
        }
        self._settings(groups.make_plain(defaults))
        routing = {
            "adamw_lr": adamw_lr,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "adamw_weight_decay": adamw_weight_decay,
            "exclude": exclude,
            "options": options,
            "split_heads": split_heads,
        }
        self._routes = Routes.asked_for(params, defaults, routing)
        strategy = strategy_for(process_group, gradients)
        if strategy.label and not self._method.is_fused:
            raise ValueError(
                'gradients="local" exchanges what a built-in method needs, and this one '
                "has a direction of its own: wrap the model in DistributedDataParallel instead"
            )
        self._is_built = False
        super().__init__(self._routes.first_groups(params) if self._routes else params, defaults)  # type: ignore[arg-type]
        del self._is_built
        refuse_filled_rate(self.param_groups, defaults)
        self._left_out = leave_frozen_to_callback(self.param_groups)
        self.process_group, self.gradients, self._strategy = process_group, gradients, strategy
        self._rates = RateWatch(self.param_groups)
        self._admit(new=self._params())

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        declarer = next(
            base for base in cls.__mro__ if {"direction", "_stages"} & vars(base).keys()
        )
        is_fused = "_stages" in vars(declarer) and declarer is not MatrixOptimizer
        cls._method = Method(
            declarer.__name__, cls.family, tuple(cls.buffers), cls._stages, is_fused
        )
        checks.check_method(cls._method, cls.buffers)
        keywords.show_in_signature(cls, MatrixOptimizer.__init__)

    def direction(self, m: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        """D for a stack `m` of whole matrices, (k, fan-out, fan-in), in float32 or better.

        `state` holds the `buffers` in the same form. The stack may hold several parameters, so
        treat each matrix alone. `m` may be overwritten.
        """
        raise NotImplementedError

    def polar(self, y: Tensor, group: Group) -> Tensor:
        """`rgkernels.polar` with the group's options."""
        options = group["ns_coefficients"], group["eps"], group["ns_steps"]
        return polar(y, *options, precision=group["precision"])

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step, and return the loss of `closure` if there is one."""
        step = self._hooked_step if is_watched(self) else self._bare_step
        return step() if closure is None else step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would always wrap it

    @torch._disable_dynamo  # the kernels take pointers, which torch.compile cannot trace
    def _bare_step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._left_out:
            self._add_thawed()
        with torch.set_grad_enabled(False):  # at half the cost of no_grad
            if "found_inf" not in vars(self) or unscale_together(self, self.process_group):
                self._step()
        return loss

    _hooked_step = Optimizer.profile_hook_step(_bare_step)

    def _step(self, only: set[int] | None = None) -> None:
        """Step every parameter with a gradient, or `only` those with these ids."""
        params = self._params()
        if (listed := list(map(id, params))) != self._listed:
            hand_on(self.state, self._listed, params)
            self._listed = listed
        grads = self._gradients(params)
        if only is not None or self._stepped_early:
            skips = self._stepped_early.__contains__ if only is None else lambda i: i not in only
            grads = [None if skips(id(p)) else g for p, g in zip(params, grads, strict=True)]
        settings = [self._settings(group) for group in self.param_groups]
        strategy = self._strategy.serving(params)
        try:
            grads = strategy.agree(params, grads, partial(self._describe, settings))
            is_real = bool(self.state) or only is not None or not is_dummy_step(self)
            if is_real:
                self._rates.check(self.param_groups)
                if not self._has_had_gradients:
                    self._has_had_gradients = not params or any(g is not None for g in grads)
                if not self._has_had_gradients:
                    checks.report_no_gradients(self._routes.model if self._routes else None)
            work = self._slots.work(
                self.param_groups, settings, grads, self.state, self._layout, strategy
            )
            if is_real:
                if overrides().checks_steps:
                    compare_work(work)
                strategy.step(work)
        except SlotError as error:
            raise checks.blame(RuntimeError(error), self.param_groups, error.index) from None

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Step the parameters as the block's `backward()` gives their gradients, and free those.

        It counts as one `step()`. Earlier micro-batches accumulate outside the block.
        """

        def on_first() -> None:
            if not self._scaling_was_checked:
                refuse_loss_scaling()
                self._scaling_was_checked = True

        self._add_thawed()
        with stepping_in_backward(self._params(), torch.no_grad()(self._step), on_first) as stepped:
            yield
        self._stepped_early = stepped
        try:
            self.step()
        finally:
            self._stepped_early = frozenset()
        self.zero_grad()

    def add_param_group(self, param_group: Group) -> None:
        """As in torch, except that it takes over parameters that are listed but have not stepped.

        An optimizer that routes does so here too, unless the group says `use_muon`. With a
        `process_group`, every rank must add the same group. One that is refused changes nothing.
        """
        before, known = self.param_groups, set(map(id, self._params()))
        groups.check(param_group, () if self._is_built else before)
        added = groups.routed(param_group, self._routes, before, self._left_out, self.defaults)
        filled = list(map(self._completed, added))
        self._check_groups([*before, *filled], len(before))
        for group, keys in zip(added, filled, strict=True):
            group.update(keys)  # as in torch, the caller's dict becomes the group
        with groups.adding(before, added, self.state):
            self._admit(new=[p for group in added for p in group["params"] if id(p) not in known])
        self._left_out = groups.without(self._left_out, self._params())

    def state_dict(self) -> StateDict:
        """As in torch, in values that `torch.load(weights_only=True)` reads."""
        live = self.state
        self.state = checkpoints.whole_state(self)
        try:
            saved = super().state_dict()
        finally:
            self.state = live
        return saved | {"param_groups": list(map(checkpoints.saved_group, saved["param_groups"]))}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As in torch, except that state keeps its dtype, and that named parameters are regrouped
        as they were saved. A checkpoint that does not fit raises, and changes nothing."""
        with checkpoints.loading(self):
            super().load_state_dict(state_dict)

    @property
    def traffic(self) -> Traffic:
        """The bytes that this rank's steps have `sent` and `received` on `process_group`."""
        return self._strategy.traffic

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Or GradScaler would skip step() on the one rank that overflowed, and hang the others."""
        return self.gradients == "local"

    def __repr__(self) -> str:
        def state_bytes(group: Group, param: Tensor) -> int:
            has_state = param.requires_grad or param in self.state
            return size_in_bytes(self._entries(group, param), param) * has_state

        return summary(type(self).__name__, self.param_groups, state_bytes)

    def __getstate__(self) -> dict[str, Any]:
        if self.gradients == "local":
            raise TypeError(
                'An optimizer with gradients="local" cannot be pickled, since it is nothing '
                "without its process group: save its state_dict() on each rank"
            )
        return self._copied()

    def __deepcopy__(self, memo: dict[int, Any]) -> "MatrixOptimizer":
        """A copy works among the same ranks."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._copied(), memo))
        twin.process_group, twin.gradients = self.process_group, self.gradients
        twin._strategy = copy.copy(self._strategy)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._listed = list(map(id, self._params()))

    def _copied(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_routes", "_rates", "_left_out")}
        return super().__getstate__() | own

    @cached_property
    def _slots(self) -> SlotMaker:
        return SlotMaker(self._method)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _gradients(self, params: list[Tensor]) -> list[Tensor | None]:
        """None skips a parameter."""
        return [param.grad for param in params]

    def _completed(self, group: Group) -> Group:
        return groups.completed(group, self.defaults, self._adamw_defaults, self._method.name)

    def _settings(self, group: Group) -> Settings | AdamWSettings:
        """Check the hyperparameters that `group` holds now; a scheduler may have changed any."""
        if not group.get("use_muon", True):
            return adamw_settings(group)
        settings = group_settings(group, self._method)
        if self._method.is_fused:
            return settings
        return settings._replace(direction=partial(self.direction, group=group))

    def _layout(self, group: Group, shape: torch.Size) -> Layout:
        return group_layout(group, self._method, shape)

    def _entries(self, group: Group, param: Tensor) -> dict[str, Entry]:
        layout = self._layout(group, param.shape) if group["use_muon"] else None
        return self._slots.entries(group, layout, param)

    def _check_groups(self, listed: Sequence[Group], first: int = 0) -> None:
        """Raise unless the hyperparameters are sound, and suit each parameter's shape."""
        index = sum(len(group["params"]) for group in listed[:first])
        for group in listed[first:]:
            self._settings(group)
            for param in group["params"]:
                with checks.blaming(listed, index):
                    self._entries(group, param)
                index += 1

    def _admit(self, new: list[Tensor]) -> None:
        """The groups have changed: tell the strategy, and through it the other ranks."""
        params = self._params()
        settings = (
            [self._settings(group) for group in self.param_groups] if self.process_group else []
        )
        self._strategy.admit(params, new, partial(self._describe, settings))
        self._strategy.assign_owners(self._sizes_of_work())
        self._listed = list(map(id, params))

    def _sizes_of_work(self) -> list[list[int]]:
        return [
            [
                param.numel() * (param.requires_grad and group["use_muon"])
                for param in group["params"]
            ]
            for group in self.param_groups
        ]

    def _describe(self, settings: Sequence[Any], params: Sequence[Tensor]) -> list[str]:
        title = f'{type(self).__name__} with gradients="{self.gradients}"'
        return [title, *groups.described(self.param_groups, settings, params, self.hyperparameters)]

    def _add_thawed(self) -> None:
        for group in groups.thawed(self._left_out, self.param_groups):
            self.add_param_group(group)
            extend_schedules(self, len(self.param_groups) - 1)
