"""The optimizer that every method is: groups and state in, slots out, one step."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from rgkernels.dispatch import backend_on
from rgkernels.iteration import DEFAULT_COEFFICIENTS, Coefficients, plain_coefficients
from rgkernels.layout import Layout
from rgkernels.operands import COMPUTE_DTYPE, Method, Settings, Slot
from rgkernels.ops.checks import has_own_storage
from rgkernels.ops.step import step
from rgkernels.optim.hyperparameters import Group, group_layout, group_settings
from rgkernels.optim.state import State, fitted_state, full_size_keys


class MatrixOptimizer(Optimizer):
    """B <- mu B + (1 - mu) G, then W <- (1 - lr wd) W - lr lambda D, with D from the method.

    Every argument can also be set for each group, and changed between steps.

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
    """

    method: ClassVar[Method]
    _own_defaults: Group = {}  # noqa: RUF012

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
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a group that is refused must not stay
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
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step, and return the loss of `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for settings, slots in self._gather().items():
            step(slots, settings)
        return loss

    def _settings(self, group: Group) -> Settings:
        return group_settings(group, self.method)

    def _layout(self, group: Group, shape: torch.Size) -> Layout:
        return group_layout(group, self.method, shape)

    def _gather(self) -> dict[Settings, list[Slot]]:
        """This step's work. Everything is checked before any state is touched."""
        work: dict[Settings, list[Slot]] = defaultdict(list)
        new_states: dict[Tensor, State] = {}
        first = 0
        for number, group in enumerate(self.param_groups):
            slots = work[self._settings(group)]
            for position, param in enumerate(group["params"]):
                if param.grad is not None and param.numel():
                    try:
                        slots.append(self._slot(group, param, first + position, new_states))
                    except (ValueError, RuntimeError) as error:
                        raise self._blame(error, number, group, position) from None
            first += len(group["params"])
        for param, state in new_states.items():
            self.state[param].update(state)
        return work

    def _slot(
        self, group: Group, param: Tensor, index: int, new_states: dict[Tensor, State]
    ) -> Slot:
        _check_tensors(param)
        backend_on(param.device)
        layout = self._layout(group, param.shape)
        state = new_states[param] = fitted_state(
            self.state.get(param, {}), param, layout, self.method
        )
        grad = param.grad
        assert grad is not None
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


def _check_tensors(param: Tensor) -> None:
    grad = param.grad
    assert grad is not None
    elsewhere = "put it in a group with use_muon=False"
    if param.is_complex():
        raise RuntimeError(f"Muon does not support complex parameters: {elsewhere}")
    if param.layout != torch.strided or grad.layout != torch.strided:
        raise RuntimeError(
            "Muon does not support sparse gradients or parameters: build the layer with "
            "sparse=False, or give it to torch.optim.SparseAdam"
        )
    if param.dtype not in COMPUTE_DTYPE or grad.dtype not in COMPUTE_DTYPE:
        raise RuntimeError(
            f"it is {param.dtype} with a {grad.dtype} gradient; "
            "use float32, float64, bfloat16 or float16"
        )
    if not (has_own_storage(param) and has_own_storage(grad)):
        raise RuntimeError(f"it is a {type(param).__name__}, which wraps other tensors")
    if (grad.shape, grad.device) != (param.shape, param.device):
        raise RuntimeError(
            f"its gradient is {tuple(grad.shape)} on {grad.device} while it is on {param.device}; "
            "call zero_grad() after replacing a parameter's data"
        )
