"""Loss scaling with local gradients, where all ranks must skip an overflowed step together."""

from typing import Any

import torch
from torch.optim import Optimizer

from rgkernels.distributed.consistency import check_consistent
from rgkernels.distributed.link import Link


@torch.no_grad()
def unscale_together(optimizer: Optimizer, process_group: Any) -> bool:
    """Do the part that a GradScaler has left to `step()`. False if any rank overflowed."""
    if (found_inf := getattr(optimizer, "found_inf", None)) is None:
        return True
    params = dict.fromkeys(param for group in optimizer.param_groups for param in group["params"])
    link = Link(process_group, next(iter(params)).device)
    (overflowed,) = check_consistent([link], ["a GradScaler"], [bool(found_inf)])
    grads = [param.grad for param in params if param.grad is not None]
    if (scale := getattr(optimizer, "grad_scale", None)) is not None and grads:
        torch._foreach_div_(grads, scale.reshape(()))
    return not overflowed
