"""The public functions and hooks as contestants, each beside what one would write without it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import timm.optim
import torch
from torch import Tensor
from torch.nn import Parameter

import rgkernels
from rgkernels.bench.contestants import Contestant
from rgkernels.bench.plain import newton_schulz
from rgkernels.core.buckets import grouped
from rgkernels.core.operands import present
from rgkernels.optim import MatrixOptimizer, Muon
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.methods import follow


def _calling(
    name: str, function: Callable[..., Any], arguments: Callable[[Tensor], tuple[Any, ...]]
) -> Contestant:
    """Its step is function(*arguments(gradient)) for each matrix; only the function is timed."""

    def build(params: list[Parameter]) -> Any:
        calls = [arguments(present(param.grad)) for param in params]
        return SimpleNamespace(step=lambda: [function(*call) for call in calls])

    return Contestant(name, build)


def _on_the_list(name: str, function: Callable[[list[Tensor]], Any]) -> Contestant:
    def build(params: list[Parameter]) -> Any:
        gradients = [present(param.grad) for param in params]
        return SimpleNamespace(step=lambda: function(gradients))

    return Contestant(name, build)


def _plain_polar(x: Tensor) -> Tensor:
    return newton_schulz(x, torch.bfloat16).to(x.dtype)


def _stacked_polar(matrices: list[Tensor]) -> list[Tensor]:
    stacks = (torch.stack(alike) for alike in grouped(matrices, lambda x: x.shape))
    return [matrix for stack in stacks for matrix in _plain_polar(stack)]


def _compiled_polar() -> Contestant:
    def build(params: list[Parameter]) -> Any:
        torch._dynamo.reset()  # or later cases would pass the limit of compilations
        compiled = torch.compile(lambda matrices: rgkernels.polar(matrices), fullgraph=True)
        return _on_the_list("ours", compiled).build(params)

    return Contestant("ours", build)


class AdaMuon(MatrixOptimizer):
    """The manual's example of a method of one's own."""

    family = "sign"
    buffers = ("exp_avg_sq",)

    def direction(self, m: Tensor, state: dict[str, Tensor], group: Group) -> Tensor:
        o = self.polar(m, group)
        d = o / (state["exp_avg_sq"].lerp_(o * o, 0.05).sqrt() + 1e-8)
        return d / (d.square().mean((1, 2), keepdim=True).sqrt() + 1e-8)


def _timm_adamuon(params: list[Parameter]) -> Any:
    return timm.optim.Muon([{"params": params, "use_muon": True}], nesterov=True, algo="adamuon")


def _bfloat16_adamw(params: list[Parameter]) -> Muon:
    narrow = [Parameter(param.detach().bfloat16()) for param in params]
    for twin, param in zip(narrow, params, strict=True):
        twin.grad = present(param.grad).bfloat16()
    return Muon([{"params": narrow, "use_muon": False}])


def _numpy_pack(x: Tensor) -> tuple[np.ndarray, Tensor]:
    return np.packbits((x > 0).numpy(), bitorder="little"), x.abs().mean()


def _numpy_unpack(packed: rgkernels.PackedSigns) -> Tensor:
    bits = np.unpackbits(packed.bits.numpy(), count=packed.shape.numel(), bitorder="little")
    return torch.from_numpy(bits).float().mul_(2).sub_(1).view(packed.shape)


def _svd(x: Tensor, rank: int) -> Any:
    return torch.linalg.svd((x if len(x) >= x.shape[1] else x.T).float(), full_matrices=False)


def _against(
    ours: Callable[..., Any],
    plain: Callable[..., Any],
    arguments: Callable[[Tensor], tuple[Any, ...]] = lambda x: (x,),
) -> list[Contestant]:
    return [_calling("ours", ours, arguments), _calling("plain", plain, arguments)]


# For each function, its contestants: ours first.
FUNCTIONS: dict[str, list[Contestant]] = {
    "polar": [
        _on_the_list("ours", rgkernels.polar),
        _calling("plain", _plain_polar, lambda x: (x,)),
        _on_the_list("stacked", _stacked_polar),
    ],
    "compiled-polar": [_compiled_polar(), _on_the_list("eager", rgkernels.polar)],
    "own-method": [Contestant("ours", AdaMuon), Contestant("timm", _timm_adamuon)],
    "bfloat16-adamw": [
        Contestant("ours", _bfloat16_adamw),
        Contestant("float32", lambda params: torch.optim.AdamW(params, fused=True)),
    ],
    "ef21_update": _against(
        rgkernels.ef21_update, follow, lambda x: (torch.zeros(1, *x.shape), x[None])
    ),
    "pack_signs": _against(rgkernels.pack_signs, _numpy_pack),
    "unpack_signs": _against(
        rgkernels.unpack_signs, _numpy_unpack, lambda x: (rgkernels.pack_signs(x),)
    ),
    "trace_log_normal": _against(
        rgkernels.trace_log_normal, _svd, lambda x: (x, max(1, min(x.shape) // 3))
    ),
}
