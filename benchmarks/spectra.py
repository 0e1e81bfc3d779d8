"""Times `analyze` beside WeightWatcher called directly, and compares their values.

python -m benchmarks.spectra [--randomize] [--blocks N] [MODEL]
"""

import argparse
import logging
import time

from torch import nn
from transformers import AutoModel
from weightwatcher import WeightWatcher

from rgkernels.spectral import analyze
from rgkernels.spectral.table import FIT_COLUMNS, WATCHED_COLUMNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--randomize", action="store_true")
    parser.add_argument("--blocks", type=int, help="only this many of the first blocks")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    modules = AutoModel.from_pretrained(args.model).float().modules()
    # Only the blocks, since WeightWatcher would also analyse the embeddings.
    blocks = next(module for module in modules if isinstance(module, nn.ModuleList))[: args.blocks]

    start = time.perf_counter()
    ours = analyze(blocks, args.randomize)
    middle = time.perf_counter()
    theirs = WeightWatcher(model=blocks).analyze(ERG=True, randomize=args.randomize, savefig=False)
    own, direct = middle - start, time.perf_counter() - middle

    columns = [column for column in WATCHED_COLUMNS | FIT_COLUMNS if column != "num_traps"]
    found, expected = (table[columns].to_numpy(float) for table in (ours, theirs))
    difference = (abs(found - expected) / abs(expected).clip(min=1e-9)).max()
    print(f"{len(ours)} matrices: {own:.2f} s against {direct:.2f} s, {direct / own:.1f}x")
    print(f"The largest relative difference of a value is {difference:.1e}.")


if __name__ == "__main__":
    main()
