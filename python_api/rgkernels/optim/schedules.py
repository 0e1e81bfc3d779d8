"""torch's schedulers keep lists with an entry for each group, and fail when the groups change."""

from collections.abc import Iterator

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.instances import live_instances


def base_rate(group: Group) -> float:
    """The rate before any scheduler changed it."""
    return float(group["initial_lr" if "initial_lr" in group else "lr"])


def extend_schedules(optimizer: Optimizer, count: int) -> None:
    """Let the groups after the first `count` follow the first one's schedule, in proportion."""
    first, groups = optimizer.param_groups[0], optimizer.param_groups
    shares = [float(group["lr"] / first["lr"]) if first["lr"] else 1.0 for group in groups]
    for group, share in zip(groups[count:], shares[count:], strict=True):
        for key in first.keys() & {"initial_lr", "max_lr", "min_lr", "swa_lr"}:
            group.setdefault(key, first[key] * share)
        for key in first.keys() & {"base_momentum", "max_momentum"}:
            group.setdefault(key, first[key])
    for scheduler in _schedulers(optimizer):
        if rates := getattr(scheduler, "base_lrs", None):
            rates += [group["initial_lr"] for group in groups[len(rates) :]]
        if rates := getattr(scheduler, "max_lrs", None):
            rates += [rates[0] * share for share in shares[len(rates) :]]
        _fit_lists(scheduler, len(groups))


def fit_schedulers(optimizer: Optimizer) -> None:
    """After a load has changed the groups. The schedulers' own saved state has their rates."""
    for scheduler in _schedulers(optimizer):
        _fit_lists(scheduler, len(optimizer.param_groups))


def _fit_lists(scheduler: LRScheduler, count: int) -> None:
    for name in ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums"):
        if values := getattr(scheduler, name, None):
            values[:] = (values + values[-1:] * count)[:count]


def _schedulers(optimizer: Optimizer) -> Iterator[LRScheduler]:
    for scheduler in live_instances(LRScheduler):
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        if groups is optimizer.param_groups:  # it may have a wrapper of the optimizer
            yield scheduler
