"""Any function of whole matrices, shared among the ranks that hold them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rgkernels.core.buckets import grouped
from rgkernels.distributed.dtensor import (
    Cut,
    Parcel,
    cuts_of,
    is_dtensor,
    local,
    ranks_of,
    sharding,
    visit,
    visit_all,
)
from rgkernels.distributed.link import Link
from rgkernels.distributed.schedule import assign

T = TypeVar("T")
Function = Callable[[Sequence[int], Sequence[tuple[Tensor, ...]]], Sequence[T]]


@torch.no_grad()
def map_gathered(
    function: Function[T],
    tensors: Sequence[tuple[Tensor, ...]],
    written: Sequence[int] = (),
    process_group: Any = None,
) -> list[T]:
    """Run `function` on each tuple of `tensors` on one rank, and give all ranks every result.

    Args:
        function: takes the places in `tensors` of some tuples, and those tuples as plain, whole
            tensors. It returns a small, picklable result for each.
        tensors: tuples of tensors that have one shape and, if they are DTensors, one placement.
        written: the places within a tuple that `function` writes to.
        process_group: the ranks that hold copies of the plain tensors.
    """
    results: dict[int, T] = {}

    def work(parcels: list[Parcel]) -> None:
        numbers = [parcel.label for parcel in parcels]
        wholes = [tuple(parcel.tensors) for parcel in parcels]
        results.update(zip(numbers, function(numbers, wholes), strict=True))

    for numbers in grouped(range(len(tensors)), lambda number: sharding(tensors[number][0])):
        first = tensors[numbers[0]][0]
        if is_dtensor(first):
            cuts = cuts_of(first)
        else:
            cuts = [] if process_group is None else [Cut(Link(process_group, first.device), None)]
        owners = assign([tensors[number][0].numel() for number in numbers], [0] * ranks_of(cuts))
        parcels = [
            Parcel(list(map(local, tensors[number])), tensors[number][0].shape, owner, number)
            for number, owner in zip(numbers, owners, strict=True)
        ]
        if not cuts:
            work(parcels)
            continue
        visit_all(parcels, cuts, partial(visit, cuts=cuts, work=work, written=written))
        for cut in cuts:
            for theirs in cut.link.gather({n: results[n] for n in numbers if n in results}):
                results.update(theirs)
    return [results[number] for number in range(len(tensors))]
