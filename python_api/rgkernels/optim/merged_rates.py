"""Catching a schedule that gives AdamW's groups the method's rate, which would spoil the run."""

from collections.abc import Sequence

from torch import Tensor

from rgkernels.optim.callers import local_of_caller
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.routing.names import is_generated
from rgkernels.optim.routing.router import DEFAULT_ADAMW_LR


class RateWatch:
    """It watches the groups that were built with a rate of their own, apart from the method's."""

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        rates = [_rate(group) for group in groups]
        # The numbers of a matrix group and of an AdamW group, and the latter's own rate.
        self._suspects = [
            (matrices, others, own)
            for matrices, first in enumerate(groups)
            for others, (second, own) in enumerate(zip(groups, rates, strict=True))
            if first["use_muon"] and not second["use_muon"] and "lr_ratio" not in second
            if own != rates[matrices]
        ]

    def check(self, groups: Sequence[Group]) -> None:
        """Raise if two rates have been equal at every step, and now exceed AdamW's own."""
        if not self._suspects:
            return
        self._suspects = [
            (matrices, others, own)
            for matrices, others, own in self._suspects
            if max(matrices, others) < len(groups)
            if groups[matrices]["use_muon"] and not groups[others]["use_muon"]
            if _rate(groups[matrices]) == _rate(groups[others])
        ]
        for _, others, own in self._suspects:
            if (rate := _rate(groups[others])) > own:
                raise ValueError(
                    f"A scheduler or a loop has given AdamW's group {others} the method's rate of "
                    f"{rate:.3g}, where it was built with {own:.3g}. Pass the model itself, as in "
                    "Muon(model, lr=0.02), which keeps the two in proportion; or set a rate for "
                    "each group, as in max_lr=[group['lr'] for group in optimizer.param_groups]."
                )


def refuse_filled_rate(groups: Sequence[Group], defaults: Group) -> None:
    """ZeroRedundancyOptimizer writes its keywords into each group that lacks them."""
    if defaults["adjust_lr_fn"] == "match_rms_adamw":  # where one rate suits both
        return
    for number, group in enumerate(groups):
        is_by_hand = "lr_ratio" not in group and not is_generated(group.get("name"))
        is_suspect = is_by_hand and not group["use_muon"] and group["lr"] is defaults["lr"]
        if is_suspect and _rate(group) > DEFAULT_ADAMW_LR and _is_built_by_zero():
            raise ValueError(
                f"ZeroRedundancyOptimizer has given AdamW's group {number} the method's rate. Give "
                "that group an lr of its own, or lr_ratio=1 if the two are meant to be equal."
            )


def _is_built_by_zero() -> bool:
    return local_of_caller("_init_local_optimizer", "self") is not None


def _rate(group: Group) -> float:
    """NaN on a GPU, where reading it would make the step wait."""
    lr = group["lr"]
    return float("nan") if isinstance(lr, Tensor) and not lr.is_cpu else float(lr)
