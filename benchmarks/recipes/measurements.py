"""What is measured at an evaluation."""

import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.recipes.data import Batch
from benchmarks.recipes.models import Model
from rgkernels.spectral import analyze

CORRECTION_COLUMNS = (
    "global_step",
    "parameter",
    "status",
    "reason",
    "retained_rank",
    "correction_ratio",
    "correction_capped",
    "trace_log_residual_before",
    "base_trace_log_drift",
    "corrected_trace_log_drift",
    "predicted_trace_log_after",
)


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """The mean over images or tokens. `targets` are classes, or mixtures of them."""
    if not targets.is_floating_point():
        targets = targets.flatten()
    return F.cross_entropy(logits.flatten(0, -2).float(), targets, label_smoothing=smoothing)


@torch.no_grad()
def loss_and_accuracy(
    model: Model, probe: Batch, chunk: int, device: torch.device
) -> tuple[float, float]:
    """The mean loss, and the accuracy in per cent."""
    loss = right = 0.0
    for inputs, targets in zip(*(tensor.split(chunk) for tensor in probe), strict=True):
        logits, targets = model(inputs.to(device)), targets.to(device)
        loss += cross_entropy(logits, targets).item() * targets.numel()
        right += (logits.argmax(-1) == targets).sum().item()
    return loss / probe[1].numel(), 100 * right / probe[1].numel()


def gains(model: Model, initial: dict[str, Tensor]) -> dict[str, float]:
    """The least, median and largest ||W - W_0||_F / sqrt(fan-out) of the matrices in `initial`."""
    moved = [
        (model.get_parameter(name).detach().cpu() - start).norm() / len(start) ** 0.5
        for name, start in initial.items()
    ]
    values = torch.stack(moved).quantile(torch.tensor([0.0, 0.5, 1.0])).tolist()
    return dict(zip(("gain_min", "gain_median", "gain_max"), values, strict=True))


def spectra(model: Model) -> list[dict[str, Any]]:
    """Every column of the diagnostics, a row for each layer, with a fused QKV cut in three."""
    matrices = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            matrix = module.weight.detach().flatten(1)
            parts = [f"[{part}]" for part in "qkv"] if name.endswith("qkv") else [""]
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                matrices[f"{name}.weight{part}"] = rows
    # Numbered, since `analyze` would take the patch embedding's name for a table's and skip it.
    numbered = {f"{i}.weight": matrix for i, matrix in enumerate(matrices.values())}
    table = analyze(numbered, randomize=True, progress=False)
    rows = json.loads(table.to_json(orient="records", double_precision=15))
    return [{"parameter": name, **row} for name, row in zip(matrices, rows, strict=True)]
