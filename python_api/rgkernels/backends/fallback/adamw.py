"""AdamW on 16-bit parameters in plain torch: torch's own step in float32, and then our rounding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from rgkernels.backends.fallback.rounding import store_rounded
from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.random_bits import stream_key

# Entries that are widened at a time. A CPU wants them in cache; a GPU wants few, full launches.
_CPU_PIECE, _DEVICE_PIECE = 1 << 18, 1 << 24


def adamw_step(slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
    for slot in slots:
        length = _CPU_PIECE if slot.param.is_cpu else _DEVICE_PIECE
        key = stream_key(settings.seed, slot.index, slot.step.long())
        for first in range(0, slot.size, length):
            piece = _piece(slot, first, min(length, slot.size - first))
            # torch counts the step again.
            wide = replace(
                piece, param=piece.param.float(), grad=piece.grad.float(), step=slot.step - 1
            )
            torch_adamw([wide], settings)
            store_rounded(piece.param, wide.param, key, slot.origin + first)


def torch_adamw(slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
    """torch's step, for slots on one device that are all dense, or none."""
    device, lr = slots[0].param.device, settings.lr
    if isinstance(lr, Tensor):  # the kernel reads it as one float32 on its own device
        lr = lr.to(device, torch.float32).reshape(())
    adamw(
        [slot.param for slot in slots],
        [slot.grad for slot in slots],
        [slot.mean for slot in slots],
        [slot.square for slot in slots],
        [slot.peak for slot in slots if slot.peak is not None],
        [slot.step for slot in slots],
        foreach=False,
        # The fused kernel walks raw memory, and is silently wrong where the strides differ.
        fused=slots[0].dense and _has_fused_kernel(device),
        capturable=device.type == "cuda",
        amsgrad=slots[0].peak is not None,
        lr=lr,
        beta1=settings.beta1,
        beta2=settings.beta2,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        maximize=settings.maximize,
    )


def _piece(slot: AdamWSlot, first: int, length: int) -> AdamWSlot:
    """Some entries, in the order of their memory."""
    tensors: dict[str, Any] = {
        name: tensor.as_strided((length,), (1,), tensor.storage_offset() + first)
        for name in ("param", "grad", "mean", "square", "peak")
        if (tensor := getattr(slot, name)) is not None
    }
    return replace(slot, **tensors)


@cache
def _has_fused_kernel(device: torch.device) -> bool:
    return device.type in _get_fused_kernels_supported_devices()
