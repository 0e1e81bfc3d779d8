"""Other implementations of Muon, each set to do our work as fast as it can."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from rgkernels.bench.contestants import HYPERPARAMETERS, Contestant, eager
from rgkernels.bench.eager import FIVE_STEPS, newton_schulz, unit_gain

TORCH = "torch"
FLOAT32_PEERS = ("torch-f32", "batched-f32")
PACKAGES = ("timm", "muon-optimizer", "heavyball", "emerging-optimizers", "gram-newton-schulz")


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def peers(device: torch.device, compile: bool) -> dict[str, Contestant]:
    """Every peer that can run on `device`. Without `compile`, none calls `torch.compile`."""
    found = [
        Contestant(TORCH, lambda params: torch.optim.Muon(params, **HYPERPARAMETERS)),
        Contestant("batched", partial(_Batched, torch.bfloat16, False), takes_stacks=True),
        eager("Muon", torch.float32, "torch-f32"),
        Contestant("batched-f32", partial(_Batched, torch.float32, False), True, torch.float32),
    ]
    if compile:
        # Each shape is one more compilation, and past this limit the rest would run eagerly.
        torch._dynamo.config.recompile_limit = 256
        found.append(Contestant("compiled", partial(_Batched, torch.bfloat16, True), True))
    packaged = [
        Contestant("timm", _timm),
        Contestant("muon-optimizer", _muon_optimizer, takes_stacks=True),
        Contestant("heavyball", partial(_heavyball, compile)),
        Contestant("emerging-optimizers", partial(_emerging, False)),
    ]
    if device.type == "cuda":
        packaged.append(Contestant("emerging-optimizers+syrk", partial(_emerging, True)))
    if device.type == "cuda" and compile:  # it has no eager mode
        packaged.append(Contestant("gram-newton-schulz", _gram_newton_schulz, takes_stacks=True))
    found += [peer for peer in packaged if installed_version(peer.name.partition("+")[0])]
    return {peer.name: peer for peer in found}


class _Batched:
    """torch.optim.Muon's step with matrices stacked by shape and `_foreach` updates."""

    def __init__(self, products: torch.dtype, compile: bool, params: list[Parameter]) -> None:
        self._products = products
        self._update: Callable[..., None] = _batched_update
        if compile:
            self._update = torch.compile(_batched_update, dynamic=False, fullgraph=True)
        self._alike = defaultdict(list)
        for param in params:
            self._alike[param.shape].append(param)
        self._buffers: dict[torch.Size, list[Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        for shape, params in self._alike.items():
            if shape not in self._buffers:
                self._buffers[shape] = [torch.zeros_like(param) for param in params]
            grads = [param.grad for param in params]
            self._update(params, grads, self._buffers[shape], self._products)


def _batched_update(
    params: list[Tensor], grads: list[Tensor], buffers: list[Tensor], products: torch.dtype
) -> None:
    lr, momentum = HYPERPARAMETERS["lr"], HYPERPARAMETERS["momentum"]
    shape = params[0].shape
    torch._foreach_lerp_(buffers, grads, 1 - momentum)
    stack = torch.stack(torch._foreach_lerp(grads, buffers, momentum))
    stack = newton_schulz(stack.view(-1, *shape[-2:]), products).unflatten(0, stack.shape[:-2])
    if stack.is_cuda:  # `_foreach` is one launch only where dtypes and strides agree
        stack = stack.to(params[0].dtype, memory_format=torch.contiguous_format)
    torch._foreach_mul_(params, 1 - lr * HYPERPARAMETERS["weight_decay"])
    torch._foreach_add_(params, stack.unbind(), alpha=-lr * unit_gain("Muon", *shape[-2:]))


def _timm(params: list[Parameter]) -> Any:
    from timm.optim import Muon

    return Muon(
        [{"params": params, "use_muon": True}],  # or it gives thin matrices to AdamW
        nesterov=True,
        ns_coefficients="original",
        adjust_lr_fn="original",
        **HYPERPARAMETERS,
    )


def _muon_optimizer(params: list[Parameter]) -> Any:
    from muon import SingleDeviceMuon

    return SingleDeviceMuon(params, **HYPERPARAMETERS)


def _heavyball(compile: bool, params: list[Parameter]) -> Any:
    import heavyball

    heavyball.utils.compile_mode = "max-autotune-no-cudagraphs" if compile else None
    options = dict(HYPERPARAMETERS)
    return heavyball.Muon(params, betas=(options.pop("momentum"), 0.99), **options)


def _emerging(use_syrk: bool, params: list[Parameter]) -> Any:
    from emerging_optimizers.orthogonalized_optimizers import Muon

    return Muon(
        params,
        nesterov=True,
        coefficient_type="simple",
        scale_mode="shape_scaling",
        use_syrk=use_syrk,
        **HYPERPARAMETERS,
    )


def _gram_newton_schulz(params: list[Parameter]) -> Any:
    from gram_newton_schulz import Muon

    return Muon(
        params,
        adjust_lr=lambda lr, shape: lr * unit_gain("Muon", *shape[-2:]),
        ns_coefficients=list(FIVE_STEPS),
        ns_use_kernels=installed_version("quack-kernels") is not None,
        gram_newton_schulz_restart_iterations=[2],
        **HYPERPARAMETERS,
    )
