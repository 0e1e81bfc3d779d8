"""The nine methods in float64, a matrix at a time. It shares no arithmetic with the package."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Triple

FIVE_STEPS = (DEFAULT_COEFFICIENTS,) * 5
SIGN_FAMILY = ("SignSGD", "SignMuon", "MuonSign")


def unit_gain(method: str, rows: int, cols: int) -> float:
    """The default learning-rate multiplier."""
    return cols**-0.5 if method in SIGN_FAMILY else max(1, rows / cols) ** 0.5


@dataclass
class Oracle:
    """The method named `method` on 2-D parameters, with the defaults of `rgkernels.optim`."""

    params: Iterable[Tensor]
    method: str = "Muon"
    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    steps: Sequence[Triple] = FIVE_STEPS
    margin: float = 1.0
    decoupled_weight_decay: bool = True
    cautious_weight_decay: bool = False
    beta2: float = 0.9
    equilibrate: bool = False
    renormalize: bool = False

    def __post_init__(self) -> None:
        self.state: dict[Tensor, dict[str, Any]] = {param: {} for param in self.params}

    @torch.no_grad()
    def step(self) -> None:
        for param, state in self.state.items():
            if not state:
                self._start(param, state)
            model, grad = state.get("exact", param), param.grad
            assert grad is not None
            if not self.decoupled_weight_decay:
                grad = grad.add(model, alpha=self.weight_decay)
            buffer = state["momentum"].lerp_(grad, 1 - self.momentum)
            seen = grad.lerp(buffer, self.momentum) if self.nesterov else buffer
            direction = self._direction(seen, state)
            decay = self.lr * self.weight_decay
            if self.cautious_weight_decay:
                model.sub_(model * (direction * model >= 0), alpha=decay)
            elif self.decoupled_weight_decay:
                model.mul_(1 - decay)
            model.sub_(direction, alpha=self.lr * unit_gain(self.method, *param.shape))
            if model is not param:
                follow(param, model)

    def _start(self, param: Tensor, state: dict[str, Any]) -> None:
        state["momentum"] = torch.zeros_like(param)
        if self.method.startswith("EF21"):
            state["estimator"] = torch.zeros_like(param)
        if self.method == "EF21MuonSign":
            state["exact"] = param.clone()

    def _direction(self, m: Tensor, state: dict[str, Any]) -> Tensor:
        match self.method:
            case "Muon":
                return self._polar(m)
            case "SignSGD":
                return m.sign()
            case "SignMuon":
                return self._polar(m).sign_()
            case "MuonUSign":
                return self._polar(m.sign())
            case "MuonSign":
                return self._polar(m.sign()).sign_()
            case "EF21SignMuon":
                return follow(state["estimator"], self._polar(m))
            case "EF21MuonUSign" | "EF21MuonSign":
                return self._polar(follow(state["estimator"], m))
            case "NorMuon":
                return self._normuon(m, state)
        raise ValueError(f"there is no method {self.method!r}")

    def _polar(self, y: Tensor) -> Tensor:
        x = y / (y.norm().clamp(min=1e-7) * self.margin)
        for a, b, c in self.steps:
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x

    def _normuon(self, m: Tensor, state: dict[str, Any]) -> Tensor:
        rows, cols = m.shape
        if self.equilibrate:
            m = m * (m.norm() / rows**0.5 / m.norm(dim=1, keepdim=True).clamp(min=1e-6))
        o = self._polar(m)
        if self.renormalize:
            o *= min(rows, cols) ** 0.5 / o.norm().clamp(min=1e-6)
        squares = o.square().mean(dim=1 if rows >= cols else 0, keepdim=True)
        average = state["neurons"] = (
            self.beta2 * state.get("neurons", 0.0) + (1 - self.beta2) * squares
        )
        gains = average.clamp(min=1e-10).rsqrt()
        return o.mul_(gains * (squares.sum() / (squares * gains**2).sum().clamp(min=1e-30)).sqrt())


def follow(estimator: Tensor, target: Tensor) -> Tensor:
    """E <- E + mean|Y - E| sign(Y - E)."""
    residual = target - estimator
    scale = residual.abs().mean()
    return estimator.addcmul_(residual.sign_(), scale)
