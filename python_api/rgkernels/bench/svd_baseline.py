"""A corrected step of the trace-log wrapper, and the SVDs that its definition asks for."""

import torch
from torch.nn import Parameter

from rgkernels.bench.contestants import Contestant
from rgkernels.core.operands import COMPUTE_DTYPE
from rgkernels.optim import TraceLogRG


def trace_log_contestants(device: torch.device) -> list[Contestant]:
    """Both take a step of fused AdamW."""
    return [Contestant("rgkernels.TraceLogRG", _wrapped), Contestant("one SVD a layer", _Svds)]


def _base(params: list[Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, fused=True)


def _wrapped(params: list[Parameter]) -> TraceLogRG:
    """A third of each rank is retained. In this mode every layer is written, in every step."""
    named = {str(number): param for number, param in enumerate(params)}
    optimizer = TraceLogRG(_base(params), named, "tangent", min_retained=1, watch_every_steps=None)
    optimizer.set_supports({name: max(1, min(param.shape) // 3) for name, param in named.items()})
    return optimizer


class _Svds:
    """It only decomposes, each layer in its faster, tall form: any correction would cost more."""

    def __init__(self, params: list[Parameter]) -> None:
        self._params, self._base = params, _base(params)

    @torch.no_grad()
    def step(self) -> None:
        for param in self._params:
            tall = param if len(param) >= param.shape[1] else param.T
            torch.linalg.svd(tall.to(COMPUTE_DTYPE[param.dtype]), full_matrices=False)
        self._base.step()
