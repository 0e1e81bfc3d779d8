"""Who does a step's work: one process, replicas, the holders of shards, or one-bit senders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgkernels.backends import Backend
from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.buckets import grouped
from rgkernels.core.operands import Settings, Slot, SlotError
from rgkernels.distributed import rank_state
from rgkernels.distributed.consistency import check_consistent, have_equal_norms
from rgkernels.distributed.dtensor import (
    gathered,
    has_dtensors,
    is_dtensor,
    links_of,
    local,
    sharding,
)
from rgkernels.distributed.link import Link, Traffic
from rgkernels.distributed.one_bit import averaging_jobs, exchange_jobs
from rgkernels.distributed.rank_state import State
from rgkernels.distributed.replicated import equalize, replicated_step
from rgkernels.distributed.schedule import assign, overlap
from rgkernels.distributed.sharded import local_adamw_slot, sharded_step
from rgkernels.ops.adamw import adamw_step
from rgkernels.ops.comparison import compare_with_fallback
from rgkernels.ops.dispatch import describe
from rgkernels.ops.step import count_step, step, step_dense

# The lines on which ranks must agree, about the groups and about some of the parameters.
Description = Callable[[Sequence[Tensor]], list[str]]


class Work(NamedTuple):
    """One step's checked tensors, by the hyperparameters that they share."""

    matrices: dict[Settings, list[Slot]]
    auxiliary: dict[AdamWSettings, list[AdamWSlot]]
    states: Mapping[Tensor, State]
    backend: Backend | None = None  # if all the matrices are dense and on one device


class Single:
    """One process does everything. The other strategies override what differs."""

    traffic = Traffic()
    label: str | None = None  # of this rank's state, where ranks have state of their own

    def serving(self, params: Sequence[Tensor]) -> "Single":
        """The strategy for the parameters as they are now."""
        return Sharded(self) if has_dtensors(params) else self

    def admit(self, params: list[Tensor], new: list[Tensor], lines: Description) -> None:
        """Check with the other ranks after the groups have changed. Some `params` are `new`."""

    def assign_owners(self, sizes: list[list[int]]) -> None:
        """Share out the work of each parameter of each group, where ranks own parameters."""

    def fit(self, state: State, slot: Slot) -> None:
        """Add this rank's own state to a matrix's."""

    def agree(self, params: list[Tensor], grads: list[Any], lines: Description) -> list[Any]:
        """Check with the other ranks before a step. Returns the gradients to step with."""
        return grads

    def links(self, params: Sequence[Tensor]) -> list[Link]:
        """To the other ranks that take part in a step."""
        return []

    def holds_on_all_ranks(self, params: Sequence[Tensor], claim: str, here: bool) -> bool:
        links = self.links(params)
        return check_consistent(links, [claim], [here]) == [2] if links else here

    def from_owner(self, tensor: Tensor, state: State) -> Tensor:
        """The true value of a tensor in a parameter's `state`, which perhaps only one rank has."""
        return tensor

    def step(self, work: Work) -> None:
        for settings, slots in work.matrices.items():
            if work.backend is None:
                step(slots, settings)
            else:
                count_step(slots)
                step_dense(work.backend, slots, settings)
        for adamw, others in work.auxiliary.items():
            adamw_step(others, adamw)


class _Ranks(Single):
    """Every rank of a process group has the whole model."""

    to_the_bit = False  # the ranks stay equal only if their kernels give the same bits

    def __init__(self, group: Any) -> None:
        self.group = group

    def admit(self, params: list[Tensor], new: list[Tensor], lines: Description) -> None:
        self._compare(self.links(params), params, [], lines)

    def links(self, params: Sequence[Tensor]) -> list[Link]:
        devices = {local(param).device for param in params}
        if len(devices) > 1:
            raise ValueError(
                "With a process_group, each rank's parameters must be on one device, not on "
                + " and ".join(sorted(map(str, devices)))
            )
        return [Link(self.group, device) for device in devices]

    def _compare(
        self, links: list[Link], params: list[Tensor], grads: list[Any], lines: Description
    ) -> list[int]:
        return _compare(links, params, grads, lines, self.to_the_bit)


class Replicated(_Ranks):
    """DDP: each matrix's polar step runs on one rank."""

    _gradients_agree = False

    def agree(self, params: list[Tensor], grads: list[Any], lines: Description) -> list[Any]:
        links = self.links(params)
        _refuse_unaveraged(self._compare(links, params, grads, lines), range(len(params)))
        if not self._gradients_agree:
            # Without DDP, each matrix would silently follow its owner's gradient alone.
            given = [g for g in grads if g is not None and g.is_floating_point()]
            plain = [g for g in given if not (g.is_sparse or is_dtensor(g))]
            equal = have_equal_norms(links[0], plain) if plain else None
            if equal is False:
                raise RuntimeError(
                    "The ranks' gradients differ, so they were not averaged: wrap the model in "
                    'DistributedDataParallel, or pass gradients="local"'
                )
            self._gradients_agree = bool(equal)
        return grads

    def step(self, work: Work) -> None:
        for link in self.links([slots[0].param for slots in work.matrices.values() if slots]):
            replicated_step(work.matrices, link)
            self.traffic = self.traffic.plus(*link.traffic)
        super().step(work._replace(matrices={}))


