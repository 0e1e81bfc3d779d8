"""The nine methods. Each takes `MatrixOptimizer`'s arguments and declares its direction D.

M is the momentum, C(Y) = mean|Y| sign(Y), and an estimator E starts at 0.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from rgkernels.core.operands import Method, Settings, Stage
from rgkernels.optim.distributed import DistributedOptimizer
from rgkernels.optim.hyperparameters import Group, check_fraction


class Muon(DistributedOptimizer):
    """D = polar(M). It takes the place of `torch.optim.Muon`."""

    method = Method()


class SignSGD(DistributedOptimizer):
    """D = sign(M), for tensors of any shape."""

    method = Method(polar=False, after=Stage.SIGN)


class SignMuon(DistributedOptimizer):
    """D = sign(polar(M))."""

    method = Method(after=Stage.SIGN)


class MuonUSign(DistributedOptimizer):
    """D = polar(sign(M))."""

    method = Method(before=Stage.SIGN)


class MuonSign(DistributedOptimizer):
    """D = sign(polar(sign(M)))."""

    method = Method(before=Stage.SIGN, after=Stage.SIGN)


class EF21SignMuon(DistributedOptimizer):
    """D = E, after E <- E + C(polar(M) - E)."""

    method = Method(after=Stage.EF21)


class EF21MuonUSign(DistributedOptimizer):
    """D = polar(E), after E <- E + C(M - E)."""

    method = Method(before=Stage.EF21)


class EF21MuonSign(DistributedOptimizer):
    """`EF21MuonUSign` moves an exact model X; then the parameter follows by W <- W + C(X - W).

    The state holds X - W, so weights that are loaded or edited move both models. With
    `gradients="local"` only a matrix's owner knows X, so every rank must make the calls below.
    """

    method = Method(before=Stage.EF21, downlink=True)
    _exact_installed = False

    @contextmanager
    def using_exact(self) -> Iterator[None]:
        """Hold the exact model in the parameters, for evaluation or export, and then put W back."""
        self._refuse_inside_exact("using_exact()")
        broadcast = {param: param.detach().clone() for param in self._residuals()}
        self._exact_installed = True
        try:
            self._add_residuals()
            yield
        finally:
            self._exact_installed = False
            with torch.no_grad():
                for param, saved in broadcast.items():
                    param.copy_(saved)

    def restore_exact(self) -> None:
        """Install the exact model in the parameters for good."""
        self._refuse_inside_exact("restore_exact()")
        self._add_residuals()
        for residual in self._residuals().values():
            residual.zero_()

    @torch.no_grad()
    def _add_residuals(self) -> None:
        for param, residual in self._residuals().items():
            param += self._from_owner(param, residual.to(param.device))

    def _residuals(self) -> dict[Tensor, Tensor]:
        states = ((param, self.state.get(param, {})) for param in self._params())
        return {p: state["exact_residual"] for p, state in states if "exact_residual" in state}

    def _settings(self, group: Group) -> Settings:
        self._refuse_inside_exact("step()")
        return super()._settings(group)

    def _refuse_inside_exact(self, call: str) -> None:
        if self._exact_installed:
            raise RuntimeError(f"{call} cannot run inside using_exact(): leave that block first")


class NorMuon(DistributedOptimizer):
    """D = polar(M), each neuron divided by its running RMS, scaled back to the same norm.

    Args:
        beta2: the decay of each neuron's mean square.
        equilibrate: give the rows of M equal norms before polar.
        renormalize: scale polar(M) to the norm sqrt(min(m, n)) of an orthogonal matrix.
    """

    method = Method(after=Stage.NEURONS)

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        beta2: float = 0.9,
        equilibrate: bool = False,
        renormalize: bool = False,
        **options: Any,
    ) -> None:
        self._own_defaults = {
            "beta2": beta2,
            "equilibrate": equilibrate,
            "renormalize": renormalize,
        }
        super().__init__(params, *args, **options)

    def _settings(self, group: Group) -> Settings:
        before = Stage.NEURONS if group["equilibrate"] else Stage.NONE
        return (
            super()
            ._settings(group)
            ._replace(
                method=self.method._replace(before=before),
                beta2=check_fraction("beta2", group["beta2"]),
                renormalize=bool(group["renormalize"]),
            )
        )


METHODS: dict[str, type[DistributedOptimizer]] = {
    method.__name__: method for method in DistributedOptimizer.__subclasses__()
}
