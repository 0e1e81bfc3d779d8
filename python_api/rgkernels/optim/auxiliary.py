"""The AdamW step that groups with `use_muon=False` take, on torch's own fused kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from rgkernels.optim.hyperparameters import Group, check_amount, check_fraction, check_rate
from rgkernels.optim.state import State, checked_entry, step_counter
from rgkernels.optim.tensors import check_gradient, fills_its_memory

ADAMW_DEFAULTS: Group = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
ADAMW_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # the last only with amsgrad


class AdamWSettings(NamedTuple):
    """The hyperparameters of one step, under the names that `torch.optim.adamw.adamw` takes."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    amsgrad: bool
    maximize: bool

    @property
    def moments(self) -> tuple[str, ...]:
        """The keys of the state that has the parameter's shape."""
        return ADAMW_MOMENTS[: 2 + self.amsgrad]


@dataclass(slots=True)
class AdamWSlot:
    """One parameter's tensors. If `fused`, they all lie in memory in the same order."""

    index: int  # the parameter's place in its optimizer
    param: Tensor
    grad: Tensor
    state: State
    fused: bool


def adamw_settings(group: Group) -> AdamWSettings:
    """Check the hyperparameters that `group` holds now."""
    betas = group["betas"]
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"betas must be two numbers, not {betas!r}")
    return AdamWSettings(
        check_rate(group["lr"]),
        check_fraction("betas[0]", betas[0]),
        check_fraction("betas[1]", betas[1]),
        check_amount("eps", group["eps"]),
        check_amount("weight decay", group["weight_decay"]),
        bool(group.get("amsgrad")),
        bool(group.get("maximize")),
    )


def fitted_adamw_slot(
    index: int, param: Tensor, grad: Tensor, state: State, moments: Sequence[str]
) -> AdamWSlot:
    """A slot after the full checks, with a copy of `state` that has all that it needs."""
    shape, dtype, device = param.shape, param.dtype, param.device
    check_gradient(param, grad)
    # The fused kernel walks raw memory, and is silently wrong where the strides differ.
    fused = _has_fused_kernel(device) and dtype.is_floating_point and fills_its_memory(param)

    def like_param(tensor: Tensor) -> Tensor:
        if fused and tensor.stride() != param.stride():
            return torch.empty_like(param).copy_(tensor)
        return tensor.to(device, dtype)

    fitted = {**state, "step": step_counter(state, torch.float32, device)}
    for key in moments:
        fitted[key] = (
            like_param(checked_entry(state, key, shape))
            if key in state
            else torch.zeros_like(param)
        )
    return AdamWSlot(index, param, like_param(grad), fitted, fused)


def adamw_step(slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
    """One AdamW step for each slot."""
    batches = defaultdict(list)
    for slot in slots:
        # By type too: one call cannot mix plain tensors with wrappers such as DTensor.
        batches[slot.fused, slot.param.device, type(slot.param)].append(slot)
    for (fused, device, _), batch in batches.items():
        options = settings._asdict()
        if isinstance(settings.lr, Tensor):  # the kernel reads it as one float32 on its own device
            options["lr"] = settings.lr.to(device, torch.float32).reshape(())
        adamw(
            [slot.param for slot in batch],
            [slot.grad for slot in batch],
            [slot.state["exp_avg"] for slot in batch],
            [slot.state["exp_avg_sq"] for slot in batch],
            [slot.state["max_exp_avg_sq"] for slot in batch if settings.amsgrad],
            [slot.state["step"] for slot in batch],
            foreach=False,
            fused=fused,
            capturable=device.type == "cuda",
            **options,
        )


@cache
def _has_fused_kernel(device: torch.device) -> bool:
    return device.type in _get_fused_kernels_supported_devices()
