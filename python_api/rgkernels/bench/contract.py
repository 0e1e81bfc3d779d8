"""The accuracy contract of `polar`, as a check that runs on any device and at any size."""

from functools import cache, cached_property

import torch
from torch import Tensor

import rgkernels
from rgkernels.bench.contestants import five_steps
from rgkernels.bench.plain import newton_schulz
from rgkernels.bench.workloads import Sampler, exact_device
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients

SCHEDULES: dict[str, Coefficients] = {
    "the default schedule": DEFAULT_COEFFICIENTS,
    "Polar Express": "polar_express",
}
_LIMIT, _DEGENERATE_LIMIT, _OVERSHOOT = 0.02, 0.1, 1.05


class Contract:
    """Hard matrices of one shape, and what `polar` must make of them under one schedule."""

    def __init__(self, rows: int, cols: int, device: torch.device, schedule: str) -> None:
        self._schedule, self._coefficients = schedule, SCHEDULES[schedule]
        sampler = Sampler(device)
        ordinary, degenerate = _ordinary(sampler, rows, cols), _degenerate(sampler, rows, cols)
        self._limits = dict.fromkeys(ordinary, _LIMIT)
        self._limits |= dict.fromkeys(degenerate, _DEGENERATE_LIMIT)
        self._inputs = torch.stack([*ordinary.values(), *degenerate.values()])
        self._exact = self._plain(self._inputs.to(exact_device(device)), torch.float64)

    def breach(self) -> str | None:
        """How the engine that is in force breaks the contract, if it does."""
        results = rgkernels.polar(self._inputs, self._coefficients).to(self._exact.device).double()
        errors, bounded = self._errors(results), self._are_bounded(results)
        for number, (kind, limit) in enumerate(self._limits.items()):
            error, (rows, cols) = errors[number], results.shape[1:]
            where = f"on a {kind} matrix of {rows}x{cols}, with {self._schedule}"
            if not (error <= limit or error <= self._bfloat16_errors[number]):
                return f"its error is {error:.2g} {where}"
            if not bounded[number]:
                return f"its largest singular value is too large {where}"
        return None

    @cached_property  # since a CPU may only emulate bfloat16
    def _bfloat16_errors(self) -> list[float]:
        return self._errors(self._plain(self._inputs, torch.bfloat16).to(self._exact.device))

    def _plain(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return newton_schulz(inputs, dtype, *five_steps(self._coefficients)[:2])

    def _errors(self, results: Tensor) -> list[float]:
        norm = torch.linalg.matrix_norm
        return (norm(results - self._exact) / norm(self._exact)).tolist()

    def _are_bounded(self, results: Tensor) -> list[bool]:
        """s^2 I - X X^T has a Cholesky factor if and only if every singular value is below s."""
        wide = results if results.shape[1] <= results.shape[2] else results.mT
        gap = (wide @ wide.mT).neg_()
        gap.diagonal(dim1=1, dim2=2).add_((_OVERSHOOT * _largest_value(self._coefficients)) ** 2)
        return (torch.linalg.cholesky_ex(gap).info == 0).tolist()


@cache
def _largest_value(coefficients: Coefficients) -> float:
    """The most that a schedule makes of any singular value."""
    steps, margin = five_steps(coefficients)[:2]
    values = torch.logspace(-6, 0, 100_000, dtype=torch.float64, device="cpu") / margin
    for a, b, c in steps:
        values = values * (a + b * values**2 + c * values**4)
    return float(values.max())


def _ordinary(sampler: Sampler, rows: int, cols: int) -> dict[str, Tensor]:
    def over_a_floor(count: int, floor: float) -> Tensor:
        values = torch.full((min(rows, cols),), floor, device=sampler.device)
        values[:count] = count**-0.5
        return sampler.with_singular_values(values, rows, cols)

    return {
        "power-law": sampler.power_law(rows, cols),
        "Gaussian": sampler.gaussian(rows, cols),
        # The default schedule takes this floor near its peak, where an error is an overshoot.
        "spiked": over_a_floor(1, 0.004),
        "many-spiked": over_a_floor(-(-min(rows, cols) // 3), 0.002),
    }


def _degenerate(sampler: Sampler, rows: int, cols: int) -> dict[str, Tensor]:
    huge_row, huge_column = sampler.gaussian(2, rows, cols)
    huge_row[-1] *= 1e4
    huge_column[:, -1] *= 1e4
    return {
        "constant": torch.full_like(huge_row, 0.3),
        "rank-2": sampler.gaussian(rows, 2) @ sampler.gaussian(2, cols),
        "huge-row": huge_row,
        "huge-column": huge_column,
    }
