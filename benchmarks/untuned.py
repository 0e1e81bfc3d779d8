"""Time Muon on shapes, dtypes and thread counts that nothing was tuned for.

python -m benchmarks.untuned [CASE ...]
"""

import sys
from typing import NamedTuple

import timm
import torch

from rgkernels.bench.contestants import ours
from rgkernels.bench.peers import peers
from rgkernels.bench.race import Race
from rgkernels.bench.workloads import CPU_WORKLOADS, Data, Shape, workload
from rgkernels.cli.output import say, show_table
from rgkernels.optim import param_groups

CPU = torch.device("cpu")


class Case(NamedTuple):
    shapes: list[Shape]
    dtype: torch.dtype = torch.float32
    threads: int = torch.get_num_threads()


def model_shapes(name: str) -> list[Shape]:
    with torch.device("meta"):
        groups = param_groups(timm.create_model(name))
    return [
        (len(p), p[0].numel()) for group in groups if group["use_muon"] for p in group["params"]
    ]


def cases() -> dict[str, Case]:
    vit = workload("vit", CPU)
    return {
        **{
            f"{name}, off the tiles": Case([(m + 3, n - 5) for m, n in workload(name, CPU)])
            for name in CPU_WORKLOADS
        },
        "one 8x8": Case([(8, 8)]),
        "one 32x32": Case([(32, 32)]),
        "one 512x512": Case([(512, 512)]),
        "200 of 16x16": Case([(16, 16)] * 200),
        "500 distinct small": Case([(8 + i % 25 * 3, 8 + i // 25 * 5) for i in range(500)]),
        "LoRA, rank 8": Case([(8, 4096), (4096, 8)] * 16),
        "LoRA, rank 64": Case([(64, 4096), (4096, 64)] * 4),
        "96x30000": Case([(96, 30000)]),
        "1600x1600": Case([(1600, 1600)]),
        "4096x4096": Case([(4096, 4096)]),
        **{name: Case(model_shapes(name)) for name in ("efficientnet_b0", "convnext_tiny")},
        "vit, bfloat16": Case(vit, torch.bfloat16),
        "vit, float16": Case(vit, torch.float16),
        "vit, 1 thread": Case(vit, threads=1),
        "vit, 4 threads a core": Case(vit, threads=4 * torch.get_num_threads()),
    }


def main() -> None:
    field = [ours("Muon"), *(peers(CPU, compile=False)[name] for name in ("torch", "batched"))]
    rows = []
    for name, case in cases().items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        say(name, stderr=True)
        torch.set_num_threads(case.threads)
        results = Race(field, case.shapes, Data(CPU, case.dtype)).run(1.5).results()
        mine = results.pop(field[0].name)["median_ms"]
        peer = min(result["median_ms"] for result in results.values())
        rows.append([name, f"{peer:.4g}", f"{mine:.4g}", f"{peer / mine:.2f}x"])
    show_table("Milliseconds a step", ["case", "fastest peer", "ours", "speed-up"], rows)


if __name__ == "__main__":
    main()
