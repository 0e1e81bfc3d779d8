"""The optimizer that every method is: groups and state in, slots out, one step."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from rgkernels.dispatch import backend_on
from rgkernels.iteration import DEFAULT_COEFFICIENTS, Coefficients, plain_coefficients
from rgkernels.layout import Layout
from rgkernels.operands import Method, Settings, Slot
from rgkernels.ops.step import step
from rgkernels.optim.auxiliary import (
    ADAMW_DEFAULTS,
    ADAMW_MOMENTS,
    AdamWSettings,
    AdamWSlot,
    adamw_settings,
    adamw_slots,
    adamw_step,
    fitted_adamw_slot,
)
from rgkernels.optim.checkpoints import (
    loaded_group,
    refuse_partial,
    refuse_unused,
    saved_method,
    warn_of_other_method,
)
from rgkernels.optim.hyperparameters import Group, group_layout, group_settings
from rgkernels.optim.state import (
    State,
    checked_entry,
    fitted_slot,
    fitted_state,
    matrix_slots,
    state_shapes,
)
from rgkernels.optim.tensors import Screen, check_matrix, find_shared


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
        if process_group is not None or gradients != self.gradients:
            self.process_group, self.gradients = process_group, gradients
        super().__init__(params, defaults)
        self._distribute()

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. A group that is refused leaves the optimizer as it was."""
        given = set(param_group) if isinstance(param_group, dict) else set()
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        inherited = {key: group.pop(key) for key in self.defaults if key not in given}
        if group.get("use_muon", True):
            filled = {**inherited, "use_muon": True, **group, "method": self._method_name()}
            filled["ns_coefficients"] = plain_coefficients(filled["ns_coefficients"])
        else:
            filled = {**self._adamw_defaults, **group}
        self._check_group(len(self.param_groups), filled)
        group.update(filled)
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As in torch, except that state keeps its dtype and is not cast to the parameter's.

        A checkpoint that does not fit raises, and leaves the optimizer as it was.
        """
        saved: StateDict = {}

        def check(_: Optimizer, final: StateDict) -> StateDict:
            saved.update(self._checked_checkpoint(final))
            return saved

        def restore_dtypes(_: Optimizer) -> None:
            ids = chain.from_iterable(group["params"] for group in saved["param_groups"])
            params = chain.from_iterable(group["params"] for group in self.param_groups)
            for saved_id, param in zip(ids, params, strict=True):
                for key, value in saved["state"].get(saved_id, {}).items():
                    if isinstance(value, Tensor):
                        self.state[param][key] = value.to(param.device)

        # As hooks, these see what the user's pre-hooks made and run before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(restore_dtypes, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __repr__(self) -> str:
        """Each group's hyperparameters, and which parameters it holds."""
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            params = group["params"]
            size = sum(param.numel() for param in params)
            kind = self._method_name() if group["use_muon"] else "AdamW"
            lines.append(f"Parameter Group {number}: {kind}, {size:,} values")
            keys = sorted(group.keys() - {"params", "param_names", "method"})
            lines += [f"    {key}: {group[key]}" for key in keys]
            lines.append("    params:")
            names = [str(name) for name in group.get("param_names", range(len(params)))]
            width = max(map(len, names), default=0)
            for name, param in zip(names, params, strict=False):
                lines.append(f"        {name:{width}}  {tuple(param.shape)}")
        return "\n".join([*lines, ")"])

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

    @classmethod
    def _method_name(cls) -> str:
        """The name of the class that declares the method, which its subclasses share."""
        return next(base.__name__ for base in cls.__mro__ if "method" in vars(base))

    def _gather(self) -> Work:
        """This step's work. Everything is checked before any state is touched."""
        work = Work(defaultdict(list), defaultdict(list))
        new_states: dict[Tensor, State] = {}
        seen: set[int] = set()
        first = 0
        for group in self.param_groups:
            indices, params, grads = self._with_gradients(group["params"], first, seen)
            first += len(group["params"])
            screen = Screen(params, grads)
            states = list(map(self.state.get, params, repeat({})))
            if group["use_muon"]:
                settings = self._settings(group)
                work.matrices[settings] += self._slots(group, screen, indices, states, new_states)
                continue
            adamw = adamw_settings(group)
            others = adamw_slots(screen, indices, states, adamw.moments)
            for i in sorted(screen.suspects):
                with self._blaming(indices[i]):
                    others[i] = fitted_adamw_slot(others[i], adamw.moments, new_states)
            work.auxiliary[adamw] += others
        self._check_together(list(chain.from_iterable(work.matrices.values())))
        self._commit(new_states)
        return work

    def _with_gradients(
        self, listed: list[Tensor], first: int, seen: set[int]
    ) -> tuple[list[int], list[Tensor], list[Tensor]]:
        """The indices, parameters and gradients that step. One that is listed twice steps once."""
        indices, params, grads = [], [], []
        for index, param in enumerate(listed, first):
            if (grad := param.grad) is None:
                grad = self._missing_gradient(param)
            elif grad._is_zerotensor():  # autograd's zeros can have no memory behind them
                grad = torch.zeros_like(param)
            if grad is not None and (identity := id(param)) not in seen:
                seen.add(identity)
                indices.append(index)
                params.append(param)
                grads.append(grad)
        return indices, params, grads

    def _slots(
        self,
        group: Group,
        screen: Screen,
        indices: list[int],
        states: list[State],
        new_states: dict[Tensor, State],
    ) -> list[Slot]:
        """The checked slots of a matrix group. Only the screen's suspects go through `_slot`."""
        by_shape = {}
        for shape, index in dict(zip(screen.shapes, indices, strict=True)).items():
            try:
                by_shape[shape] = self._layout(group, shape)
            except ValueError:
                with self._blaming(index):
                    raise
        layouts = [by_shape[shape] for shape in screen.shapes]
        slots = matrix_slots(screen, layouts, indices, states, self.method)
        for i in sorted(screen.suspects):
            with self._blaming(indices[i]):
                param, grad = screen.params[i], screen.grads[i]
                slots[i] = self._slot(param, grad, layouts[i], indices[i], new_states)
        if any(0 in shape for shape in by_shape):  # an empty one has state, but no work
            return [slot for slot, shape in zip(slots, screen.shapes, strict=True) if all(shape)]
        return slots

    def _slot(
        self,
        param: Tensor,
        grad: Tensor,
        layout: Layout,
        index: int,
        new_states: dict[Tensor, State],
    ) -> Slot:
        """`param`'s slot after the full checks. New or converted state goes to `new_states`."""
        check_matrix(param, grad)
        state = fitted_state(self.state.get(param, {}), param, layout, self.method)
        new_states[param] = state
        return fitted_slot(layout, index, param, grad, state, self.method)

    def _check_together(self, slots: list[Slot]) -> None:
        """Raise if a back end cannot run, or if two of its threads would write one matrix."""
        params = [slot.param for slot in slots]
        for device in {param.device for param in params}:
            backend_on(device)
        if (shared := find_shared(params)) is not None:
            with self._blaming(slots[shared].index):
                raise RuntimeError(
                    "it shares its memory with another parameter. Tie weights by giving both "
                    "layers the same Parameter"
                )

    def _commit(self, new_states: dict[Tensor, State]) -> None:
        for param, state in new_states.items():
            if param.is_cuda and torch.cuda.is_current_stream_capturing():
                old = self.state.get(param, {})
                if any(value is not old.get(key) for key, value in state.items()):
                    raise RuntimeError(
                        "Take one step() before capturing a CUDA graph: this one creates the "
                        "optimizer's state, which each replay would reset"
                    )
        for param, state in new_states.items():
            self.state[param].update(state)

    def _check_group(self, number: int, group: Group) -> None:
        """Raise unless the hyperparameters are sound and suit each parameter's shape."""
        if not group["use_muon"]:
            adamw_settings(group)
            return
        self._settings(group)
        for position, param in enumerate(group["params"]):
            try:
                self._layout(group, param.shape)
            except ValueError as error:
                raise self._blame(error, number, group, position) from None

    def _checked_checkpoint(self, checkpoint: StateDict) -> StateDict:
        """`checkpoint`, with the group keys that it lacks taken from this optimizer."""
        saved_groups = checkpoint["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            return checkpoint  # for torch to refuse
        groups = []
        for number, (own, saved) in enumerate(zip(self.param_groups, saved_groups, strict=True)):
            groups.append(loaded_group(number, own, saved))
            group = {**groups[-1], "params": own["params"]}
            self._check_group(number, group)
            foreign = not own["use_muon"] or saved.get("method") != own["method"]
            for position, param in enumerate(own["params"]):
                state = checkpoint["state"].get(saved["params"][position], {})
                try:
                    self._check_saved_state(group, param, state, foreign)
                except ValueError as error:
                    raise self._blame(error, number, own, position) from None
        others = {
            saved_method(s) for s, g in zip(saved_groups, groups, strict=True) if g["use_muon"]
        }
        for other in others - {self._method_name()}:
            warn_of_other_method(other, self._method_name())
        return {**checkpoint, "param_groups": groups}

    def _check_saved_state(self, group: Group, param: Tensor, state: State, foreign: bool) -> None:
        """Raise unless `state` fits `param`. If it is `foreign`, all of it must be of use here."""
        if group["use_muon"]:
            shapes = state_shapes(self.method, param.shape, self._layout(group, param.shape))
        else:
            shapes = dict.fromkeys(ADAMW_MOMENTS, param.shape)
            refuse_partial(state, {"exp_avg", "exp_avg_sq", "step"})
        for key in shapes.keys() & state.keys():
            checked_entry(state, key, shapes[key])
        if foreign:
            refuse_unused(state, {*shapes, "step"})

    @contextmanager
    def _blaming(self, index: int) -> Iterator[None]:
        """Make an error say that it is about the optimizer's parameter number `index`."""
        try:
            yield
        except (ValueError, RuntimeError) as error:
            for number, group in enumerate(self.param_groups):
                if index < len(group["params"]):
                    raise self._blame(error, number, group, index) from None
                index -= len(group["params"])
            raise

    def _blame(self, error: Exception, number: int, group: Group, position: int) -> Exception:
        """`error`, saying which parameter it is about."""
        names = group.get("param_names")
        name = repr(names[position]) if names else f"{position} of group {number}"
        shape = tuple(group["params"][position].shape)
        return type(error)(
            f"{type(self).__name__} cannot take parameter {name}, of shape {shape}: {error}."
        )
