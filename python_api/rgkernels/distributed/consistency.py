"""What ranks check together. Those that disagree on what will travel would hang or abort."""

import hashlib
from collections.abc import Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from rgkernels.distributed.link import Link


def check_consistent(
    links: Sequence[Link], lines: Sequence[str], flags: Sequence[bool]
) -> list[int]:
    """For each flag: 0 if no rank has set it, 1 if some have, and 2 if all have.

    It raises on every rank unless all have the same `lines`, which describe the model and imply
    the number of flags. `links` are the dimensions of a mesh, or a single group.
    """
    digests = [_digest("\n".join(lines).encode()), _digest(bytes(flags))]
    lines_high, flags_high, lines_low, flags_low = _largest(
        links, [*digests, *(-digest for digest in digests)], torch.int64
    )
    if lines_high != -lines_low:
        raise RuntimeError(_difference(links, lines))
    if flags_high == -flags_low:
        return [2 * flag for flag in flags]
    seen = _largest(links, [*flags, *(not flag for flag in flags)], torch.uint8)
    return [some * (2 - lacking) for some, lacking in zip(seen, seen[len(flags) :], strict=False)]


def have_equal_norms(link: Link, tensors: Sequence[Tensor]) -> bool | None:
    """Whether each tensor has one norm on all ranks, beyond what rounding could change.

    None if they cannot show it, being all zero or not finite. This waits for their device.
    """
    norms = torch.stack([torch.linalg.vector_norm(t, 1, dtype=_wide(t)).float() for t in tensors])
    extremes = torch.stack([norms, -norms]).nan_to_num_(torch.inf, torch.inf, torch.inf)
    link.reduce(extremes, largest=True)()
    highest, minus_lowest = extremes[:, extremes[0].isfinite()].cpu()
    return not (highest + minus_lowest > 1e-4 * highest).any() if highest.any() else None


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(text, digest_size=7).digest(), "little")


def _largest(links: Sequence[Link], values: Sequence[int], dtype: torch.dtype) -> list[int]:
    for link in links:
        values = link.largest_on_host(values, dtype)
    return list(values)


def _difference(links: Sequence[Link], lines: Sequence[str]) -> str:
    said = {dist.get_rank(): list(lines)}
    for link in links:
        said = {rank: theirs for some in link.gather(said) for rank, theirs in some.items()}
    first = min(said)
    rank, one, other = next(
        (rank, *pair)
        for rank in sorted(said)
        for pair in zip_longest(said[first], said[rank], fillvalue="nothing more")
        if pair[0] != pair[1]
    )
    return (
        f"The ranks' models, settings or kernels differ: where rank {first} has {one}, rank {rank} "
        f"has {other}. Build the same model and groups on every rank, on the same kernels."
    )
