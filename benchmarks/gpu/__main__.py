"""Build, check, tune and time the GPU back end, in three parts that can each run alone."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import requirements
from benchmarks.gpu.runner import ROOT, Run, run_part


def main() -> int:
    start = time.monotonic()
    args = _arguments()
    if missing := requirements.missing(args.rehearse):
        sys.exit(missing)
    from benchmarks.gpu import parts  # it imports what was just looked for

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the stages are ended too
    folder, table = args.folder.resolve(), args.table and args.table.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    failed = []
    for number in args.part:
        with tempfile.TemporaryDirectory() as scratch:
            run = Run(folder, Path(scratch), number, args.rehearse, args.compile, table)
            failed += run_part(parts.PARTS[number](run), run, start)
        start = time.monotonic()
    print(f"The results are in {folder}.", f"Failed: {'; '.join(failed)}." if failed else "")
    return bool(failed)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/gpu.sh", description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=ROOT / "results/gpu", help="default: results/gpu")
    add(
        "--part",
        nargs="+",
        type=int,
        choices=(1, 2, 3),
        default=(1, 2, 3),
        help="1: probes, memcheck, timings and tests; 2: the tuning sweep; 3: its confirmation, "
        "racecheck, graphs, two ranks and the CPU (default: all)",
    )
    add("--table", type=Path, help="the table that part 3 confirms (default: the folder's)")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether to time the peers that need torch.compile",
    )
    add("--rehearse", action="store_true", help="run on an emulated GPU, at small sizes")
    args = parser.parse_args()
    if args.table and not args.table.is_file():
        parser.error(f"--table {args.table} is not a file")
    return args


if __name__ == "__main__":
    sys.exit(main())
