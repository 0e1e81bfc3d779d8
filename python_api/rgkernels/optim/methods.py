"""The nine methods. Each states its direction D, for which the fused `_stages` stand in.

M is the momentum, C(Y) = mean|Y| sign(Y), and an estimator E starts at 0.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from rgkernels.core.operands import SECOND_MOMENT, Stage, Stages
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.optimizer import MatrixOptimizer

State = dict[str, Tensor]


def sign(y: Tensor) -> Tensor:
    """NaN where `y` is not finite, which torch's own sign would hide."""
    return y.sign().add_(y, alpha=0)


def follow(estimator: Tensor, target: Tensor) -> Tensor:
    """E <- E + C(Y - E), for each matrix."""
    gap = target - estimator
    return estimator.addcmul_(sign(gap), gap.abs().mean((1, 2), keepdim=True))


def norms(y: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(y, keepdim=True)


class Muon(MatrixOptimizer):
    """D = polar(M). It takes the place of `torch.optim.Muon`."""

    _stages = Stages()

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return self.polar(m, group)


class SignSGD(MatrixOptimizer):
    """D = sign(M), for tensors of any shape."""

    family = "sign"
    _stages = Stages(polar=False, after=Stage.SIGN)

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return sign(m)


class SignMuon(MatrixOptimizer):
    """D = sign(polar(M))."""

    family = "sign"
    _stages = Stages(after=Stage.SIGN)

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return sign(self.polar(m, group))


class MuonUSign(MatrixOptimizer):
    """D = polar(sign(M))."""

    _stages = Stages(before=Stage.SIGN)

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return self.polar(sign(m), group)


class MuonSign(MatrixOptimizer):
    """D = sign(polar(sign(M)))."""

    family = "sign"
    _stages = Stages(before=Stage.SIGN, after=Stage.SIGN)

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return sign(self.polar(sign(m), group))


class EF21SignMuon(MatrixOptimizer):
    """D = E, after E <- E + C(polar(M) - E)."""

    buffers = ("dir_estimator",)
    _stages = Stages(after=Stage.EF21)

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return follow(state["dir_estimator"], self.polar(m, group))


class EF21MuonUSign(MatrixOptimizer):
    """D = polar(E), after E <- E + C(M - E)."""

    buffers = ("grad_estimator",)
    _stages = Stages(before=Stage.EF21)

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return self.polar(follow(state["grad_estimator"], m), group)


class EF21MuonSign(MatrixOptimizer):
    """`EF21MuonUSign` moves an exact model X; then the parameter follows by W <- W + C(X - W).

    The state holds X - W, so weights that are loaded or edited move both models. With
    `gradients="local"` only a matrix's owner knows X, so every rank must make the calls below.
    """

    buffers = ("grad_estimator",)
    _stages = Stages(before=Stage.EF21, downlink=True)
    _exact_installed = False

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        return self.polar(follow(state["grad_estimator"], m), group)

    @contextmanager
    def using_exact(self) -> Iterator[None]:
        """`restore_exact()` for the length of a block, as for evaluation or export."""
        self._refuse_inside_exact("using_exact()")
        tensors = [tensor for pair in self._residuals().items() for tensor in pair]
        saved = [tensor.detach().clone() for tensor in tensors]
        try:
            self.restore_exact()
            self._exact_installed = True
            yield
        finally:
            self._exact_installed = False
            with torch.no_grad():
                for tensor, before in zip(tensors, saved, strict=True):
                    tensor.copy_(before)

    @torch.no_grad()
    def restore_exact(self) -> None:
        """Install the exact model in the parameters for good."""
        self._refuse_inside_exact("restore_exact()")
        for param, residual in self._residuals().items():
            param += self._strategy.from_owner(residual.to(param.device), self.state[param])
            residual.zero_()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._refuse_inside_exact("load_state_dict()")
        super().load_state_dict(state_dict)

    def _step(self, only: set[int] | None = None) -> None:
        self._refuse_inside_exact("step()")
        super()._step(only)

    def _residuals(self) -> dict[Tensor, Tensor]:
        states = ((param, self.state.get(param, {})) for param in self._params())
        return {p: state["exact_residual"] for p, state in states if "exact_residual" in state}

    def _refuse_inside_exact(self, call: str) -> None:
        if self._exact_installed:
            raise RuntimeError(f"{call} cannot run inside using_exact(): leave that block first")


class NorMuon(MatrixOptimizer):
    """D = polar(M), each neuron divided by its running RMS, scaled back to the same norm.

    Args:
        beta2: the decay of each neuron's mean square.
        equilibrate: give the rows of M equal norms before polar.
        renormalize: scale polar(M) to the norm sqrt(min(m, n)) of an orthogonal matrix.
    """

    hyperparameters: ClassVar[Mapping[str, Any]] = {
        "beta2": 0.9,
        "equilibrate": False,
        "renormalize": False,
    }
    _stages = Stages(after=Stage.NEURONS)

    def direction(self, m: Tensor, state: State, group: Group) -> Tensor:
        _, rows, cols = m.shape
        if group["equilibrate"]:
            m = m * (norms(m) / math.sqrt(rows) / m.norm(dim=2, keepdim=True).clamp(min=1e-6))
        o = self.polar(m, group)
        if group["renormalize"]:
            o *= math.sqrt(min(rows, cols)) / norms(o).clamp(min=1e-6)
        within = 2 if rows >= cols else 1  # a neuron
        moments = state[SECOND_MOMENT].lerp_(o.square().mean(within), 1 - group["beta2"])
        d = o * moments.clamp(min=1e-10).rsqrt().unsqueeze(within)
        return d.mul_(norms(o) / norms(d).clamp(min=1e-10))


METHODS: dict[str, type[MatrixOptimizer]] = {
    method.__name__: method for method in MatrixOptimizer.__subclasses__()
}
