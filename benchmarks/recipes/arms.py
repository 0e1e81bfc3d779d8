"""The arms that several recipes share, and the optimizer that an arm describes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from benchmarks.recipes.config import Arm, Group, Run
from benchmarks.recipes.models import Model
from rgkernels import optim
from rgkernels.optim import METHODS


def auxiliary(lr: float, floor: float, betas: tuple[float, float], decay: float) -> Group:
    """A group that takes AdamW's step inside one of the package's optimizers."""
    return Group(lr, floor, {"use_muon": False, "betas": betas, "weight_decay": decay})


def _by_role(hidden: Group, rest: Group) -> dict[str, Group]:
    undecayed = replace(rest, options=rest.options | {"weight_decay": 0.0})
    return {"hidden": hidden, "outer": rest, "undecayed": undecayed}


def sgd(lr: float, floor: float, decay: float, **warmup: Any) -> Arm:
    group = Group(lr, floor, {"momentum": 0.9, "nesterov": True, "weight_decay": decay})
    return Arm("SGD", _by_role(group, group), **warmup)


def adamw(lr: float, floor: float, beta2: float, decay: float, **warmup: Any) -> Arm:
    group = Group(lr, floor, {"betas": (0.9, beta2), "weight_decay": decay})
    return Arm("AdamW", _by_role(group, group), **warmup)


def muon(**warmup: Any) -> Arm:
    options = {"momentum": 0.95, "nesterov": True, "ns_steps": 5, "weight_decay": 0.01}
    rest = auxiliary(3e-4, 3e-5, (0.9, 0.95), 0.01)
    return Arm("Muon", _by_role(Group(0.02, 0.002, options), rest), **warmup)


def plain_method(name: str, lr: float) -> Arm:
    """A method as the sign methods were compared: no Nesterov, no decay, unit gain."""
    options = {"momentum": 0.9, "nesterov": False, "weight_decay": 0.0, "adjust_lr_fn": "unit-gain"}
    return Arm(name, _by_role(Group(lr, 0.0, options), auxiliary(1e-3, 0.0, (0.9, 0.999), 0.0)))


def with_trace_log(arm: Arm) -> Arm:
    options = {
        "mode": "one_sided",
        "min_retained": 5,
        "max_correction_ratio": 0.10,
        "apply_every_steps": 25,
        "watch_every_steps": None,  # the loop refreshes the ranks at each evaluation
    }
    return replace(arm, trace_log=options)


def build_optimizer(run: Run, model: Model) -> Optimizer:
    """The arm's optimizer. Each of its groups names its `role`.

    The partition is part of a recipe, so nothing is left to the package's routing.
    """
    arm, params = run.optimization, model.by_role()
    route = {"use_muon": True} if arm.optimizer in METHODS else {}
    groups = [
        {"params": list(params[role].items()), "role": role, "lr": group.lr} | route | group.options
        for role, group in arm.groups.items()
        if role in params
    ]
    if arm.optimizer not in METHODS:
        optimizer = getattr(torch.optim, arm.optimizer)(groups, fused=True)
    elif run.settings.clients:
        exchange = {"process_group": torch.distributed.group.WORLD, "gradients": "local"}
        optimizer = getattr(optim, arm.optimizer)(groups, seed=run.seed, **exchange)
    else:
        optimizer = getattr(optim, arm.optimizer)(groups, seed=run.seed)
    return optim.TraceLogRG(optimizer, model, **arm.trace_log) if arm.trace_log else optimizer


@contextmanager
def exact_weights(optimizer: Optimizer) -> Iterator[None]:
    """Holds the weights that count in the model: `EF21MuonSign` keeps them in its state."""
    with optimizer.using_exact() if isinstance(optimizer, optim.EF21MuonSign) else nullcontext():
        yield
