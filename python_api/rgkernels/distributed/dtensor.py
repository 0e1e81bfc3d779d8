"""How a DTensor is cut among the ranks, and how its pieces travel to one of them and back."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rgkernels.distributed.link import Link
from rgkernels.distributed.schedule import Job, bucket_limit, in_rounds, overlap

_DTENSOR = "torch.distributed.tensor"  # slow to import, and until then there is no DTensor


class Cut(NamedTuple):
    """The ranks of `link` hold the chunks of a tensor's `dim`, or with no `dim`, copies of it."""

    link: Link
    dim: int | None

    def chunk(self, length: int, rank: int) -> tuple[int, int]:
        """Where a rank's chunk starts, and its length."""
        shard = sys.modules[_DTENSOR].Shard
        size, start = shard.local_shard_size_and_offset(length, self.link.size, rank)
        return start, size


class Parcel(NamedTuple):
    """This rank's pieces of some tensors, whose wholes have one `shape` and one `owner`."""

    tensors: list[Tensor]
    shape: Sequence[int]
    owner: int  # a number in mixed radix, with a digit for each cut and the last cut's lowest
    label: Any

    def entries(self) -> int:
        return math.prod(self.shape)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get(_DTENSOR)
    return module is not None and isinstance(tensor, module.DTensor)


def has_dtensors(tensors: Iterable[Tensor]) -> bool:
    module = sys.modules.get(_DTENSOR)
    return module is not None and any(
        issubclass(t, module.DTensor) for t in set(map(type, tensors))
    )


def local(tensor: Any) -> Tensor:
    """The part of `tensor` that this rank holds."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def sharding(tensor: Any) -> tuple[Any, ...]:
    """A DTensor's mesh and placements, or nothing for a plain tensor."""
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else ()


def links_of(tensor: Any) -> list[Link]:
    """A link along each dimension of a DTensor's mesh."""
    return [Link(group, local(tensor).device) for group in tensor.device_mesh.get_all_groups()]


def cuts_of(tensor: Any) -> list[Cut]:
    """A DTensor's cuts, in the order in which they were made. Copies come last."""
    mesh, placements = tensor.device_mesh, tensor.placements
    plain, strided, copies = [], [], []
    for axis, (placement, link) in enumerate(zip(placements, links_of(tensor), strict=True)):
        if link.size == 1:
            continue
        kind = type(placement).__name__
        if kind == "Replicate":
            copies.append(Cut(link, None))
        elif kind == "Shard":
            plain.append(Cut(link, placement.dim))
        elif kind == "_StridedShard" and placement.split_factor == math.prod(
            mesh.size(later)
            for later in range(axis + 1, mesh.ndim)
            if type(placements[later]).__name__ == "Shard"
            and placements[later].dim == placement.dim
        ):
            strided.append(Cut(link, placement.dim))  # FSDP2's cut of a tensor-parallel shard
        else:
            raise ValueError(f"it is placed as {placements}: use Shard and Replicate")
    return plain + strided + copies


def locate(shape: Sequence[int], cuts: Sequence[Cut]) -> tuple[list[int], list[int]]:
    """Where this rank's piece of a tensor starts, and its shape."""
    starts, lengths = [0] * len(shape), list(shape)
    for cut in cuts:
        if cut.dim is not None:
            start, lengths[cut.dim] = cut.chunk(lengths[cut.dim], cut.link.rank)
            starts[cut.dim] += start
    return starts, lengths


def origin(shape: Sequence[int], cuts: Sequence[Cut]) -> int:
    """The position, in the whole tensor, of the first entry of this rank's piece."""
    starts = locate(shape, cuts)[0]
    return sum(start * math.prod(shape[dim + 1 :]) for dim, start in enumerate(starts))


def check_cuts(tensor: Tensor) -> None:
    expected, held = tuple(locate(tensor.shape, cuts_of(tensor))[1]), tuple(local(tensor).shape)
    if held != expected:
        raise ValueError(
            f"this rank holds {held} of it where its placements imply {expected}: "
            "cut it as torch.chunk does"
        )


def cut_like(whole: Tensor, model: Tensor) -> Tensor:
    """The plain tensor `whole`, which every rank has, as a DTensor that is placed as `model` is."""
    distribute = sys.modules[_DTENSOR].distribute_tensor
    placed: Tensor = distribute(whole, *sharding(model), src_data_rank=None).clone()
    return placed


def gathered(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def ranks_of(cuts: Sequence[Cut]) -> int:
    return math.prod(cut.link.size for cut in cuts)


def visit_all(
    parcels: Sequence[Parcel], cuts: Sequence[Cut], job: Callable[[list[Parcel]], Job]
) -> None:
    """Run a `job`, which calls `visit`, on a bucket of each owner's parcels at a time."""
    owners, limit = [parcel.owner for parcel in parcels], bucket_limit(cuts[0].link.device)
    rounds = in_rounds(parcels, owners, ranks_of(cuts), Parcel.entries, limit)
    overlap(job([parcel for bucket in buckets for parcel in bucket]) for buckets in rounds)


def visit(
    parcels: list[Parcel],
    cuts: Sequence[Cut],
    work: Callable[[list[Parcel]], None],
    written: Sequence[int],
) -> Job:
    """Make each parcel whole on its owner, call `work` there, and return the `written` tensors.

    `work` may write to those, or put others in their place. The cuts are undone one at a time, so
    a mesh needs no process group beyond those of its dimensions.
    """
    if not cuts:
        if parcels:
            work(parcels)
        return
    *earlier, cut = cuts
    link = cut.link
    owned: list[list[Parcel]] = [[] for _ in range(link.size)]
    for parcel in parcels:
        owned[parcel.owner % link.size].append(parcel)
    joined = [
        parcel._replace(tensors=_room(parcel, earlier, cut), owner=parcel.owner // link.size)
        for parcel in owned[link.rank]
    ]
    if cut.dim is None:
        yield from visit(joined, earlier, work, written)
        for target, source in zip(
            _of(owned[link.rank], written), _of(joined, written), strict=True
        ):
            target.copy_(source)
        waits = [link.broadcast(_of(own, written), owner) for owner, own in enumerate(owned)]
    else:
        wait = link.swap([_of(own) for own in owned], _chunks(_of(joined), cut))
        yield
        wait()
        yield from visit(joined, earlier, work, written)
        waits = [
            link.swap(_chunks(_of(joined, written), cut), [_of(own, written) for own in owned])
        ]
    del joined
    yield
    for wait in waits:
        wait()


def _room(parcel: Parcel, earlier: Sequence[Cut], cut: Cut) -> list[Tensor]:
    """Where the parcel's tensors go when `cut` is undone."""
    if cut.dim is None:
        return list(parcel.tensors)
    return [tensor.new_empty(locate(parcel.shape, earlier)[1]) for tensor in parcel.tensors]


def _of(parcels: Sequence[Parcel], places: Sequence[int] | None = None) -> list[Tensor]:
    return [
        tensor
        for parcel in parcels
        for place, tensor in enumerate(parcel.tensors)
        if places is None or place in places
    ]


def _chunks(tensors: Sequence[Tensor], cut: Cut) -> list[list[Tensor]]:
    """Each rank's chunk of each tensor."""
    assert cut.dim is not None
    return [
        [tensor.narrow(cut.dim, *cut.chunk(tensor.shape[cut.dim], rank)) for tensor in tensors]
        for rank in range(cut.link.size)
    ]
