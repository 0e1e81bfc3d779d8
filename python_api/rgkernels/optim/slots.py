"""From groups, gradients and state to checked slots. Nothing is touched until all have passed.

The full checks cost more than a small matrix's arithmetic, so a parameter goes through them only
when the signature of its tensors, or its group's layout, is not the last one that passed.
"""

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.layout import Layout
from rgkernels.core.operands import COMPUTE_DTYPE, Settings, Slot
from rgkernels.distributed.dtensor import is_dtensor, local
from rgkernels.distributed.strategies import Sharded, Single, Work
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.signatures import signature_reader
from rgkernels.ops.step import is_dense
from rgkernels.optim import checks
from rgkernels.optim.hyperparameters import Group, checked_momentum_dtype, layout_options
from rgkernels.optim.state import Entry, Method, State, adamw_entries, fitted, matrix_entries

_MATRIX_FIELDS = ("momentum", "estimator", "residual", "second_moment", "step")
_ADAMW_FIELDS = ("mean", "square", "step", "peak")


@dataclass(slots=True)
class _Passed:
    """What the full checks made of a parameter. It stands while its first two fields do."""

    signature: Hashable
    options: Any
    keys: tuple[Any, ...]  # the state's key or None for each of the slot's fields, then its buffers
    layout: Any
    place: tuple[torch.device, bool]  # its device, and whether its slot is dense


class SlotMaker:
    """It remembers what has passed the checks, and holds no tensor between steps."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._passed: dict[int, _Passed] = {}

    def work(
        self,
        groups: Sequence[Group],
        settings: Sequence[Settings | AdamWSettings],
        grads: Sequence[Tensor | None],
        states: MutableMapping[Tensor, State],
        layout_of: Callable[[Group, torch.Size], Layout],
        strategy: Single,
    ) -> Work:
        """A step's work, for the parameters that have a gradient. One listed twice steps once."""
        work = Work({}, {}, states)
        signature_of = _signature_reader(strategy)
        new_states: dict[Tensor, State] = {}
        places, seen, first = set(), set(), 0
        for group, rule in zip(groups, settings, strict=True):
            is_matrix = isinstance(rule, Settings)
            batches: dict[Any, list[Any]] = work.matrices if is_matrix else work.auxiliary
            slots = batches.setdefault(rule, [])
            options = layout_options(group) if is_matrix else bool(group.get("amsgrad"))
            for index, param in enumerate(group["params"], first):
                if (grad := grads[index]) is None or id(param) in seen:
                    continue
                seen.add(id(param))
                state, passed = states.get(param, {}), self._passed.get(index)
                tensors: Any = passed and [*map(state.get, passed.keys)]
                if not (
                    passed
                    and passed.signature == signature_of(param, grad, *tensors)
                    and passed.options == options
                ):
                    with checks.blaming(groups, index):
                        layout = layout_of(group, param.shape) if is_matrix else None
                        grad, state, passed = self._checked(group, layout, param, grad, state)
                    new_states[param], tensors = state, [*map(state.get, passed.keys)]
                    passed.signature, passed.options = signature_of(param, grad, *tensors), options
                    if passed.signature is not None and param.numel() and not strategy.label:
                        self._passed[index] = passed
                    if is_matrix and not param.numel():  # it has state, but no work
                        continue
                if not is_matrix:
                    slots.append(AdamWSlot(index, param, grad, *tensors))
                    slots[-1].dense = passed.place[1]
                    continue
                slots.append(_matrix_slot(passed, index, param, grad, tensors))
                places.add(passed.place)
                if strategy.label:
                    strategy.fit(state, slots[-1])
            first += len(group["params"])

        # A back end that was requested, and cannot run, raises here.
        backends = [backend_on(device) for device, _ in places]
        checks.refuse_shared(list(chain.from_iterable(work.matrices.values())))
        if new_states:
            checks.refuse_new_state_in_a_graph(states, new_states)
            for param, state in new_states.items():
                states[param].update(state)
        is_simple = len(places) == 1 and places.pop()[1]
        return work._replace(backend=backends[0]) if is_simple else work

    def entries(self, group: Group, layout: Layout | None, param: Tensor) -> dict[str, Entry]:
        """The state of a parameter. It has a `layout` if it is in a matrix group."""
        if layout is None:
            return adamw_entries(param, bool(group.get("amsgrad")))
        asked = group.get("momentum_dtype")
        dtype = None if asked is None else checked_momentum_dtype(asked)
        return matrix_entries(self._method, param.dtype, layout, dtype)

    def _checked(
        self, group: Group, layout: Layout | None, param: Tensor, grad: Tensor, state: State
    ) -> tuple[Tensor, State, _Passed]:
        """The full checks. Returns the gradient and a copy of the state, fitted to `param`."""
        grad = checks.checked_gradient(param, grad, is_matrix=layout is not None)
        entries = self.entries(group, layout, param)
        state = fitted(state, entries, param)
        key_of = {entry.field: key for key, entry in entries.items()}
        device = local(param).device
        keys: tuple[Any, ...]
        if layout is None:
            if state["exp_avg"].dtype != param.dtype:
                backend_on(device)  # which raises if it was requested, and cannot run
            grad, dense = _laid_out_alike(param, grad, state, entries)
            keys = tuple(map(key_of.get, _ADAMW_FIELDS))
            return grad, state, _Passed(None, None, keys, None, (device, dense))
        if grad.dtype is not param.dtype:
            grad = grad.to(COMPUTE_DTYPE[param.dtype])
        buffers = (key for key, entry in entries.items() if entry.field is None)
        keys = (*map(key_of.get, _MATRIX_FIELDS), *buffers)
        passed = _Passed(None, None, keys, layout, (device, False))
        slot = _matrix_slot(passed, 0, param, grad, [*map(state.get, keys)])
        passed.place = device, is_dense(slot.mapped(local))
        return grad, state, passed


def _matrix_slot(passed: _Passed, index: int, param: Tensor, grad: Tensor, tensors: Any) -> Slot:
    if len(tensors) == len(_MATRIX_FIELDS):
        return Slot(passed.layout, index, param, grad, *tensors)
    slot = Slot(passed.layout, index, param, grad, *tensors[: len(_MATRIX_FIELDS)])
    named: Any = list(zip(passed.keys, tensors, strict=True))
    slot.buffers = dict(named[len(_MATRIX_FIELDS) :])
    return slot


def _laid_out_alike(
    param: Tensor, grad: Tensor, state: State, entries: dict[str, Entry]
) -> tuple[Tensor, bool]:
    """Put AdamW's tensors in one order, since its kernels walk raw memory. Returns the gradient,
    and whether that is the parameter's own order."""
    dense = param.is_floating_point() and checks.fills_its_memory(local(param))

    def alike(tensor: Tensor) -> Tensor:
        if not dense:
            return tensor.contiguous()
        if local(tensor).stride() == local(param).stride():
            return tensor
        return torch.empty_like(param, dtype=tensor.dtype).copy_(tensor)

    state.update({key: alike(state[key]) for key in entries if key != "step"})
    return alike(grad if grad.dtype is param.dtype else grad.to(state["exp_avg"].dtype)), dense


def _signature_reader(strategy: Single) -> Callable[..., Hashable | None]:
    signature_of = signature_reader()
    if not isinstance(strategy, Sharded):
        return signature_of

    def of_shards(*tensors: Any) -> Hashable | None:
        signature = signature_of(*map(local, tensors))
        return signature and (signature, *(t._spec if is_dtensor(t) else None for t in tensors))

    return of_shards
