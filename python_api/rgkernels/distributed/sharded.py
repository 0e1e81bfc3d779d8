"""DTensors: momentum and the update run on each shard, and the method on whole matrices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgkernels.backends import Backend
from rgkernels.backends.staged import with_direction
from rgkernels.core.adamw import AdamWSlot
from rgkernels.core.buckets import grouped
from rgkernels.core.layout import flat_layout
from rgkernels.core.operands import ROUNDED, Settings, Slot, Stage, Stages, present
from rgkernels.distributed.dtensor import (
    Cut,
    Parcel,
    cuts_of,
    is_dtensor,
    local,
    locate,
    origin,
    ranks_of,
    sharding,
    visit,
    visit_all,
)
from rgkernels.distributed.schedule import (
    Job,
    assign,
    polar_cost,
    substacks,
)
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.step import count_step, dense_slots, directions, step, step_dense

# In float16, M travels with its largest entry at the first of these, and D times the second.
_PEAK, _GAIN = 2.0**15, 2.0**8


class _Stack(NamedTuple):
    """The matrices of a parameter of which this rank holds a part."""

    slot: Slot  # this rank's tensors, with the layout and origin of the whole matrices
    shape: list[int]  # of the whole matrices
    place: tuple[slice, ...]  # which of the parameter's matrices they are


def sharded_step(slots: Sequence[Slot], settings: Settings) -> None:
    """One step for slots of DTensors. `second_moment` is a plain tensor, whole on every rank."""
    for alike in grouped(slots, lambda slot: (sharding(slot.param), _batch_dims(slot))):
        cuts, batch_dims = cuts_of(alike[0].param), _batch_dims(alike[0])
        # A cut between the matrices of a stack leaves them whole.
        between = [cut for cut in cuts if cut.dim is not None and cut.dim < batch_dims]
        within = [cut for cut in cuts if cut not in between]
        stacks = [_stack(slot, between) for slot in alike]
        shards = [stack.slot for stack in stacks]
        if not within:
            _step_here(shards, settings)
        elif not settings.stages.polar and all(len(set(s.layout.scales)) == 1 for s in shards):
            _step_here([_entrywise(stack.slot, stack.shape, within) for stack in stacks], settings)
        else:
            count_step(shards)
            parcels = _parcels(stacks, within)
            visit_all(parcels, within, partial(_step_on_owners, cuts=within, settings=settings))
        if alike[0].second_moment is not None:
            _share_moments(alike, stacks, cuts)


def local_adamw_slot(slot: AdamWSlot) -> AdamWSlot:
    """AdamW works entry by entry, so it needs only this rank's shard."""
    param = slot.param
    if not is_dtensor(param):
        return slot
    tensors: Any = map(local, (param, slot.grad, slot.mean, slot.square, slot.step, slot.peak))
    shard = AdamWSlot(slot.index, *tensors)
    shard.dense = slot.dense
    shard.origin = origin(param.shape, cuts_of(param)) if param.dtype in ROUNDED else 0
    return shard


def _batch_dims(slot: Slot) -> int:
    shape = slot.param.shape
    return sum(math.prod(shape[: dim + 1]) <= slot.layout.batch for dim in range(len(shape)))


def _stack(slot: Slot, between: Sequence[Cut]) -> _Stack:
    whole, layout, batch_dims = slot.param.shape, slot.layout, _batch_dims(slot)
    starts, shape = locate(whole, between)
    place = tuple(slice(starts[dim], starts[dim] + shape[dim]) for dim in range(batch_dims))
    if between:
        layout = replace(layout, batch=math.prod(shape[:batch_dims]))
    shard = slot.mapped(local, layout=layout, origin=origin(whole, between))
    if slot.second_moment is not None:
        shard.second_moment = _moments(slot)[place].reshape(-1, sum(layout.neurons)).clone()
    return _Stack(shard, shape, place)


def _step_here(shards: Sequence[Slot], settings: Settings) -> None:
    count_step([shard for shard in shards if not shard.param.numel()])
    step([shard for shard in shards if shard.param.numel()], settings)


def _entrywise(shard: Slot, shape: Sequence[int], cuts: Sequence[Cut]) -> Slot:
    """A shard of matrices of `shape` as one row, at the rate of the first."""
    layout = replace(flat_layout(shard.param.numel()), scales=shard.layout.scales[:1])
    return replace(
        shard, layout=layout, origin=shard.origin + origin(shape, cuts), second_moment=None
    )


def _parcels(stacks: Sequence[_Stack], cuts: Sequence[Cut]) -> list[Parcel]:
    """Empty parcels, each labelled with a slot."""
    pieces = [
        (piece, stack.shape if piece is stack.slot else [len(piece.param), *stack.shape[1:]])
        for stack in stacks
        if stack.slot.layout.batch
        for piece in substacks(stack.slot, ranks_of(cuts))
    ]
    owners = assign([polar_cost(piece.layout) for piece, _ in pieces], [0] * ranks_of(cuts))
    return [
        Parcel([], shape, owner, piece)
        for (piece, shape), owner in zip(pieces, owners, strict=True)
    ]


