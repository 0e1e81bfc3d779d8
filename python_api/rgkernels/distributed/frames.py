"""A bucket's matrices at one bit an entry, and the ways in which those bits travel."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rgkernels.core.operands import Slot
from rgkernels.core.random_bits import stream_key
from rgkernels.distributed.link import Link, Wait
from rgkernels.ops.dispatch import backend_on

# Each rank's bytes of a frame.
Partition = Sequence[range]


@dataclass(slots=True)
class Member:
    """A parameter that has a gradient on some rank."""

    slot: Slot
    absent: bool  # it has none on this one
    owner: int
    clock: int  # how many exchanges it has been in
    pooled: Tensor | None  # the server's estimator E, on the owner


class Ballots(NamedTuple):
    """A span of every rank's frame, as a row each."""

    span: range
    scales: Tensor
    bits: Tensor


class Frame:
    """The signs of each matrix, padded to whole bytes, and its header.

    The header is one scale: mean|Y|, 0 for a matrix that is absent or all zeros, and NaN for one
    that is not finite. Each span of the bytes travels with the headers of its own matrices alone.
    """

    def __init__(
        self, buckets: Sequence[Sequence[Member]], dtype: torch.dtype, seed: int, link: Link
    ) -> None:
        self._link, self._backend = link, backend_on(link.device)
        self._numbers: dict[int, range] = {}  # each member's matrices, by its slot's index
        self._keys: list[int] = []
        sizes: list[int] = []
        ends = [0]
        for bucket in buckets:
            for member in bucket:
                layout, first = member.slot.layout, len(sizes)
                sizes += [(m * n + 7) // 8 for m, n in layout.shapes for _ in range(layout.batch)]
                self._numbers[member.slot.index] = range(first, len(sizes))
                key = stream_key(seed, member.slot.index, member.clock)
                self._keys += [key + (number << 32) for number in range(len(sizes) - first)]
            ends.append(len(sizes))
        self._starts = [0, *accumulate(sizes)]
        self._bits = torch.zeros(self._starts[-1], dtype=torch.uint8, device=link.device)
        self._scales = torch.zeros(len(sizes), dtype=dtype, device=link.device)
        self._matrix_bits = self._bits.split_with_sizes(sizes)
        self._legs = 0
        self.by_owner = _spans([self._starts[end] for end in ends])
        self.by_entry = _spans([len(self._bits) * j // link.size for j in range(link.size + 1)])

    def pack(self, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> None:
        numbers = self._matrices(slots)
        with _flat_matrices(slots, tensors) as sources:
            self._backend.pack_signs(
                sources,
                [self._matrix_bits[number] for number in numbers],
                [self._scales[number] for number in numbers],
                [self._key(number) for number in numbers],
            )
        self._scales += self._scales * 0  # an infinite scale becomes NaN

    def unpack(self, slots: Sequence[Slot], tensors: Sequence[Tensor], scaled: bool) -> None:
        """Write the signs, or C(Y) if `scaled`."""
        numbers = self._matrices(slots)
        scales = self._scales if scaled else self._scales.sign() + self._scales * 0
        with _flat_matrices(slots, tensors) as targets:
            self._backend.unpack_signs(
                [self._matrix_bits[number] for number in numbers],
                [scales[number] for number in numbers],
                targets,
            )

    def add(
        self, slots: Sequence[Slot], tensors: Sequence[Tensor], ballots: Ballots | None = None
    ) -> None:
        """Add the mean C(Y) of the `ballots`, or else this frame's own."""
        if ballots is None:
            ballots = Ballots(range(len(self._bits)), self._scales[None], self._bits[None])
        with _flat_matrices(slots, tensors) as targets:
            self._backend.add_signs(*self._columns(ballots, self._matrices(slots)), targets)

    def vote(self, ballots: Ballots) -> None:
        """Write the majority's signs to the span of `ballots`."""
        if not ballots.span:
            return
        numbers = self._touched(ballots.span)
        self._backend.vote_signs(
            *self._columns(ballots, numbers),
            [self._bits[_slice(self._within(number, ballots.span))] for number in numbers],
            [self._key(number) for number in numbers],
        )
        torch.amax(ballots.scales, 0, out=self._scales[_slice(numbers)])
        self._legs += 1

    def collect(self, servers: Partition) -> tuple[Ballots, Wait]:
        """Send each server its span."""
        link, span = self._link, servers[self._link.rank]
        scales = self._scales.new_empty(link.size, len(self._touched(span)))
        bits = self._bits.new_empty(link.size, len(span))
        rows = [row if span else () for row in zip(scales, bits, strict=True)]
        self._legs += 1
        return Ballots(span, scales, bits), link.swap(list(map(self._part, servers)), rows)

    def move(self, holders: Partition, takers: Partition) -> Wait:
        """Send each span of `takers` to its rank, from the ranks that hold it."""
        held, taken = holders[self._link.rank], takers[self._link.rank]
        return self._link.swap(
            [self._part(_common(held, span)) for span in takers],
            [self._part(_common(span, taken)) for span in holders],
        )

    def spread(self, holders: Partition) -> Wait:
        """Send the whole frame to every rank."""
        return self.move(holders, [range(len(self._bits))] * self._link.size)

    def _key(self, number: int) -> int:
        """Keys the signs of zeros and ties, which must differ on each leg of the bits' way."""
        return stream_key(self._keys[number], self._link.rank, self._legs)

    def _matrices(self, slots: Sequence[Slot]) -> list[int]:
        return [number for slot in slots for number in self._numbers[slot.index]]

    def _touched(self, span: range) -> range:
        """The matrices that have bytes in `span`."""
        if not span:
            return range(0)
        first = bisect_right(self._starts, span.start) - 1
        return range(first, bisect_left(self._starts, span.stop))

    def _within(self, number: int, span: range) -> range:
        return _common(range(self._starts[number], self._starts[number + 1]), span)

    def _part(self, span: range) -> list[Tensor]:
        return [self._scales[_slice(self._touched(span))], self._bits[_slice(span)]] if span else []

    def _columns(
        self, ballots: Ballots, numbers: Sequence[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """All ranks' bits and scales for each of the matrices `numbers`."""
        span, first = ballots.span, self._touched(ballots.span).start
        return (
            [ballots.bits[:, _slice(self._within(number, span), span.start)] for number in numbers],
            [ballots.scales[:, number - first] for number in numbers],
        )


def _spans(bounds: Sequence[int]) -> Partition:
    return [range(*pair) for pair in pairwise(bounds)]


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _slice(span: range, origin: int = 0) -> slice:
    return slice(span.start - origin, span.stop - origin)


@contextmanager
def _flat_matrices(slots: Sequence[Slot], tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Each matrix of the contiguous `tensors` as one row. Blocks of columns are copied and back."""
    matrices = [
        matrix
        for slot, tensor in zip(slots, tensors, strict=True)
        for part in slot.layout.parts(tensor)
        for matrix in part
    ]
    copies = [matrix.contiguous() for matrix in matrices]
    yield [copy.view(-1) for copy in copies]
    for matrix, copy in zip(matrices, copies, strict=True):
        if copy is not matrix:
            matrix.copy_(copy)
