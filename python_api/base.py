"""The step that every method takes: groups and state in, checked slots out, and then the ops."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, repeat
from typing import NamedTuple, overload

import torch
from torch import Tensor

from rgkernels.dispatch import backend_on
from rgkernels.layout import Layout
from rgkernels.operands import Settings, Slot
from rgkernels.ops.step import step
from rgkernels.optim.auxiliary import (
    AdamWSettings,
    AdamWSlot,
    adamw_settings,
    adamw_slots,
    adamw_step,
    fitted_adamw_slot,
)
from rgkernels.optim.checkpoints import CheckpointedOptimizer
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.state import (
    State,
    fitted_slot,
    fitted_state,
    matrix_slots,
)
from rgkernels.optim.tensors import Screen, check_matrix, find_shared


class Work(NamedTuple):
    """One step's checked tensors, by the hyperparameters that they share."""

    matrices: dict[Settings, list[Slot]]
    auxiliary: dict[AdamWSettings, list[AdamWSlot]]


class MatrixOptimizer(CheckpointedOptimizer):
    """B <- mu B + (1 - mu) G, then W <- (1 - lr wd) W - lr lambda D, with D from the method."""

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

    def _run(self, work: Work) -> None:
        """Do the work that `_gather` has checked."""
        for settings, slots in work.matrices.items():
            step(slots, settings)
        for adamw, others in work.auxiliary.items():
            adamw_step(others, adamw)

    def _missing_gradient(self, param: Tensor) -> Tensor | None:
        """What stands in where `param.grad` is None. None skips the parameter."""
        return None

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
