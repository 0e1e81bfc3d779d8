"""What a checkpoint holds, and loading one once it is known to fit."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from rgkernels.core.operands import Slot
from rgkernels.distributed.rank_state import labelled, unlabelled
from rgkernels.optim import checks, groups
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.merged_rates import RateWatch
from rgkernels.optim.routing.names import is_generated
from rgkernels.optim.routing.regrouping import as_saved
from rgkernels.optim.schedules import fit_schedulers
from rgkernels.optim.state import Entry, State, checked_entry, fitted, placed

if TYPE_CHECKING:
    from rgkernels.optim.optimizer import MatrixOptimizer

# Stands for an `adjust_lr_fn` that is a function, which `weights_only` could not load.
_A_FUNCTION = "a function"


def whole_state(optimizer: "MatrixOptimizer") -> defaultdict[Tensor, Any]:
    """The state to save. Once there is any, a parameter that trains but has had no gradient gets
    the zeros that it would start from, since `torch.distributed.checkpoint` will ask for them."""
    states, strategy = defaultdict(dict, optimizer.state), optimizer._strategy
    listed = [(g, p) for g in optimizer.param_groups for p in g["params"]] if states else []
    for index, (group, param) in enumerate(listed):
        if param.requires_grad and not states.get(param):
            entries = optimizer._entries(group, param)
            state = states[param] = fitted({}, entries, param)
            if group["use_muon"]:
                fields = {entry.field: state[key] for key, entry in entries.items()}
                layout = optimizer._layout(group, param.shape)
                strategy.fit(
                    state, Slot(layout, index, param, param, None, fields.get("estimator"))
                )
    return defaultdict(
        dict, {key: labelled(state, strategy.label) for key, state in states.items()}
    )


@contextmanager
def loading(optimizer: "MatrixOptimizer") -> Iterator[None]:
    """Around torch's `load_state_dict`. As hooks, the checks see what the user's pre-hooks made,
    and the state is in place before the user's post-hooks run."""
    states: dict[Tensor, State] = {}
    # Lightning restores the groups that its callback had added before it loads.
    count = None if optimizer._left_out else len(optimizer.param_groups)

    def check(_: Optimizer, saved: StateDict) -> StateDict:
        own, left_out = (
            optimizer.param_groups,
            groups.without(optimizer._left_out, optimizer._params()),
        )
        if regrouped := as_saved([*own, *left_out], saved["param_groups"]):
            own, left_out = list(map(optimizer._completed, regrouped[0])), regrouped[1]
        if [len(g["params"]) for g in own] != [len(g["params"]) for g in saved["param_groups"]]:
            return saved  # for torch to refuse
        loaded = [
            _loaded_group(n, *pair)
            for n, pair in enumerate(zip(own, saved["param_groups"], strict=True))
        ]
        optimizer._check_groups(loaded)
        states.update(_loaded_states(optimizer, loaded, saved))
        _warn_of_other_methods(saved["param_groups"], optimizer._method.name)
        optimizer.param_groups, optimizer._left_out = own, left_out
        # torch would cast the parameters' state, so it gets only what belongs to none.
        ids = [group["params"] for group in saved["param_groups"]]
        taken = {key for keys in ids for key in keys}
        return {
            "state": {key: value for key, value in saved["state"].items() if key not in taken},
            "param_groups": [g | {"params": keys} for g, keys in zip(loaded, ids, strict=True)],
        }

    def finish(_: Optimizer) -> None:
        optimizer.state.update(states)
        if states:  # its rates are the run's own; Accelerate also reloads a new optimizer
            optimizer._rates = RateWatch()
        optimizer._strategy.assign_owners(optimizer._sizes_of_work())
        if len(optimizer.param_groups) != count:
            fit_schedulers(optimizer)

    with (
        optimizer.register_load_state_dict_pre_hook(check),
        optimizer.register_load_state_dict_post_hook(finish, prepend=True),
    ):
        yield


