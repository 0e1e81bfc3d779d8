"""Lightning's finetuning callbacks, which take an optimizer for one of torch's.

They add a module that they unfreeze only if the optimizer does not list it yet, at a rate in the
units of the first group's, and `BackboneFinetuning` then sets the rate of the last group alone.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rgkernels.optim import groups
from rgkernels.optim.callers import local_of_caller
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.schedules import extend_schedules


def leave_frozen_to_callback(listed: list[Group]) -> list[Group]:
    """If such a callback is in use, take the frozen parameters out of an optimizer's new groups,
    and return the groups that they will have."""
    module = local_of_caller("configure_optimizers", "self")
    callbacks = getattr(getattr(module, "_trainer", None), "callbacks", ())
    callbacks = [callback for callback in callbacks if hasattr(callback, "finetune_function")]
    if not callbacks:
        return []
    frozen = {param for param in module.parameters() if not param.requires_grad}
    for callback in callbacks:
        callback.finetune_function = partial(_finetune, callback, frozen)
    if not (training := groups.without(listed, frozen)):
        return []
    left_out = groups.without(listed, [param for group in training for param in group["params"]])
    listed[:] = training
    for group in left_out if (unit := training[0]["lr"]) else ():
        if group["lr"] != unit or not group["use_muon"]:
            group |= {"lr": unit, "lr_ratio": group.get("lr_ratio", 1) * float(group["lr"] / unit)}
    return left_out


def _finetune(
    callback: Any, frozen: set[Tensor], module: Any, epoch: int, optimizer: Optimizer
) -> None:
    """The callback's own function, for an optimizer that makes several groups of one."""
    count = len(optimizer.param_groups)
    type(callback).finetune_function(callback, module, epoch, optimizer)
    if len(optimizer.param_groups) > count:
        extend_schedules(optimizer, count)
    if epoch > getattr(callback, "unfreeze_backbone_at_epoch", epoch):
        backbone = frozen.intersection(module.backbone.parameters())
        for group in optimizer.param_groups[1:]:
            if not backbone.isdisjoint(group["params"]):
                group["lr"] = optimizer.param_groups[-1]["lr"]
