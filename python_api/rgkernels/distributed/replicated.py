"""DDP: every rank holds everything, and each polar step runs on one of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from torch import Tensor

from rgkernels.core.buckets import grouped
from rgkernels.core.operands import Settings, Slot, Stage, Stages
from rgkernels.distributed.link import Link
from rgkernels.distributed.schedule import (
    Job,
    assign,
    bucket_limit,
    entries,
    in_rounds,
    largest_first,
    overlap,
    polar_cost,
    substacks,
)
from rgkernels.distributed.scratch import (
    Scratch,
    compute_dtype,
)
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.step import count_step, step


def replicated_step(work: dict[Settings, list[Slot]], link: Link) -> None:
    """A matrix's owner takes its whole step and sends the new weights.

    The others advance its momentum themselves, so that every rank's state stays whole.
    """
    loads, scratch = [0] * link.size, Scratch()
    rounds, shared = [], []
    for settings, slots in work.items():
        if link.size == 1 or not settings.stages.polar:
            step(slots, settings)
            continue
        shared += slots
        pieces = [piece for slot in slots for piece in substacks(slot, link.size)]
        owners = assign([polar_cost(piece.layout) for piece in pieces], loads)
        for buckets in in_rounds(pieces, owners, link.size, entries, bucket_limit(link.device)):
            rounds.append(_round(buckets, settings, link, scratch))
    overlap(chain.from_iterable(rounds))
    count_step(shared)


def _round(
    buckets: Sequence[list[Slot]], settings: Settings, link: Link, scratch: Scratch
) -> Iterator[Job]:
    # The pieces of a stack share one counter, so each counts on a copy.
    own = [s if s.step is None else replace(s, step=s.step.clone()) for s in buckets[link.rank]]
    step(own, settings)
    for owner, bucket in enumerate(buckets):
        if bucket:
            yield _share(bucket, owner, settings, link, scratch)


def _share(bucket: list[Slot], owner: int, settings: Settings, link: Link, scratch: Scratch) -> Job:
    stages = settings.stages
    if owner != link.rank:
        before = Stage.EF21 if stages.before == Stage.EF21 else Stage.NONE
        for alike in grouped(bucket, compute_dtype):
            with scratch.working(alike) as slots:
                backend_on(link.device).prepare(slots, settings._replace(stages=Stages(before)))
    advanced = _advanced_everywhere(bucket, stages)
    results = [t for slot in bucket for t in slot.written() if id(t) not in advanced]
    wait = link.broadcast(results, owner)
    yield
    yield  # so that the next round's step hides the last two transfers
    wait()


def _advanced_everywhere(slots: Sequence[Slot], stages: Stages) -> set[int]:
    early = [slot.estimator for slot in slots if stages.before == Stage.EF21]
    return set(map(id, [*early, *(slot.momentum for slot in slots)]))


def equalize(tensors: Sequence[Tensor], link: Link) -> None:
    """Overwrite `tensors` with the first rank's."""
    for bucket in largest_first(tensors, Tensor.numel, bucket_limit(link.device)):
        link.broadcast(bucket, 0)()
