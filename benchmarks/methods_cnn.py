"""Train a small CNN on Fashion-MNIST with each method, at several learning rates.

    python -m benchmarks.methods_cnn

The table gives test accuracy in percent. Its last column is the rate that did best on 5,000
held-out training images. At rate 0 only the first convolution, the head and the biases learn.
"""

import argparse
import gzip
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from rgkernels import optim
from rgkernels.bench.methods import OPTIMIZERS
from rgkernels.cli.output import say, show_table

Split = tuple[Tensor, Tensor]
BATCH, HELD_OUT = 128, 5000
MEAN, DEVIATION = 0.2860, 0.3530


def read_split(folder: Path, prefix: str) -> Split:
    def contents(name: str, header: int) -> Tensor:
        raw = bytearray(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(raw, dtype=torch.uint8, offset=header)

    images = contents("images-idx3", 16).view(-1, 1, 28, 28)
    return (images / 255 - MEAN) / DEVIATION, contents("labels-idx1", 8).long()


def small_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def accuracies(
    method: str, lr: float, steps: int, seed: int, train: Split, *tests: Split
) -> list[float]:
    """Train with a rate that falls linearly to 0, and give the percentage right in each test."""
    torch.manual_seed(seed)
    model = small_cnn()
    optimizer = getattr(optim, method)(optim.param_groups(model, adamw_lr=1e-3), lr=lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for batch in torch.randint(len(train[1]), (steps, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train[0][batch]), train[1][batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad(), getattr(optimizer, "using_exact", nullcontext)():
        return [100 * float((model(x).argmax(1) == y).float().mean()) for x, y in tests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="the four .gz files")
    add("--methods", nargs="+", default=OPTIMIZERS, choices=OPTIMIZERS)
    add("--rates", nargs="+", type=float, default=[0, 0.01, 0.03, 0.1, 0.3, 1])
    add("--steps", type=int, default=400)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        (images, labels), test = (read_split(args.data, prefix) for prefix in ("train", "t10k"))
    except OSError as error:
        parser.error(f"{error}. Run `apt install dataset-fashion-mnist`, or pass --data.")
    train, held_out = zip(*(t.tensor_split([-HELD_OUT]) for t in (images, labels)), strict=True)

    rows = []
    for method in args.methods:
        say(method, stderr=True)
        scores = {
            lr: accuracies(method, lr, args.steps, args.seed, train, held_out, test)
            for lr in args.rates
        }
        best = max(scores, key=lambda lr: scores[lr][0])
        rows.append([method, *(f"{score[1]:.1f}" for score in scores.values()), f"{best:g}"])
    headers = ["method", *(f"lr {lr:g}" for lr in args.rates), "best"]
    show_table(f"Test accuracy after {args.steps} steps", headers, rows)


if __name__ == "__main__":
    main()
