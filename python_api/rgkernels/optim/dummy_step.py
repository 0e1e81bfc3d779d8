"""The step that `torch.distributed.checkpoint` takes only to make a new optimizer create state."""

from torch.optim import Optimizer

from rgkernels.distributed.dtensor import local


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Whether the optimizer has no state yet, and only gradients of zero, at a rate of zero.

    Such a step must count for nothing, or reading the state would change the run. This looks at
    the calling rank's shards alone.
    """
    groups = optimizer.param_groups
    if optimizer.state or any(group.get("lr", 1) != 0 for group in groups):
        return False
    grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    return bool(grads) and not any(grad.is_sparse or local(grad).any() for grad in grads)
