"""The iteration and the step as one would write them in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Triple
from rgkernels.core.operands import SECOND_MOMENT
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.methods import METHODS, EF21MuonSign, follow

FIVE_STEPS = (DEFAULT_COEFFICIENTS,) * 5


def newton_schulz(
    y: Tensor, dtype: torch.dtype, steps: Sequence[Triple] = FIVE_STEPS, margin: float = 1.0
) -> Tensor:
    """polar of a matrix or a stack by three products a step, all in `dtype`."""
    tall = y.shape[-2] > y.shape[-1]
    addmm = torch.addmm if y.ndim == 2 else torch.baddbmm
    x = (y.mT if tall else y).to(dtype)
    x = x / (x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7) * margin)
    for a, b, c in steps:
        gram = x @ x.mT
        x = addmm(x, addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def muon_gain(rows: int, cols: int) -> float:
    """Muon's default multiplier of the learning rate."""
    return float(max(1, rows / cols) ** 0.5)


class Eager:
    """A method's own `direction` on each matrix in turn, with no kernel of ours."""

    def __init__(
        self, params: list[Parameter], method: str, products: torch.dtype, **options: float
    ) -> None:
        self._method, self._products = METHODS[method], products
        self._group = {**self._method.hyperparameters, **options}
        self._states: dict[Parameter, dict[str, Tensor]] = {param: {} for param in params}

    def polar(self, y: Tensor, group: Group) -> Tensor:
        return newton_schulz(y, self._products).to(y.dtype)

    @torch.no_grad()
    def step(self) -> None:
        lr, decay, mu = (self._group[key] for key in ("lr", "weight_decay", "momentum"))
        for param, state in self._states.items():
            assert param.grad is not None
            weights, grad = param[None], param.grad[None]
            if not state:
                state |= self._first_state(weights)
            m = grad.lerp(state["momentum"].lerp_(grad, 1 - mu), mu)
            direction = self._method.direction(self, m, state, self._group)  # type: ignore[arg-type]
            rows, cols = param.shape
            gain = cols**-0.5 if self._method.family == "sign" else muon_gain(rows, cols)
            state.get("exact", weights).mul_(1 - lr * decay).sub_(direction, alpha=lr * gain)
            if "exact" in state:
                follow(weights, state["exact"])

    def _first_state(self, weights: Tensor) -> dict[str, Tensor]:
        state = {name: torch.zeros_like(weights) for name in ("momentum", *self._method.buffers)}
        state[SECOND_MOMENT] = weights.new_zeros(1, max(weights.shape))
        return state | ({"exact": weights.clone()} if self._method is EF21MuonSign else {})
