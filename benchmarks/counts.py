"""Count the polar step on a GPU: the default engines beside the library engine. It needs no GPU.

    python -m benchmarks.counts [--architecture sm_90] [--polar-express] [INPUT ...]

Launches, and Triton's blocks and arithmetic, are exact. The library's blocks, the bytes, the
occupancy and the times are estimates.
"""

import argparse
from collections import Counter
from collections.abc import Sequence

import torch

from benchmarks.inputs import HARD_ON_A_GPU, UNTUNED
from rgkernels.backends.cuda.counts import Counts, launches_of, total
from rgkernels.backends.cuda.engine_rule import LIBRARY, Policy
from rgkernels.backends.cuda.workspace import place_stacks
from rgkernels.bench.contestants import five_steps
from rgkernels.bench.engines import stacks_of
from rgkernels.bench.workloads import WORKLOADS, Data, Shape, workload
from rgkernels.cli.output import show_table
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Iteration
from rgkernels.core.tables import Choice, Table, shipped_tables

_SHORT_NAMES = {LIBRARY: "library", Choice("triton"): "whole"}


def inputs() -> dict[str, list[Shape]]:
    workloads = {name: workload(name, torch.device("cuda")) for name in WORKLOADS}
    return workloads | UNTUNED | HARD_ON_A_GPU


def counted(
    shapes: Sequence[Shape], iteration: Iteration, table: Table, triton: bool
) -> tuple[Counts, list[str]]:
    """The counts of the back end's own buckets and families; and their engines, busiest first."""
    assert table.gpu
    policy = Policy(iteration, table if triton else None)
    launches, work = [], Counter[str]()
    for placement in place_stacks(stacks_of(shapes, Data(torch.device("meta"))), policy):
        for family, piles in placement.families.items():
            made = launches_of(family, {pile[3:]: pile.batch for pile in piles}, table)
            launches += made
            name = _SHORT_NAMES.get(family.choice, str(family.choice.tile))
            work[name] += sum(launch.operations for launch in made)
    return total(launches, table.gpu), [name for name, _ in work.most_common()]


def row(name: str, shapes: Sequence[Shape], iteration: Iteration, table: Table) -> list[str]:
    (default, engines), (library, _) = (
        counted(shapes, iteration, table, on) for on in (True, False)
    )
    cells = [
        [
            f"{each.launches:,}",
            f"{each.blocks:,}",
            _digits(each.operations / 1e9),
            _digits(each.bytes / 1e6),
            f"{each.busy:.0%}",
            _digits(1e3 * each.seconds),
        ]
        for each in (default, library)
    ]
    return [name, ", ".join(engines), *map(" / ".join, zip(*cells, strict=True))]


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def main() -> None:
    from benchmarks.untuned import models  # it needs timm and transformers

    known = inputs() | models()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="by default, all")
    parser.add_argument("--architecture", default="sm_90", choices=list(shipped_tables()))
    parser.add_argument("--polar-express", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.inputs) - known.keys():
        parser.error(f"there is no input {min(unknown)!r}: choose from {'; '.join(known)}")
    iteration = five_steps("polar_express" if args.polar_express else DEFAULT_COEFFICIENTS)
    table = shipped_tables()[args.architecture]
    show_table(
        f"The polar step on {args.architecture}, counted: default / library engine",
        ["input", "engines", "launches", "blocks", "GFLOP", "MB", "occupancy", "estimated ms"],
        [row(name, known[name], iteration, table) for name in args.inputs or known],
        text=(0, 1),
    )


if __name__ == "__main__":
    main()
