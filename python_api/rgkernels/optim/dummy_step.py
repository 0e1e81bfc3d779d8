"""The step that `torch.distributed.checkpoint` takes only to make a new optimizer create state."""

import torch
from torch.optim import Optimizer

from rgkernels.distributed.dtensor import local
from rgkernels.distributed.strategies import strategy_for


@torch._disable_dynamo  # torch.compiler.disable would import the compiler with this module
def is_dummy_step(optimizer: Optimizer) -> bool:
    """Whether the optimizer has no state yet, and only gradients of zero, at a rate of zero.

    Such a step must count for nothing, or reading the state would change the run. A real step may
    have a rate of zero too, and a gradient on only some of the ranks, so all of them are asked.
    """
    groups = optimizer.param_groups
    if optimizer.state or any(group.get("lr", 1) != 0 for group in groups):
        return False
    params = [param for group in groups for param in group["params"]]
    grads = [param.grad for param in params if param.grad is not None]
    here = bool(grads) and not any(grad.is_sparse or local(grad).any() for grad in grads)
    gradients = getattr(optimizer, "gradients", None)
    ranks = (optimizer.process_group, "local") if gradients == "local" else (None, "averaged")  # type: ignore[attr-defined]
    return strategy_for(*ranks).serving(params).holds_on_all_ranks(params, "a rate of zero", here)
