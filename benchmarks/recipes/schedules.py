"""Every schedule, as a function of the update's number from 0."""

import math

from benchmarks.recipes.config import Group, Run


def cosine(t: int, total: int, warmup: int, peak: float, floor: float) -> float:
    """Linear warm-up, then half a cosine that reaches `floor` at the last t."""
    if t < warmup:
        return peak * (t + 1) / warmup
    progress = (t - warmup) / max(1, total - warmup - 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2


def annealing(t: int, total: int) -> float:
    """The share of the peak: half a cosine that would reach 0 only after the last t."""
    return (1 + math.cos(math.pi * t / total)) / 2


def nanochat_rate(t: int, total: int) -> float:
    """The share of the peak: 40 updates up, flat, then down to 0.05."""
    return (t + 1) / 40 if t < 40 else 1 - 0.95 * _cooled(t, total)


def nanochat_momentum(t: int, total: int) -> float:
    return 0.85 + 0.12 * t / 400 if t < 400 else 0.97 - 0.07 * _cooled(t, total)


def _cooled(t: int, total: int) -> float:
    length = round(0.65 * total)
    return max(0, t - (total - length)) / length


def scheduled(run: Run, group: Group, t: int, total: int) -> dict[str, float]:
    """The keys of `group` that move, at update `t` of `total`."""
    settings, arm = run.settings, run.optimization
    if settings.schedule == "constant":
        return {"lr": group.lr}
    if settings.schedule == "nanochat":
        keys = {"lr": group.lr * nanochat_rate(t, total)}
        if group.options.get("use_muon", True):
            keys["momentum"] = nanochat_momentum(t, total)
            keys["weight_decay"] = group.options["weight_decay"] * annealing(t, total)
        return keys
    epoch = total // (settings.epochs or 1)
    if settings.schedule.endswith("_by_epoch"):
        t, total, epoch = t // epoch, total // epoch, 1
    if settings.schedule.startswith("annealing"):
        return {"lr": group.lr * annealing(t, total)}
    warmup = arm.warmup_epochs * epoch + round(arm.warmup_fraction * total)
    return {"lr": cosine(t, total, warmup, group.lr, group.floor)}
