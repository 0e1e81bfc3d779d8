"""Whether a checkpoint belongs to the optimizer that is asked to load it."""

import warnings
from collections.abc import Set

from torch import Tensor

from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.state import State


def loaded_group(number: int, own: Group, saved: Group) -> Group:
    """Group `number` as it will be after loading: `saved`, and `own` where that is silent."""
    if "dampening" in saved:  # its momentum_buffer is a sum, where ours is a mean
        raise ValueError("This is a checkpoint of SGD: load only the model's weights from it")
    use_muon = saved.get("use_muon", "betas" not in saved)
    if bool(use_muon) != bool(own["use_muon"]):
        raise ValueError(
            f"Group {number} has use_muon={own['use_muon']}, but the checkpoint's was trained by "
            f"{'a matrix method' if use_muon else 'Adam'}: build the groups as they were when it "
            "was saved, or load only the model's weights"
        )
    names, saved_names = own.get("param_names", []), saved.get("param_names", [])
    # torch.distributed.checkpoint puts names in "params", and has then matched the state by them.
    by_position = not any(isinstance(entry, str) for entry in saved["params"])
    if by_position and list(names) != list(saved_names) and sorted(names) == sorted(saved_names):
        raise ValueError(
            f"Group {number} lists its parameters in another order than the checkpoint does, so "
            f"each would get another's state: list them as {saved_names}"
        )
    return {**own, **saved, **({"method": own["method"]} if use_muon else {})}


def saved_method(saved: Group) -> str:
    """The method that trained a matrix group. Other packages' Muons do not record one."""
    return saved.get("method", "Muon")


def refuse_unused(state: State, keys: Set[str]) -> None:
    """Raise if `state` holds a tensor besides `keys`."""
    if unused := [k for k, value in state.items() if k not in keys and isinstance(value, Tensor)]:
        raise ValueError(
            f"the checkpoint holds its {' and '.join(unused)}, which would be lost. Load it into "
            "the optimizer that saved it, or delete those entries to go on without them"
        )


def refuse_partial(state: State, keys: Set[str]) -> None:
    """Raise if `state` holds some of `keys`, which only make sense together, but not all."""
    if (missing := keys - state.keys()) and missing != keys:
        raise ValueError(
            f"the checkpoint lacks its {' and '.join(sorted(missing))}, so another optimizer "
            "saved it: load only the model's weights"
        )


def warn_of_other_method(saved: str, own: str) -> None:
    warnings.warn(
        f"A checkpoint of {saved} was loaded into {own}. Its hyperparameters apply from now on, "
        "the learning rate too. Only the state that both keep carries over.",
        stacklevel=2,
    )
