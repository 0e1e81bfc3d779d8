"""The peak memory of training GPT-2, and what stepping in the backward pass costs in time.

Run it as `python -m benchmarks.memory`. It downloads nothing, and needs glibc 2.33.
"""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.whole_model import CPU, race
from rgkernels.bench.memory import peak_extra_bytes
from rgkernels.optim import Muon, param_groups

Loss = Callable[[], Tensor]
Step = Callable[[Loss], None]


def split(model: nn.Module, use_muon: bool) -> list[Tensor]:
    return [p for g in param_groups(model) if g["use_muon"] == use_muon for p in g["params"]]


def ordinary(*optimizers: torch.optim.Optimizer) -> Step:
    def step(loss: Loss) -> None:
        loss().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def in_backward(optimizer: Muon) -> Step:
    def step(loss: Loss) -> None:
        with optimizer.in_backward():
            loss().backward()

    return step


def adamw_for_the_rest(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(split(model, False), fused=True)


def frozen(model: nn.Module) -> Step:
    """It holds the activations, the AdamW part, and of the hidden matrices only their weights."""
    for param in split(model, True):
        param.requires_grad_(False)
    return ordinary(adamw_for_the_rest(model))


ARMS: dict[str, Callable[[nn.Module], Step]] = {
    "hidden matrices frozen": frozen,
    "torch.optim.AdamW": lambda model: ordinary(torch.optim.AdamW(model.parameters(), fused=True)),
    "torch.optim.Muon": lambda model: ordinary(
        torch.optim.Muon(split(model, True)), adamw_for_the_rest(model)
    ),
    "Muon": lambda model: ordinary(Muon(model)),
    "Muon, bfloat16 momentum": lambda model: ordinary(Muon(model, momentum_dtype=torch.bfloat16)),
    "Muon, in_backward": lambda model: in_backward(Muon(model)),
    "Muon, both": lambda model: in_backward(Muon(model, momentum_dtype=torch.bfloat16)),
}


def training_step(arm: str, tokens: int) -> Callable[[], None]:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    batch = torch.randint(model.config.vocab_size, (1, tokens))
    return partial(ARMS[arm](model), lambda: model(batch, labels=batch).loss)


def peak(arm: str, tokens: int) -> int:
    """From before the model exists until the end of a second step, which has all the state."""

    def train() -> None:
        step = training_step(arm, tokens)
        step()
        step()

    if (found := peak_extra_bytes(train, CPU)) is None:
        raise SystemExit("Measuring the peak needs Linux with glibc 2.33 or later.")
    return found


def peaks(tokens: int) -> None:
    with torch.device("meta"):
        entries = sum(map(Tensor.numel, split(GPT2LMHeadModel(GPT2Config()), True)))
    found = {}
    for arm in ARMS:  # a process each, so that none finds another's workspace
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found[arm] = process.submit(peak, arm, tokens).result()
    rest = found["hidden matrices frozen"] - 4 * entries
    print(f"{entries:,} hidden entries; activations and the AdamW part: {rest / 1e6:.0f} MB")
    for arm, total in found.items():
        own, torchs = total - rest, found["torch.optim.Muon"] - rest
        print(
            f"{arm:24} peak {total / 1e6:5.0f} MB, {own / entries:5.2f} bytes a hidden entry, "
            f"{own / torchs:.2f} of torch.optim.Muon's"
        )


def times(tokens: int) -> None:
    plain, lean = race([training_step(arm, tokens) for arm in ("Muon", "Muon, both")], rounds=11)
    ratios = [after / before for before, after in zip(plain, lean, strict=True)]
    print(
        f"A training step: {statistics.median(plain):.0f} ms, and {statistics.median(lean):.0f} ms "
        f"with both options; {statistics.median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128, help="the length of the one sequence")
    parser.add_argument("--only", choices=["peaks", "times"])
    args = parser.parse_args()
    for measure in (peaks, times):
        if args.only in (None, measure.__name__):
            measure(args.tokens)
