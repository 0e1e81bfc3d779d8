"""Which engine takes each shape: a fixed rule on the architecture and the counts."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from rgkernels.backends.cuda.counts import LAUNCH_SECONDS, Counts, launches_of, total
from rgkernels.backends.cuda.families import Family, Shape, family_of, padded, whole_tile
from rgkernels.core.buckets import grouped
from rgkernels.core.iteration import Iteration
from rgkernels.core.tables import TILES, Choice, Table

LIBRARY = Choice("float16")
# From here, the offsets within a tile could pass 32 bits.
_LONGEST_SIDE = 1 << 21
# How many times slower than its estimate a kernel may turn out.
_DOUBT = 2


class Policy(NamedTuple):
    """All that the choice depends on, besides the shapes."""

    iteration: Iteration
    table: Table | None  # None where Triton is not to run
    only_triton: bool = False


def choices(census: Mapping[Shape, int], policy: Policy) -> dict[Shape, Choice]:
    """For so many matrices of each shape. Those that could share their launches go one way."""
    table = policy.table
    if table is None or table.gpu is None:  # one that was tuned without Triton has no tilings
        return dict.fromkeys(census, LIBRARY)
    chosen = {}
    for shape in census:
        tuned = table.choice(*shape)
        if max(shape) >= _LONGEST_SIDE:
            chosen[shape] = LIBRARY
        elif tuned and (tuned.engine == "triton" or (tuned == LIBRARY and not policy.only_triton)):
            chosen[shape] = tuned
    rest = [shape for shape in census if shape not in chosen]
    for shapes in grouped(rest, launch_group):
        chosen |= dict.fromkeys(shapes, _best({shape: census[shape] for shape in shapes}, policy))
    return chosen


def launch_group(shape: Shape) -> tuple[int | None, int]:
    """Matrices that agree in this can share their launches."""
    return whole_tile(shape), -(-min(shape) // TILES[0])


def candidates(shape: Shape) -> list[Choice]:
    """Triton's ways to take `shape`."""
    whole = [Choice("triton")] if whole_tile(shape) else []
    return whole + [Choice("triton", tile) for tile in TILES if max(shape) < _LONGEST_SIDE]


def counts_of(
    chosen: Mapping[Shape, Choice], census: Mapping[Shape, int], policy: Policy
) -> Counts:
    table = policy.table
    assert table is not None
    assert table.gpu is not None
    families: dict[Family, dict[Shape, int]] = defaultdict(lambda: defaultdict(int))
    for shape, batch in census.items():
        choice = chosen[shape]
        families[family_of(shape, choice, policy.iteration)][padded(shape, choice)] += batch
    launches = [each for item in families.items() for each in launches_of(*item, table)]
    return total(launches, table.gpu)


def _best(census: Mapping[Shape, int], policy: Policy) -> Choice:
    """The quickest by count. Triton's rates are guesses, so it must also do no more work."""
    ways = [LIBRARY, *candidates(next(iter(census)))]
    counts = {way: counts_of(dict.fromkeys(census, way), census, policy) for way in ways}
    library = counts[LIBRARY]

    def is_safe(way: Choice) -> bool:
        ours = counts[way]
        if ours.busy < 0.5 <= library.busy:
            return False
        # Padding to one tile may add work, if all of it ends before the library's launches could.
        if way.tile is None and _DOUBT * ours.seconds <= library.launches * LAUNCH_SECONDS:
            return True
        return ours.operations <= library.operations and ours.bytes <= library.bytes

    allowed = ways[1:] if policy.only_triton else list(filter(is_safe, ways))
    return min(allowed, key=lambda way: counts[way].seconds)
