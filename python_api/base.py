"""The optimizer that every method is: groups and state in, slots out, one step."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from rgkernels.dispatch import backend_on
from rgkernels.iteration import DEFAULT_COEFFICIENTS, Coefficients, plain_coefficients
from rgkernels.layout import Layout
from rgkernels.operands import COMPUTE_DTYPE, Method, Settings, Slot
from rgkernels.ops.step import step
from rgkernels.optim.auxiliary import (
    ADAMW_DEFAULTS,
    AdamWSettings,
    AdamWSlot,
    adamw_settings,
    adamw_slot,
    adamw_step,
)
from rgkernels.optim.hyperparameters import Group, group_layout, group_settings
from rgkernels.optim.state import State, fitted_state, full_size_keys
from rgkernels.optim.tensors import check_matrix


class Work(NamedTuple):
    """One step's checked tensors, by the hyperparameters that they share."""

    matrices: dict[Settings, list[Slot]]
    auxiliary: dict[AdamWSettings, list[AdamWSlot]]


class MatrixOptimizer(Optimizer):
    """B <- mu B + (1 - mu) G, then W <- (1 - lr wd) W - lr lambda D, with D from the method.

    Every argument can also be set for each group, and changed between steps. A group with
    `use_muon=False` takes AdamW's step, with defaults of its own.

    Args:
        params: parameters, named parameters or groups.
        lr: the learning rate, a float or a one-element tensor.
        weight_decay: wd.
        momentum: mu.
        nesterov: the method sees M = (1 - mu) G + mu B, and not M = B.
        ns_coefficients: one triple, a triple for each step, or `"polar_express"`.
        eps: the floor of the norm that polar divides by.
        ns_steps: the number of Newton-Schulz steps.
        adjust_lr_fn: the rule that gives lambda from the matrix's shape.
        precision: `"auto"`, `"float32"` or `"exact"`, as for `rgkernels.polar`.
        decoupled_weight_decay: if false, wd W is added to the gradient instead.
        cautious_weight_decay: decay only the entries where D W >= 0.
        seed: keys the stochastic rounding of 16-bit parameters.
        process_group: the ranks that share the work of a step.
        gradients: `"averaged"` if DDP or FSDP2 has averaged them, or `"local"` to exchange only
            what the method needs.
    """

    method: ClassVar[Method]
    _own_defaults: Group = {}  # noqa: RUF012
    _adamw_defaults: ClassVar[Group] = ADAMW_DEFAULTS
    # These describe a run, not its state, so they are in no group and no checkpoint.
    process_group: Any = None
    gradients = "averaged"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        precision: str = "auto",
        decoupled_weight_decay: bool = True,
        cautious_weight_decay: bool = False,
        seed: int = 0,
        process_group: Any = None,
        gradients: str = "averaged",
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": plain_coefficients(ns_coefficients),
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "precision": precision,
            "decoupled_weight_decay": decoupled_weight_decay,
            "cautious_weight_decay": cautious_weight_decay,
            "seed": seed,
            **self._own_defaults,
        }
        self._settings(defaults)
        self.process_group, self.gradients = process_group, gradients
        super().__init__(params, defaults)
        self._distribute()

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. A group that is refused leaves the optimizer as it was."""
        given = set(param_group) if isinstance(param_group, dict) else set()
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if not group.setdefault("use_muon", True):
            for key in self.defaults.keys() - given:
                del group[key]
            for key, default in self._adamw_defaults.items():
                group.setdefault(key, default)
            adamw_settings(group)
        else:
            group["ns_coefficients"] = plain_coefficients(group["ns_coefficients"])
            self._settings(group)
            for position, param in enumerate(group["params"]):
                try:
                    self._layout(group, param.shape)
                except ValueError as error:
                    raise self._blame(error, len(self.param_groups), group, position) from None
        self.param_groups.append(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # torch.optim.Muon's checkpoints lack our own keys
            if group.setdefault("use_muon", True):
                for key, default in self.defaults.items():
                    group.setdefault(key, default)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As in torch, except that state keeps its dtype and is not cast to the parameter's."""
        saved: StateDict = {}

        def restore_dtypes(_: Optimizer) -> None:
            ids = chain.from_iterable(group["params"] for group in saved["param_groups"])
            params = chain.from_iterable(group["params"] for group in self.param_groups)
            for saved_id, param in zip(ids, params, strict=True):
                for key, value in saved["state"].get(saved_id, {}).items():
                    if isinstance(value, Tensor) and key != "step":
                        self.state[param][key] = value.to(param.device)

        # As hooks, these see what the user's pre-hooks made and run before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: saved.update(final)),
            self.register_load_state_dict_post_hook(restore_dtypes, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch._disable_dynamo  # the kernels take pointers, which torch.compile cannot trace
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step, and return the loss of `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._run(self._gather())
        return loss

    def _distribute(self) -> None:
        """Act on `process_group` and `gradients`, once the constructor has made the groups."""
        if self.process_group is not None or self.gradients != "averaged":
            raise ValueError(f"{type(self).__name__} runs in one process only")

    def _run(self, work: Work) -> None:
        """Do the work that `_gather` has checked."""
        for settings, slots in work.matrices.items():
            step(slots, settings)
        for adamw, others in work.auxiliary.items():
            adamw_step(others, adamw)

    def _missing_gradient(self, param: Tensor) -> Tensor | None:
        """What stands in where `param.grad` is None. None skips the parameter."""
        return None

    def _settings(self, group: Group) -> Settings:
        return group_settings(group, self.method)

    def _layout(self, group: Group, shape: torch.Size) -> Layout:
        return group_layout(group, self.method, shape)

    def _gather(self) -> Work:
        """This step's work. Everything is checked before any state is touched."""
        work = Work(defaultdict(list), defaultdict(list))
        new_states: dict[Tensor, State] = {}
        seen: set[int] = set()  # a parameter that is listed twice takes one step
        index = -1
        for number, group in enumerate(self.param_groups):
            use_muon = group["use_muon"]
            if use_muon:
                slots = work.matrices[self._settings(group)]
            else:
                adamw = adamw_settings(group)
                others, moments = work.auxiliary[adamw], adamw.moments
            for position, param in enumerate(group["params"]):
                index += 1
                grad = param.grad
                if grad is None:
                    grad = self._missing_gradient(param)
                if grad is None or id(param) in seen:
                    continue
                seen.add(id(param))
                try:
                    if use_muon:
                        layout = self._layout(group, param.shape)
                        slot = self._slot(param, grad, layout, index, new_states)
                        if param.numel():
                            slots.append(slot)
                    else:
                        state = self.state.get(param, {})
                        others.append(adamw_slot(param, grad, index, state, moments, new_states))
                except (ValueError, RuntimeError) as error:
                    raise self._blame(error, number, group, position) from None
        for device in {slot.param.device for slots in work.matrices.values() for slot in slots}:
            backend_on(device)
        for param, state in new_states.items():
            self.state[param].update(state)
        return work

    def _slot(
        self,
        param: Tensor,
        grad: Tensor,
        layout: Layout,
        index: int,
        new_states: dict[Tensor, State],
    ) -> Slot:
        """`param`'s checked tensors. State that is made or converted goes to `new_states`."""
        check_matrix(param, grad)
        state = new_states[param] = fitted_state(
            self.state.get(param, {}), param, layout, self.method
        )
        return Slot(
            layout,
            index,
            param,
            grad if grad.dtype is param.dtype else grad.to(COMPUTE_DTYPE[param.dtype]),
            second_moment=state.get("second_momentum_buffer"),
            step=state.get("step") if param.dtype.itemsize == 2 else None,
            **{field: state[key] for field, key in full_size_keys(self.method).items()},
        )

    def _blame(self, error: Exception, number: int, group: Group, position: int) -> Exception:
        """`error`, saying which parameter it is about."""
        names = group.get("param_names")
        name = repr(names[position]) if names else f"{position} of group {number}"
        shape = tuple(group["params"][position].shape)
        return type(error)(
            f"{type(self).__name__} cannot take parameter {name}, of shape {shape}: {error}."
        )
