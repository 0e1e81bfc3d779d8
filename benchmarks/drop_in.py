"""Train a 784-512-512-10 MLP on Fashion-MNIST with `torch.optim.Muon`, and again with ours.

    python -m benchmarks.drop_in

The two runs of a seed differ only in that class.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import rgkernels.optim
from benchmarks.recipes.config import Settings
from benchmarks.recipes.data import Data, Source, load_data
from benchmarks.recipes.models.classifiers import MLP3
from rgkernels.cli.output import say, show_table

MUONS = {"torch.optim.Muon": torch.optim.Muon, "rgkernels.optim.Muon": rgkernels.optim.Muon}
BATCH = 128


def train(muon: type, data: Data, seed: int, steps: int) -> tuple[float, float]:
    """The test accuracy in percent, and the seconds that training took."""
    torch.manual_seed(seed)
    model, sampler = MLP3(1, 28), data.sampler(seed, 0)
    hidden = [model.fc1.weight, model.fc2.weight]
    others = [model.fc1.bias, model.fc2.bias, *model.head.parameters()]
    optimizers = [muon(hidden, lr=0.02, weight_decay=0.01), torch.optim.AdamW(others, lr=3e-4)]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, steps) for each in optimizers]
    start = time.perf_counter()
    for _ in range(steps):
        images, labels = sampler.draw(BATCH)
        model.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        for stepper in (*optimizers, *schedules):
            stepper.step()
    seconds = time.perf_counter() - start
    images, labels = data.probes["test"]
    return 100 * float((model(images).argmax(1) == labels).float().mean()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1290, help="the default is three epochs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    data = load_data(Settings("mlp3", "fashion-mnist", BATCH), Source())

    with rgkernels.use_backend("cpu"):
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in MUONS}
        for seed in args.seeds:
            for name, muon in MUONS.items():
                say(f"{name}, seed {seed}", stderr=True)
                runs[name].append(train(muon, data, seed, args.steps))
    rows = [
        [
            name,
            ", ".join(f"{accuracy:.2f}" for accuracy, _ in results),
            f"{statistics.median(seconds for _, seconds in results):.1f}",
        ]
        for name, results in runs.items()
    ]
    show_table(f"After {args.steps} steps", ["optimizer", "test accuracy", "seconds"], rows)


if __name__ == "__main__":
    main()
