"""The step that every method takes: groups and state in, checked slots out, and then the ops.

The full checks cost more than a small matrix's arithmetic, so a parameter goes through them only
when the form of its tensors, or its group's layout, is not the last one that passed.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from rgkernels.backends import Backend
from rgkernels.core.layout import Layout
from rgkernels.core.operands import Settings, Slot
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.signatures import signature_reader
from rgkernels.ops.step import is_dense, step, step_dense
from rgkernels.optim.auxiliary import (
    AdamWSettings,
    AdamWSlot,
    adamw_settings,
    adamw_step,
    fitted_adamw_slot,
)
from rgkernels.optim.checkpoints import CheckpointedOptimizer
from rgkernels.optim.hyperparameters import Group, layout_options
from rgkernels.optim.state import ROUNDED, State, fitted_slot, fitted_state, slot_keys, slot_tensors
from rgkernels.optim.tensors import check_matrix, find_shared, with_memory

# The index, the parameter, the gradient and the state of each parameter that steps.
Members = Iterator[tuple[int, Tensor, Tensor, State]]
# A matrix's device, and whether its slot is dense.
Place = tuple[torch.device, bool]


class Work(NamedTuple):
    """One step's checked tensors, by the hyperparameters that they share."""

    matrices: dict[Settings, list[Slot]]
    auxiliary: dict[AdamWSettings, list[AdamWSlot]]
    backend: Backend | None = None  # if all the matrices are dense and on one device


@dataclass(slots=True)
class Verdict:
    """What the full checks made of a matrix. It stands for as long as its first two fields do."""

    form: Hashable
    options: tuple[Any, ...]
    layout: Layout
    place: Place


class MatrixOptimizer(CheckpointedOptimizer):
    """B <- mu B + (1 - mu) G, then W <- (1 - lr wd) W - lr lambda D, with D from the method."""

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch._disable_dynamo  # the kernels take pointers, which torch.compile cannot trace
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step, and return the loss of `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(False):  # at half the cost of no_grad
            self._run(self._gather())
        return loss

    def _run(self, work: Work) -> None:
        """Do the work that `_gather` has checked."""
        for settings, slots in work.matrices.items():
            if work.backend is None:
                step(slots, settings)
            else:
                step_dense(work.backend, slots, settings)
        for adamw, others in work.auxiliary.items():
            adamw_step(others, adamw)

    def _missing_gradient(self, param: Tensor) -> Tensor | None:
        """What stands in where `param.grad` is None. None skips the parameter."""
        return None

    @cached_property
    def _verdicts(self) -> dict[int, Verdict]:
        """The last one for each index."""
        return {}

    @cached_property
    def _adamw_verdicts(self) -> dict[int, tuple[Hashable, bool]]:
        """For each index, the last form that passed, and whether it suits the fused kernel."""
        return {}

    def _gather(self) -> Work:
        """This step's work. Everything is checked before any state is touched."""
        matrices: dict[Settings, list[Slot]] = {}
        auxiliary: dict[AdamWSettings, list[AdamWSlot]] = {}
        new_states: dict[Tensor, State] = {}
        places: set[Place] = set()
        seen: set[int] = set()
        first = 0
        for group in self.param_groups:
            members = self._members(group["params"], first, seen)
            first += len(group["params"])
            if group["use_muon"]:
                alike = matrices.setdefault(self._settings(group), [])
                alike += self._slots(group, members, new_states, places)
            else:
                adamw = adamw_settings(group)
                others = self._adamw_slots(adamw.moments, members, new_states)
                auxiliary.setdefault(adamw, []).extend(others)
        backend = _sole_backend(places)
        self._refuse_shared(list(chain.from_iterable(matrices.values())))
        if new_states:
            self._commit(new_states)
        return Work(matrices, auxiliary, backend)

    def _members(self, params: list[Tensor], first: int, seen: set[int]) -> Members:
        """The parameters with a gradient. One that is listed twice steps once."""
        for index, param in enumerate(params, first):
            if (grad := param.grad) is None:
                grad = self._missing_gradient(param)
            if grad is not None and (identity := id(param)) not in seen:
                seen.add(identity)
                yield index, param, grad, self.state.get(param, {})

    def _slots(
        self,
        group: Group,
        members: Members,
        new_states: dict[Tensor, State],
        places: set[Place],
    ) -> list[Slot]:
        """The checked slots of a matrix group. Only those that changed go through `_slot`."""
        signature_of, verdicts, options = signature_reader(), self._verdicts, layout_options(group)
        momentum, estimator, residual, moment = slot_keys(self.method)
        slots = []
        for index, param, grad, state in members:
            tensors: tuple[Any, ...] = (
                param,
                grad,
                state.get(momentum),
                state.get(estimator),
                state.get(residual),
                state.get(moment),
                state["step"] if "step" in state and param.dtype in ROUNDED else None,
            )
            verdict = verdicts.get(index)
            if verdict and verdict.form == signature_of(*tensors) and verdict.options == options:
                slot = Slot(verdict.layout, index, *tensors)
            else:
                with self._blaming(index):
                    layout = self._layout(group, param.shape)
                    slot = self._slot(param, with_memory(grad, param), layout, index, new_states)
                if not param.numel():  # it has state, but no work
                    continue
                form = signature_of(*slot_tensors(slot))
                verdict = Verdict(form, options, layout, (param.device, is_dense(slot)))
                if form is not None:
                    verdicts[index] = verdict
            slots.append(slot)
            places.add(verdict.place)
        return slots

    def _adamw_slots(
        self, moments: tuple[str, ...], members: Members, new_states: dict[Tensor, State]
    ) -> list[AdamWSlot]:
        """The checked slots of an auxiliary group."""
        signature_of, verdicts, keys = signature_reader(), self._adamw_verdicts, (*moments, "step")
        slots = []
        for index, param, grad, state in members:
            verdict = verdicts.get(index)
            if verdict and verdict[0] == signature_of(param, grad, *map(state.get, keys)):
                slot = AdamWSlot(index, param, grad, state, verdict[1])
            else:
                with self._blaming(index):
                    slot = fitted_adamw_slot(index, param, with_memory(grad, param), state, moments)
                new_states[param] = slot.state
                if (form := signature_of(param, slot.grad, *map(slot.state.get, keys))) is not None:
                    verdicts[index] = form, slot.fused
            slots.append(slot)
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

    def _refuse_shared(self, slots: list[Slot]) -> None:
        """Raise if two of a back end's threads would write one matrix."""
        if (shared := find_shared(slots)) is not None:
            with self._blaming(shared.index):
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


def _sole_backend(places: set[Place]) -> Backend | None:
    """`Work.backend`. It raises if a back end was requested, and cannot run on some device."""
    for device, dense in places:
        backend = backend_on(device)
        if dense and len(places) == 1:
            return backend
    return None
