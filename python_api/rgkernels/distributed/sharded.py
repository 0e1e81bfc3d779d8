"""DTensors: momentum and the update run on each shard, and the method on whole matrices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rgkernels.backends.staged import with_direction
from rgkernels.core.buckets import grouped
from rgkernels.core.layout import flat_layout
from rgkernels.core.operands import FULL_SIZE, Method, Settings, Slot, present
from rgkernels.distributed.dtensor import (
    Cut,
    Parcel,
    cuts_of,
    local,
    locate,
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
from rgkernels.ops.step import count_step, dense_slots, step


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
        elif not settings.method.polar and all(len(set(s.layout.scales)) == 1 for s in shards):
            _step_here([_entrywise(stack.slot, stack.shape, within) for stack in stacks], settings)
        else:
            count_step(shards)
            parcels = _parcels(stacks, within)
            visit_all(parcels, within, partial(_step_on_owners, cuts=within, settings=settings))
        if alike[0].second_moment is not None:
            _share_moments(alike, stacks, cuts)


def _batch_dims(slot: Slot) -> int:
    shape = slot.param.shape
    return sum(math.prod(shape[: dim + 1]) <= slot.layout.batch for dim in range(len(shape)))


def _stack(slot: Slot, between: Sequence[Cut]) -> _Stack:
    whole, layout, batch_dims = slot.param.shape, slot.layout, _batch_dims(slot)
    starts, shape = locate(whole, between)
    place = tuple(slice(starts[dim], starts[dim] + shape[dim]) for dim in range(batch_dims))
    if between:
        layout = replace(layout, batch=math.prod(shape[:batch_dims]))
    shard = replace(slot, layout=layout, origin=_origin(whole, between))
    for name in FULL_SIZE:
        setattr(shard, name, local(getattr(slot, name)))
    if slot.second_moment is not None:
        shard.second_moment = _moments(slot)[place].reshape(-1, sum(layout.neurons)).clone()
    return _Stack(shard, shape, place)


def _step_here(shards: Sequence[Slot], settings: Settings) -> None:
    count_step([shard for shard in shards if not shard.param.numel()])
    step([shard for shard in shards if shard.param.numel()], settings)


def _origin(shape: Sequence[int], cuts: Sequence[Cut]) -> int:
    starts = locate(shape, cuts)[0]
    return sum(start * math.prod(shape[dim + 1 :]) for dim, start in enumerate(starts))


def _entrywise(shard: Slot, shape: Sequence[int], cuts: Sequence[Cut]) -> Slot:
    """A shard of matrices of `shape` as one row, at the rate of the first."""
    layout = replace(flat_layout(shard.param.numel()), scales=shard.layout.scales[:1])
    origin = shard.origin + _origin(shape, cuts)
    return replace(shard, layout=layout, origin=origin, second_moment=None)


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
    backend, downlink = backend_on(shards[0].param.device), settings.method.downlink
    names = ["direction"]
    if shards[0].estimator is not None:
        names.append("estimator")
    if downlink:  # C(X - W) is a function of the whole matrix too, so the owner moves W
        names += ["param", "residual"]
    owned: set[int] = set()

    def work(wholes: list[Parcel]) -> None:
        owned.update(id(parcel.label) for parcel in wholes)
        rest = settings._replace(momentum=0.0, nesterov=False, coupled=False)
        if not downlink:
            rest = rest._replace(lr=-1.0, weight_decay=0.0, cautious=False)
        elif settings.coupled:
            rest = rest._replace(weight_decay=0.0)
        backend.step([_whole_slot(parcel, names) for parcel in wholes], rest)

    with dense_slots([_entrywise(parcel.label, parcel.shape, cuts) for parcel in parcels]) as flat:
        ready = list(map(with_direction, flat))
        held = [slot for slot in ready if slot.param.numel()]
        plain = settings._replace(method=Method())
        if held:
            backend.prepare(held, plain)
        filled = [
            parcel._replace(tensors=[getattr(slot, name) for name in names])
            for parcel, slot in zip(parcels, ready, strict=True)
        ]
        yield from visit(filled, cuts, work, range(downlink, len(names)))
        if held and not downlink:
            backend.apply(held, plain)
    for shard in shards:
        if shard.second_moment is not None and id(shard) not in owned:
            shard.second_moment.zero_()


def _whole_slot(parcel: Parcel, names: Sequence[str]) -> Slot:
    """A slot whose gradient is M, for a step with no momentum.

    Where the weights stayed behind, the step starts from zeros, which it turns into D.
    """
    shard: Slot = parcel.label
    tensors = dict(zip(names, parcel.tensors, strict=True))
    momentum = tensors.pop("direction")
    whole = replace(shard, grad=momentum, momentum=momentum, **tensors)  # type: ignore[arg-type]
    if "param" in tensors:
        return whole
    whole.param = parcel.tensors[0] = torch.zeros_like(momentum)
    whole.step = None
    scales = shard.layout.scales  # the shards apply the first
    whole.layout = replace(shard.layout, scales=tuple(scale / scales[0] for scale in scales))
    return whole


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
