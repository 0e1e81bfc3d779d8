"""Time the methods and the public functions on inputs that nothing was tuned for.

python -m benchmarks.untuned [--subject NAME ...] [CASE ...]
"""

import argparse
from typing import NamedTuple

import timm
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from benchmarks.functions import FUNCTIONS
from benchmarks.inputs import UNTUNED
from rgkernels.bench.contestants import Contestant, Stepper, eager, ours
from rgkernels.bench.methods import METHODS
from rgkernels.bench.models import muon_layers
from rgkernels.bench.peers import peers
from rgkernels.bench.race import Race
from rgkernels.bench.workloads import Data, Shape, workload
from rgkernels.cli.output import say, show_table
from rgkernels.core.operands import present
from rgkernels.optim import METHODS as OPTIMIZERS

CPU = torch.device("cpu")
SUBJECTS = (*METHODS, *FUNCTIONS)
# Two blocks each of BERT-base, T5-small and SmolLM2-135M.
TRANSFORMERS = {
    "bert": {"num_hidden_layers": 2},
    "t5": {"num_layers": 1},
    "llama": {
        "num_hidden_layers": 2,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
}


class Case(NamedTuple):
    shapes: list[Shape]
    dtype: torch.dtype = torch.float32
    threads: int = torch.get_num_threads()
    channels_last: bool = False


def models() -> dict[str, list[Shape]]:
    with torch.device("meta"):
        built = {name: timm.create_model(name) for name in ("efficientnet_b0", "convnext_tiny")}
        for name, sizes in TRANSFORMERS.items():
            built[name] = AutoModel.from_config(AutoConfig.for_model(name, **sizes))
    return {name: list(muon_layers(model).values()) for name, model in built.items()}


def cases() -> dict[str, Case]:
    vit = workload("vit", CPU)
    return {
        **{name: Case(shapes) for name, shapes in (UNTUNED | models()).items()},
        "resnet18, channels_last": Case(workload("resnet18", CPU), channels_last=True),
        "vit, bfloat16": Case(vit, torch.bfloat16),
        "vit, float16": Case(vit, torch.float16),
        "vit, 1 thread": Case(vit, threads=1),
        "vit, 4 threads a core": Case(vit, threads=4 * torch.get_num_threads()),
    }


def on_convolutions(method: str) -> Contestant:
    """Ours, on the same memory seen as channels-last kernels. The baselines take only matrices."""

    def kernel(matrix: torch.Tensor) -> torch.Tensor:
        side = 1 if matrix.shape[1] % 9 else 3
        return matrix.view(len(matrix), side, side, -1).movedim(-1, 1)

    def build(matrices: list[nn.Parameter]) -> Stepper:
        params = [nn.Parameter(kernel(matrix.detach())) for matrix in matrices]
        for param, matrix in zip(params, matrices, strict=True):
            param.grad = kernel(present(matrix.grad))
        return OPTIMIZERS[method](params)

    return Contestant(method, build)


def field(subject: str, case: Case) -> list[Contestant]:
    """Ours, and then its baselines. Empty where the case does not apply."""
    if subject not in OPTIMIZERS:
        return [] if case.channels_last else FUNCTIONS.get(subject) or METHODS[subject](CPU)
    mine = on_convolutions(subject) if case.channels_last else ours(subject)
    if subject == "Muon":
        return [mine, *(peers(CPU, compile=False)[name] for name in ("torch", "batched", "gram"))]
    return [mine, eager(subject, torch.bfloat16)]


def timed(subject: str, case: Case) -> str:
    if not (contestants := field(subject, case)):
        return ""
    torch.set_num_threads(case.threads)
    results = Race(contestants, case.shapes, Data(CPU, case.dtype)).run(1.5).results()
    mine = results.pop(contestants[0].name)["median_ms"]
    return f"{min(result['ratio'] for result in results.values()):.2f}x ({mine:.3g})"


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(known))
    parser.add_argument("--subject", action="append", choices=SUBJECTS, help="by default, all")
    options = parser.parse_args()
    for subject in options.subject or SUBJECTS:
        say(subject, stderr=True)
        rows = [[name, timed(subject, known[name])] for name in options.cases]
        show_table(subject, ["case", "over the fastest baseline (our ms)"], rows)


if __name__ == "__main__":
    main()
