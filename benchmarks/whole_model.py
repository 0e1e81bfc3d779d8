"""A whole-model step on GPT-2, and Python's share of a step over many small parameters.

Run it as `python -m benchmarks.whole_model`. It downloads nothing.
"""

import statistics
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from rgkernels import optim, use_backend
from rgkernels.bench.machine import seconds_of

CPU = torch.device("cpu")


def race(steps: list[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Each step's times in ms. They take turns, after a round to warm up."""
    times = [[1e3 * seconds_of(step, CPU) for step in steps] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*times[1:], strict=True)]


def with_gradients(model: nn.Module) -> nn.Module:
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    return model


def whole_model() -> None:
    model = with_gradients(GPT2LMHeadModel(GPT2Config()))
    groups = optim.param_groups(model)
    muon = torch.optim.Muon([p for g in groups if g["use_muon"] for p in g["params"]])
    adamw = torch.optim.AdamW(
        [p for g in groups if not g["use_muon"] for p in g["params"]], weight_decay=0, fused=True
    )
    ours, theirs = race([optim.Muon(model).step, lambda: (muon.step(), adamw.step())], rounds=5)
    ratios = [other / mine for mine, other in zip(ours, theirs, strict=True)]
    mine, other = map(statistics.median, (ours, theirs))
    print(
        f"GPT-2: {mine:.0f} ms; torch.optim.Muon and fused AdamW: {other:.0f} ms; "
        f"{other / mine:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def pythons_share() -> None:
    """The whole `step()`, with its kernels replaced by calls that do nothing."""

    def nothing(*arguments: object, **options: object) -> None:
        pass

    kernels = mock.NonCallableMock(step=nothing)
    with (
        use_backend("cpu"),
        mock.patch("rgkernels.backends.cpu.kernels", return_value=kernels),
        mock.patch.multiple(torch, _fused_adamw_=nothing, _foreach_add_=nothing),
    ):
        for method in (optim.Muon, optim.NorMuon, optim.EF21MuonSign):
            for name, layers, bias, dtype in (
                ("500 matrices", 500, False, torch.float32),
                ("500 bfloat16 matrices", 500, False, torch.bfloat16),
                ("250 matrices and 250 biases", 250, True, torch.float32),
            ):
                model = nn.Sequential(*(nn.Linear(8, 8, bias, dtype=dtype) for _ in range(layers)))
                optimizer = method(optim.param_groups(with_gradients(model)))
                (times,) = race([optimizer.step], rounds=100)
                print(
                    f"Python's share, {method.__name__}, {name}: {statistics.median(times):.2f} ms"
                )


if __name__ == "__main__":
    pythons_share()
    whole_model()
