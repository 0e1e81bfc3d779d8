"""A whole training step of one model, with AdamW, with torch's Muon and with ours."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from rgkernels.bench.contestants import HYPERPARAMETERS
from rgkernels.bench.machine import seconds_of
from rgkernels.bench.models import Task, muon_layouts
from rgkernels.bench.race import compared, turns, warm_up_steps
from rgkernels.core.iteration import Coefficients
from rgkernels.optim import Muon, param_groups

ADAMW, TORCH, OURS = "AdamW", "torch.optim.Muon", "rgkernels.optim.Muon"


class TorchMuon:
    """`torch.optim.Muon` on a view of each hidden matrix, since it takes only two dimensions, and
    fused AdamW on the rest."""

    def __init__(self, model: nn.Module) -> None:
        self._layouts = muon_layouts(model)
        self._views = {param: self._matrices(param, param.detach()) for param in self._layouts}
        matrices = [view for views in self._views.values() for view in views]
        rest = [param for param in model.parameters() if param not in self._layouts]
        self._optimizers = [
            torch.optim.Muon(matrices, **HYPERPARAMETERS),
            torch.optim.AdamW([{"params": rest}], fused=True),
        ]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {param: state for each in self._optimizers for param, state in each.state.items()}

    def attach_gradients(self) -> None:
        for param, views in self._views.items():
            grads = [None] * len(views) if param.grad is None else self._matrices(param, param.grad)
            for view, grad in zip(views, grads, strict=True):
                view.grad = grad

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()

    def _matrices(self, param: Tensor, tensor: Tensor) -> list[Any]:
        return [matrix for part in self._layouts[param].parts(tensor) for matrix in part]


def training_steps(
    task: Task, autocast: bool, coefficients: Coefficients, seconds: float
) -> dict[str, Any]:
    """Each round takes one forward and backward pass, and then every optimizer's step from its
    gradients. A whole step is the pass and one of those."""
    model = task.model
    device = next(model.parameters()).device
    torchs = TorchMuon(model)
    optimizers: dict[str, Any] = {
        ADAMW: torch.optim.AdamW(model.parameters(), fused=True),
        TORCH: torchs,
        OURS: Muon(param_groups(model), ns_coefficients=coefficients, **HYPERPARAMETERS),
    }
    losses: list[Tensor] = []

    def forward_and_backward() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = task.loss()
        loss.backward()
        losses.append(loss.detach())

    def one_round(order: list[str]) -> dict[str, float]:
        model.zero_grad()
        torchs.attach_gradients()  # or its views would keep the old ones in memory
        times = {"pass": seconds_of(forward_and_backward, device)}
        if not math.isfinite(losses.pop()):  # a step on such gradients says nothing of a real one
            raise RuntimeError("the loss is not finite: try another --dtype")
        torchs.attach_gradients()
        return times | {name: seconds_of(optimizers[name].step, device) for name in order}

    for _ in range(warm_up_steps(device)):
        one_round(list(optimizers))
    rounds = [one_round(order) for order in turns(optimizers, seconds)]
    # The passes are the same work for all, so their noise says nothing of who is faster.
    passes = statistics.median(times["pass"] for times in rounds)
    whole = {name: [passes + times[name] for times in rounds] for name in optimizers}
    return {
        "parameters": sum(param.numel() for param in model.parameters()),
        "unit": task.unit,
        "units_a_step": task.units,
        "pass_ms": 1e3 * passes,
        "optimizers": {
            name: {
                "optimizer_ms": 1e3 * statistics.median(times[name] for times in rounds),
                **compared(whole[name], whole[OURS]),
                "units_a_second": task.units / statistics.median(whole[name]),
                "state_mb": _state_bytes(optimizer) / 1e6,
            }
            for name, optimizer in optimizers.items()
        },
    }


def _state_bytes(optimizer: Any) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
