"""From groups, gradients and state to checked slots. Nothing is touched until all have passed.

The full checks cost more than a small matrix's arithmetic, so a parameter goes through them only
when the signature of its tensors, or its group's layout, is not the last one that passed.
"""

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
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
_NO_STATE: State = {}
_ADAMW_FIELDS = ("mean", "square", "step", "peak")


@dataclass(slots=True)
class _Passed:
    """What the full checks made of a parameter. It stands while its last two fields do."""

    keys: tuple[Any, ...]  # the state's key or None for each of the slot's fields, then its buffers
    make_slot: Callable[..., Any]  # from the parameter, the gradient and those tensors
    place: Any = None  # a matrix's device, and whether its slot is dense
    signature: Hashable = None
    options: Any = None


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
        places, seen, first, remembered = set(), set(), 0, self._passed
        for group, rule in zip(groups, settings, strict=True):
            is_matrix = isinstance(rule, Settings)
            batches: dict[Any, list[Any]] = work.matrices if is_matrix else work.auxiliary
            slots = batches.setdefault(rule, [])
            options = layout_options(group) if is_matrix else bool(group.get("amsgrad"))
            for index, param in enumerate(group["params"], first):
                if (grad := grads[index]) is None or (identity := id(param)) in seen:
                    continue
                seen.add(identity)
                state = states.get(param, _NO_STATE)
                if (passed := remembered.get(index)) and passed.options == options:
                    tensors: Any = (param, grad, *map(state.get, passed.keys))
                    if passed.signature == signature_of(*tensors):
                        slots.append(passed.make_slot(*tensors))
                        places.add(passed.place)
                        continue
                with checks.blaming(groups, index):
                    layout = layout_of(group, param.shape) if is_matrix else None
                    grad, state, passed = self._checked(group, layout, index, param, grad, state)
                new_states[param] = state
                if is_matrix and not param.numel():  # it has state, but no work
                    continue
                tensors = (param, grad, *map(state.get, passed.keys))
                slots.append(passed.make_slot(*tensors))
                places.add(passed.place)
                passed.signature, passed.options = signature_of(*tensors), options
                if is_matrix and strategy.label:  # a signature does not cover that state
                    strategy.fit(state, slots[-1])
                elif passed.signature is not None:
                    remembered[index] = passed
            first += len(group["params"])

        places.discard(None)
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
        self,
        group: Group,
        layout: Layout | None,
        index: int,
        param: Tensor,
        grad: Tensor,
        state: State,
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
            return grad, state, _Passed(keys, partial(AdamWSlot, index, dense=dense))
        if grad.dtype is not param.dtype:
            grad = grad.to(COMPUTE_DTYPE[param.dtype])
        buffers = tuple(key for key, entry in entries.items() if entry.field is None)
        keys = (*map(key_of.get, _MATRIX_FIELDS), *buffers)
        make_slot: Any = partial(Slot, layout, index)
        if buffers:
            make_slot = partial(_with_buffers, make_slot, buffers)
        slot = make_slot(param, grad, *map(state.get, keys))
        return grad, state, _Passed(keys, make_slot, (device, is_dense(slot.mapped(local))))


def _with_buffers(make_slot: Callable[..., Slot], names: tuple[str, ...], *tensors: Any) -> Slot:
    buffers = dict(zip(names, tensors[-len(names) :], strict=True))
    return make_slot(*tensors[: -len(names)], buffers=buffers)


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