class OneBit(_Ranks):
    """Local gradients: each rank keeps its own momentum, and only what the method needs travels."""

    to_the_bit = True

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self.label = f"rank {group.rank()} of {group.size()}"
        self._owners: list[int] = []

    def serving(self, params: Sequence[Tensor]) -> Single:
        if has_dtensors(params):
            raise ValueError(
                'gradients="local" needs a whole model on each rank, but this one has DTensors, '
                "whose gradients are averaged already: leave that argument out"
            )
        return self

    def admit(self, params: list[Tensor], new: list[Tensor], lines: Description) -> None:
        self.serving(params)
        super().admit(params, new, lines)
        for link in self.links(new):
            equalize([param.detach() for param in new], link)

    def assign_owners(self, sizes: list[list[int]]) -> None:
        # A group at a time, so that the owners do not depend on when a group was added.
        loads = [0] * self.group.size()
        self._owners = [owner for group in sizes for owner in assign(group, loads)]

    def agree(self, params: list[Tensor], grads: list[Any], lines: Description) -> list[Any]:
        counts = self._compare(self.links(params), params, grads, lines)
        return [
            param.new_zeros(()).expand_as(param) if grad is None and count else grad
            for param, grad, count in zip(params, grads, counts, strict=True)
        ]

    def from_owner(self, tensor: Tensor, state: State) -> Tensor:
        copy = tensor.clone(memory_format=torch.contiguous_format)
        Link(self.group, copy.device).broadcast([copy], state[rank_state.OWNER])()
        return copy

    def step(self, work: Work) -> None:
        batches: list[Any] = [*work.matrices.values(), *work.auxiliary.values()]
        for link in self.links([slots[0].param for slots in batches if slots]):
            jobs = [
                exchange_jobs(
                    [rank_state.enter(work.states[s.param], s) for s in slots], rule, link
                )
                for rule, slots in work.matrices.items()
            ]
            jobs += [
                averaging_jobs([s.grad for s in slots], partial(_adamw_on, slots, adamw), link)
                for adamw, slots in work.auxiliary.items()
            ]
            overlap(chain.from_iterable(jobs))
            self.traffic = self.traffic.plus(*link.traffic)

    def fit(self, state: State, slot: Slot) -> None:
        rank_state.fit(state, slot, self._owners[slot.index], self.group.rank())


class Sharded(Single):
    """DTensors step on their meshes, and the `others` strategy takes the plain tensors."""

    def __init__(self, others: Single) -> None:
        self.others = others

    def agree(self, params: list[Tensor], grads: list[Any], lines: Description) -> list[Any]:
        for indices in _by_mesh(params):
            some, theirs = [params[i] for i in indices], [grads[i] for i in indices]
            _refuse_unaveraged(_compare(links_of(some[0]), some, theirs, lines), indices)
        return self.others.agree(params, grads, lines)

    def links(self, params: Sequence[Tensor]) -> list[Link]:
        meshes = [link for indices in _by_mesh(params) for link in links_of(params[indices[0]])]
        return meshes + self.others.links(params)

    def step(self, work: Work) -> None:
        for settings, slots in work.matrices.items():
            sharded_step([slot for slot in slots if is_dtensor(slot.param)], settings)
            slots[:] = [slot for slot in slots if not is_dtensor(slot.param)]
        for others in work.auxiliary.values():
            others[:] = map(local_adamw_slot, others)
        self.others.step(work)


def compare_work(work: Work) -> None:
    """Compare the matrices' step, as one process would take it, with the fallback's."""
    for settings, slots in work.matrices.items():
        compare_with_fallback([slot.mapped(gathered) for slot in slots], settings)


def strategy_for(process_group: Any, gradients: str) -> Single:
    """The strategy for plain tensors."""
    if gradients not in ("averaged", "local"):
        raise ValueError(f'gradients must be "averaged" or "local", not {gradients!r}')
    if process_group is None:
        if gradients == "local":
            raise ValueError(
                'gradients="local" needs a process_group, such as torch.distributed.group.WORLD '
                "after init_process_group()"
            )
        return Single()
    if not isinstance(process_group, torch.distributed.ProcessGroup):
        raise TypeError(
            "process_group must be a ProcessGroup that this rank is in, such as "
            f"torch.distributed.group.WORLD, not {process_group!r}"
        )
    return (OneBit if gradients == "local" else Replicated)(process_group)


def _compare(
    links: list[Link],
    params: list[Tensor],
    grads: list[Any],
    lines: Description,
    to_the_bit: bool = False,
) -> list[int]:
    """`check_consistent` on the model, the kernels, and which gradients there are."""
    if not links:
        return []
    said = [describe(links[0].device, to_the_bit), *lines(params)]
    return check_consistent(links, said, [grad is not None for grad in grads])


def _refuse_unaveraged(counts: list[int], indices: Sequence[int]) -> None:
    if 1 in counts:
        raise SlotError(
            indices[counts.index(1)],
            "only some ranks have a gradient for it, so the gradients were not averaged. "
            'Give DDP find_unused_parameters=True, or without DDP pass gradients="local"',
        )


def _by_mesh(params: Sequence[Tensor]) -> list[list[int]]:
    placed = (index for index, param in enumerate(params) if is_dtensor(param))
    return grouped(placed, lambda index: sharding(params[index])[0])


def _adamw_on(
    slots: list[AdamWSlot], settings: AdamWSettings, numbers: list[int], grads: list[Tensor]
) -> None:
    """AdamW's step for some of the `slots`, with other gradients than their own."""
    chosen = (slots[number] for number in numbers)
    pairs = zip(chosen, grads, strict=True)
    adamw_step([replace(s, grad=torch.empty_like(s.mean).copy_(g)) for s, g in pairs], settings)