def _step_on_owners(parcels: list[Parcel], cuts: Sequence[Cut], settings: Settings) -> Job:
    """M travels to the owners and D comes back, with whatever state needs whole matrices."""
    shards = [parcel.label for parcel in parcels]
    backend, downlink = backend_on(shards[0].param.device), settings.stages.downlink
    plain = settings._replace(stages=Stages())
    owned: set[int] = set()

    def work(wholes: list[Parcel]) -> None:
        owned.update(id(parcel.label) for parcel in wholes)
        slots = [_whole_slot(parcel, units.get(id(parcel.label)), downlink) for parcel in wholes]
        if downlink:  # C(X - W) is a function of the whole matrix too, so the owner moves W
            step_dense(backend, slots, settings)
            return
        directions(backend, slots, settings)
        for parcel, slot in zip(wholes, slots, strict=True):
            if id(parcel.label) in units:
                parcel.tensors[0].copy_(slot.param)

    with dense_slots([_entrywise(parcel.label, parcel.shape, cuts) for parcel in parcels]) as flat:
        ready = dict(zip(map(id, shards), map(with_direction, flat), strict=True))
        held = [slot for slot in ready.values() if slot.param.numel()]
        if held:
            backend.prepare(held, plain)
        units = _float16_units(
            {key: ready[key] for key in _narrow(shards, settings, backend)}, cuts
        )
        cargo = {key: _cargo(slot, units.get(key), downlink) for key, slot in ready.items()}
        filled = [parcel._replace(tensors=cargo[id(parcel.label)]) for parcel in parcels]
        yield from visit(filled, cuts, work, range(downlink, len(filled[0].tensors)))
        for key in units:
            slot = ready[key]
            present(slot.direction).copy_(cargo[key][0])
            slot.layout = replace(slot.layout, scales=(slot.layout.scales[0] / _GAIN,))
        if held and not downlink:
            backend.apply(held, plain)
    for shard in shards:
        if shard.second_moment is not None and id(shard) not in owned:
            shard.second_moment.zero_()


def _narrow(shards: Sequence[Slot], settings: Settings, backend: Backend) -> list[int]:
    """The ids of the shards that travel in float16, since their engine rounds them so anyway.

    One scale serves a parameter, so it must be one matrix: others may differ beyond that range.
    """
    before, polar, after, downlink = settings.stages
    if settings.direction or before != Stage.NONE or after == Stage.EF21 or downlink or not polar:
        return []
    lone = [s for s in shards if s.layout.batch == len(s.layout.split) == 1]
    stacks = [s.param.new_empty(()).expand(1, s.layout.rows, s.layout.cols) for s in lone]
    engines = backend.engines(stacks, settings.iteration) if stacks else []
    narrow = ("triton", "float16", "bfloat16")
    return [id(s) for s, engine in zip(lone, engines, strict=True) if engine.name in narrow]


def _float16_units(slots: dict[int, Slot], cuts: Sequence[Cut]) -> dict[int, Tensor]:
    """What 1 stands for in each M while it travels. The ranks agree on it."""
    if not slots:
        return {}
    ms = [present(slot.direction) for slot in slots.values()]
    peaks = torch.stack(
        torch._foreach_norm([m if m.numel() else m.new_zeros(1) for m in ms], math.inf)
    )
    for cut in cuts:
        cut.link.reduce(peaks, largest=True)()
    units = peaks.div_(_PEAK).clamp_(min=torch.finfo(peaks.dtype).tiny)
    return dict(zip(slots, units.split(1), strict=True))


def _cargo(slot: Slot, unit: Tensor | None, downlink: bool) -> list[Tensor]:
    """M, and then the tensors that come back changed, as `_whole_slot` takes them."""
    m = present(slot.direction)
    if unit is not None:
        m = torch.div(m, unit, out=torch.empty_like(m, dtype=torch.float16))
    state = slot.estimator, *(slot.buffers or {}).values(), *(slot.param, slot.residual) * downlink
    return [m, *(tensor for tensor in state if tensor is not None)]


def _whole_slot(parcel: Parcel, unit: Tensor | None, downlink: bool) -> Slot:
    """The owner's slot, whose gradient is M."""
    shard: Slot = parcel.label
    arrived = iter(parcel.tensors)
    m = next(arrived) if unit is None else next(arrived) * unit
    whole = replace(shard, grad=m, momentum=None)
    whole.estimator = None if shard.estimator is None else next(arrived)
    whole.buffers = {key: next(arrived) for key in shard.buffers or ()}
    if downlink:
        whole.param, whole.residual = arrived
        return whole
    gain, scales = 1 if unit is None else _GAIN, shard.layout.scales  # the shards apply the first
    layout = replace(shard.layout, scales=tuple(gain * scale / scales[0] for scale in scales))
    return replace(whole, param=m, step=None, layout=layout)


def _moments(slot: Slot) -> Tensor:
    return present(slot.second_moment).view(*slot.param.shape[: _batch_dims(slot)], -1)


def _share_moments(slots: Sequence[Slot], stacks: Sequence[_Stack], cuts: Sequence[Cut]) -> None:
    """Make NorMuon's moments whole again. Each is zero on all ranks but its matrix's owner."""
    for slot, stack in zip(slots, stacks, strict=True):
        own = _moments(slot).zero_()[stack.place]
        own.copy_(present(stack.slot.second_moment).view_as(own))
    moments = [present(slot.second_moment).view(-1) for slot in slots]
    joined = torch.cat(moments)
    for cut in cuts:
        cut.link.reduce(joined)()
    torch._foreach_copy_(moments, joined.split_with_sizes([len(moment) for moment in moments]))
