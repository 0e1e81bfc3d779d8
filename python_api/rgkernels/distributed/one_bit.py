"""Local gradients: each rank keeps its own momentum, and only what the method needs travels.

A stages's first compressing stage is its uplink. What comes before that stage runs on each rank,
and what comes after it on the server, whose part is spread over the ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rgkernels.core.buckets import grouped
from rgkernels.core.layout import flat_layout
from rgkernels.core.operands import Settings, Slot, Stage, Stages, present
from rgkernels.distributed.frames import Ballots, Frame, Member, Partition
from rgkernels.distributed.link import Link
from rgkernels.distributed.schedule import (
    Job,
    bucket_limit,
    entries,
    in_rounds,
    largest_first,
    overlap,
)
from rgkernels.distributed.scratch import (
    Scratch,
    add_directions,
    compute_dtype,
    polar_directions,
)
from rgkernels.ops.dispatch import backend_on
from rgkernels.ops.step import count_step, dense_slots

_COMPRESSING = (Stage.SIGN, Stage.EF21)


def exchange_jobs(members: Sequence[Member], settings: Settings, link: Link) -> Iterator[Job]:
    """One step, as a job for each bucket."""
    count_step(_slots(members))
    limit = bucket_limit(link.device)
    for alike in grouped(members, lambda member: compute_dtype(member.slot)):
        exchange = _Exchange(alike, settings, link)
        if exchange.uplink in _COMPRESSING:
            owners = [member.owner for member in alike]
            yield from map(exchange.in_bits, in_rounds(alike, owners, link.size, _size, limit))
        else:
            yield from map(exchange.in_full, largest_first(alike, _size, limit))


def averaging_jobs(
    tensors: Sequence[Tensor], use: Callable[[list[int], list[Tensor]], None], link: Link
) -> Iterator[Job]:
    """Jobs that call `use` with the places of some `tensors`, and their means over the ranks."""

    def job(numbers: list[int]) -> Job:
        sources = [tensors[number] for number in numbers]
        sizes = [source.numel() for source in sources]
        dtype = torch.promote_types(sources[0].dtype, torch.float32)
        joined = sources[0].new_empty(sum(sizes), dtype=dtype)
        means = [m.view(s.shape) for m, s in zip(joined.split(sizes), sources, strict=True)]
        torch._foreach_copy_(means, sources)
        wait = link.average(joined)
        yield
        wait()
        use(numbers, means)

    limit = bucket_limit(link.device)
    for alike in grouped(range(len(tensors)), lambda number: tensors[number].dtype):
        yield from map(job, largest_first(alike, lambda number: tensors[number].numel(), limit))


class _Exchange:
    """The jobs of members that share their settings and their compute dtype."""

    def __init__(self, members: Sequence[Member], settings: Settings, link: Link) -> None:
        self.settings, self.link, self.backend = settings, link, backend_on(link.device)
        self.stages = stages = settings.stages
        self.dtype = compute_dtype(members[0].slot)
        self.early = stages.before in _COMPRESSING  # so that polar comes after the uplink
        self.uplink = stages.before if self.early else stages.after
        self.scratch = Scratch()
        self.plain = settings._replace(stages=Stages())
        # Whole matrices go straight to their owner and from it, unless that makes it a bottleneck.
        # The way through the entries' servers costs a rank at most two frames and its own part.
        owned = [sum(map(_size, own)) for own in grouped(members, lambda member: member.owner)]
        self.relayed = max(owned) * (link.size - 3) > sum(owned)

    def in_full(self, members: Sequence[Member]) -> Job:
        """With no compressing stage, the ranks average their polar steps."""
        with dense_slots(_slots(members)) as slots:
            directions = add_directions(slots)
            here = [slot for slot, member in zip(slots, members, strict=True) if not member.absent]
            if len(here) < len(slots):
                directions.zero_()
            if here:
                self.backend.prepare(here, self.settings)
                polar_directions(here, self.settings.iteration)
            wait = self.link.average(directions)
            yield
            wait()
            self.backend.apply(slots, self.settings)

    def in_bits(self, buckets: Sequence[list[Member]]) -> Job:
        """A bucket of each rank's own members."""
        frame = Frame(buckets, self.dtype, self.settings.seed, self.link)
        for bucket in buckets:
            if here := [member for member in bucket if not member.absent]:
                self._encode(here, frame)
        if self.uplink == Stage.SIGN:
            yield from self._vote(buckets, frame)
        else:
            yield from self._pool(buckets, frame)

    def _encode(self, members: Sequence[Member], frame: Frame) -> None:
        """This rank's part, up to the signs that it sends."""
        polar = self.stages.polar and not self.early
        # Signs that are taken first give a scale that neither underflows nor overflows.
        first = Stage.SIGN if self.uplink == Stage.SIGN and not polar else Stage.NONE
        with self.scratch.working(_slots(members)) as slots:
            self.backend.prepare(slots, self.settings._replace(stages=Stages(before=first)))
            if polar:
                polar_directions(slots, self.settings.iteration)
            if self.uplink == Stage.SIGN:
                frame.pack(slots, _directions(slots))
            else:
                estimators = [present(slot.estimator) for slot in slots]
                torch._foreach_sub_(_directions(slots), estimators)
                frame.pack(slots, _directions(slots))
                frame.add(slots, estimators)

    def _vote(self, buckets: Sequence[list[Member]], frame: Frame) -> Job:
        owners_sign = self.early and self.stages.after == Stage.SIGN
        servers = frame.by_owner if owners_sign and not self.relayed else frame.by_entry
        ballots, wait = frame.collect(servers)
        yield
        wait()
        frame.vote(ballots)
        if owners_sign:
            yield from self._hand_over(frame, servers, frame.by_owner)
            if own := buckets[self.link.rank]:
                with self.scratch.working(_slots(own)) as slots:
                    frame.unpack(slots, _directions(slots), scaled=False)
                    polar_directions(slots, self.settings.iteration)
                    frame.pack(slots, _directions(slots))
        yield from self._send_down(frame, frame.by_owner if owners_sign else servers)
        for bucket in filter(None, buckets):
            with self.scratch.working(_slots(bucket)) as slots:
                frame.unpack(slots, _directions(slots), scaled=False)
                if self.early and not owners_sign:
                    polar_directions(slots, self.settings.iteration)
                self.backend.apply(slots, self.plain)

    def _pool(self, buckets: Sequence[list[Member]], frame: Frame) -> Job:
        ballots, wait = frame.collect(frame.by_owner)
        yield
        wait()
        own = buckets[self.link.rank]
        if not self.stages.downlink:
            direction = None
            if own:
                slots = [replace(member.slot) for member in own]
                direction = add_directions(slots)
                self._serve(own, slots, frame, ballots)
            overlap(
                self._send_direction(bucket, owner, direction)
                for owner, bucket in enumerate(buckets)
                if bucket
            )
            return
        if own:
            with self.scratch.working(_slots(own)) as slots:
                self._serve(own, slots, frame, ballots)
                self._move_exact(slots, frame)
        yield from self._send_down(frame, frame.by_owner)
        for owner, bucket in enumerate(buckets):
            if bucket:
                self._follow_exact(bucket, frame, owner == self.link.rank)

    def _serve(
        self, members: Sequence[Member], slots: Sequence[Slot], frame: Frame, ballots: Ballots
    ) -> None:
        """E += mean c_j for this rank's own members, and D to the directions of their `slots`."""
        pooled = [present(member.pooled) for member in members]
        frame.add(slots, pooled, ballots)
        torch._foreach_copy_(_directions(slots), pooled)
        if self.early:
            polar_directions(slots, self.settings.iteration)

    def _send_direction(self, members: Sequence[Member], owner: int, own: Tensor | None) -> Job:
        with dense_slots(_slots(members)) as slots:
            joined = add_directions(slots, own if owner == self.link.rank else None)
            wait = self.link.broadcast([joined], owner)
            yield
            wait()
            self.backend.apply(slots, self.plain)

    def _move_exact(self, slots: Sequence[Slot], frame: Frame) -> None:
        """Move X along D, and pack X - W. W moves later, by the signs that were sent."""
        trials = [replace(slot, param=slot.param.clone()) for slot in slots]
        self.backend.apply(trials, self.settings._replace(stages=Stages(downlink=True)))
        _keep_exact(slots, [trial.param for trial in trials])
        frame.pack(slots, [present(slot.residual) for slot in slots])

    def _follow_exact(self, members: Sequence[Member], frame: Frame, owned: bool) -> None:
        """W <- W + C(X - W)."""
        with self.scratch.working(_slots(members)) as slots:
            frame.unpack(slots, _directions(slots), scaled=True)
            before = [slot.param.clone() for slot in slots if owned]
            rows = [replace(s, layout=flat_layout(entries(s)), residual=None) for s in slots]
            self.backend.apply(rows, self.plain._replace(lr=-1.0, weight_decay=0.0))
            if owned:
                _keep_exact(slots, before)

    def _send_down(self, frame: Frame, holders: Partition) -> Job:
        senders = frame.by_entry if self.relayed else holders
        yield from self._hand_over(frame, holders, senders)
        wait = frame.spread(senders)
        yield
        wait()

    def _hand_over(self, frame: Frame, holders: Partition, takers: Partition) -> Job:
        if holders != takers:
            wait = frame.move(holders, takers)
            yield
            wait()


def _keep_exact(slots: Sequence[Slot], others: Sequence[Tensor]) -> None:
    """Turn each residual from X - other into X - W."""
    for slot, other in zip(slots, others, strict=True):
        residual = present(slot.residual)
        residual += other.to(residual.dtype).sub_(slot.param)


def _slots(members: Sequence[Member]) -> list[Slot]:
    return [member.slot for member in members]


def _directions(slots: Sequence[Slot]) -> list[Tensor]:
    return [present(slot.direction) for slot in slots]


def _size(member: Member) -> int:
    return entries(member.slot)
