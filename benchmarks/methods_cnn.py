"""Train a small CNN on Fashion-MNIST with each method, at several learning rates.

    python -m benchmarks.methods_cnn

The table gives test accuracy in percent. Its last column is the rate that did best on 5,000
held-out training images. At rate 0 only the first convolution, the head and the biases learn.
"""

import argparse
from contextlib import nullcontext

import torch
from torch import nn

from benchmarks.recipes.config import Settings
from benchmarks.recipes.data import Data, Source, load_data
from rgkernels import optim
from rgkernels.bench.methods import OPTIMIZERS
from rgkernels.cli.output import say, show_table

BATCH = 128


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


def accuracies(method: str, lr: float, steps: int, seed: int, data: Data) -> list[float]:
    """Train with a rate that falls linearly to 0, and give the validation and test percentages."""
    torch.manual_seed(seed)
    model, sampler = small_cnn(), data.sampler(seed, 0)
    optimizer = getattr(optim, method)(optim.param_groups(model, adamw_lr=1e-3), lr=lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for _ in range(steps):
        images, labels = sampler.draw(BATCH)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    tests = data.probes["val"], data.probes["test"]
    with torch.no_grad(), getattr(optimizer, "using_exact", nullcontext)():
        return [100 * float((model(x).argmax(1) == y).float().mean()) for x, y in tests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--methods", nargs="+", default=OPTIMIZERS, choices=OPTIMIZERS)
    add("--rates", nargs="+", type=float, default=[0, 0.01, 0.03, 0.1, 0.3, 1])
    add("--steps", type=int, default=400)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    data = load_data(Settings("cnn", "fashion-mnist", BATCH), Source())

    rows = []
    for method in args.methods:
        say(method, stderr=True)
        scores = {lr: accuracies(method, lr, args.steps, args.seed, data) for lr in args.rates}
        best = max(scores, key=lambda lr: scores[lr][0])
        rows.append([method, *(f"{score[1]:.1f}" for score in scores.values()), f"{best:g}"])
    headers = ["method", *(f"lr {lr:g}" for lr in args.rates), "best"]
    show_table(f"Test accuracy after {args.steps} steps", headers, rows)


if __name__ == "__main__":
    main()