def _loaded_states(
    optimizer: "MatrixOptimizer", loaded: list[Group], checkpoint: StateDict
) -> Iterator[tuple[Tensor, State]]:
    index = 0
    for group, saved in zip(loaded, checkpoint["param_groups"], strict=True):
        is_foreign = not group["use_muon"] or saved.get("method") != group["method"]
        for param, key in zip(group["params"], saved["params"], strict=True):
            if state := unlabelled(checkpoint["state"].get(key, {}), optimizer._strategy.label):
                with checks.blaming(loaded, index):
                    _check_saved_state(state, optimizer._entries(group, param), param, is_foreign)
                    state = placed(state, param)
                yield param, state
            index += 1


def saved_group(group: Group) -> Group:
    """`group` in values that `torch.load(weights_only=True)` reads.

    A generated name is saved as an empty dict, which `torch.distributed.checkpoint` passes over.
    That demands every other key of the loading optimizer, and a checkpoint need not have names.
    """
    saved: Group = {k: {} if is_generated(v) else _plain(v) for k, v in group.items()}
    if callable(saved.get("adjust_lr_fn")):
        saved["adjust_lr_fn"] = _A_FUNCTION
    return saved


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _uses_method(saved: Group) -> bool:
    """Other packages' checkpoints have no `use_muon`."""
    return bool(saved.get("use_muon", "betas" not in saved))


def _loaded_group(number: int, own: Group, saved: Group) -> Group:
    """Group `number` as it will be after loading: `saved`, and `own` where that is silent."""
    if "dampening" in saved:  # its momentum_buffer is a sum, where ours is a mean
        raise ValueError("This is a checkpoint of SGD: load only the model's weights from it")
    if _uses_method(saved) != bool(own["use_muon"]):
        raise ValueError(
            f"Group {number} has use_muon={own['use_muon']}, but the checkpoint's was trained by "
            f"{'Adam' if own['use_muon'] else 'a matrix method'}: build the groups as they were "
            "when it was saved, or load only the model's weights"
        )
    # A saved rate with no ratio beside it is the group's own.
    group = {key: value for key, value in own.items() if key != "lr_ratio"}
    group |= {key: value for key, value in saved.items() if key != "name" or value != {}}
    if group.get("adjust_lr_fn") == _A_FUNCTION:
        if not callable(own["adjust_lr_fn"]):
            raise ValueError(
                f"Group {number} was trained with a function as its adjust_lr_fn, which no "
                "checkpoint holds: give this optimizer the same one"
            )
        group["adjust_lr_fn"] = own["adjust_lr_fn"]
    return group | {key: own[key] for key in ("params", "param_names", "method") if key in own}


def _check_saved_state(
    state: State, entries: dict[str, Entry], param: Tensor, is_foreign: bool
) -> None:
    """Raise unless `state` fits `param`. If it `is_foreign`, all of it must be of use here."""
    known = {*entries, "step"}
    if "exp_avg" in entries:
        _refuse_partial(state, {"exp_avg", "exp_avg_sq", "step"})
        known.add("max_exp_avg_sq")
    for key in (entries.keys() & state.keys()) - {"step"}:
        checked_entry(state, key, entries[key].shape or param.shape)
    unused = [key for key, value in state.items() if key not in known and isinstance(value, Tensor)]
    if unused and is_foreign:
        raise ValueError(
            f"the checkpoint holds its {' and '.join(unused)}, which would be lost. Load it into "
            "the optimizer that saved it, or delete those entries to go on without them"
        )


def _refuse_partial(state: State, keys: Set[str]) -> None:
    """Raise if `state` holds some of `keys`, which only make sense together, but not all."""
    if (missing := keys - state.keys()) and missing != keys:
        raise ValueError(
            f"the checkpoint lacks its {' and '.join(sorted(missing))}, so another optimizer "
            "saved it: load only the model's weights"
        )


def _warn_of_other_methods(saved_groups: list[Group], own: str) -> None:
    """Other packages' Muons do not record a method."""
    for other in {g.get("method", "Muon") for g in saved_groups if _uses_method(g)} - {own}:
        warnings.warn(
            f"A checkpoint of {other} was loaded into {own}. Its hyperparameters apply from now "
            "on, the learning rate too. Only the state that both keep carries over.",
            stacklevel=2,
        )
