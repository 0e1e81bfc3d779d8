"""Saving a checkpoint, and loading one once it is known to belong to this optimizer."""

import warnings
from collections.abc import Set
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from rgkernels.optim.auxiliary import ADAMW_MOMENTS
from rgkernels.optim.groups import GroupedOptimizer
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.state import State, checked_entry, state_shapes


class CheckpointedOptimizer(GroupedOptimizer):
    def state_dict(self) -> StateDict:
        """As in torch, except that NumPy's numbers become Python's, which `weights_only` loads."""
        saved = super().state_dict()
        groups = [{k: _plain(v) for k, v in group.items()} for group in saved["param_groups"]]
        return {**saved, "param_groups": groups}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """As in torch, except that state keeps its dtype and is not cast to the parameter's.

        A checkpoint that does not fit raises, and leaves the optimizer as it was.
        """
        saved: StateDict = {}

        def check(_: Optimizer, final: StateDict) -> StateDict:
            saved.update(self._checked_checkpoint(final))
            # torch would cast the parameters' state, so it gets only what belongs to none.
            ids = {saved_id for group in saved["param_groups"] for saved_id in group["params"]}
            return {**saved, "state": {k: v for k, v in saved["state"].items() if k not in ids}}

        def place_state(_: Optimizer) -> None:
            ids = chain.from_iterable(group["params"] for group in saved["param_groups"])
            params = chain.from_iterable(group["params"] for group in self.param_groups)
            for saved_id, param in zip(ids, params, strict=True):
                for key, value in saved["state"].get(saved_id, {}).items():
                    moved = value.to(param.device) if isinstance(value, Tensor) else value
                    self.state[param][key] = moved

        # As hooks, these see what the user's pre-hooks made and run before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(place_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_checkpoint(self, checkpoint: StateDict) -> StateDict:
        """`checkpoint`, with the group keys that it lacks taken from this optimizer."""
        saved_groups = checkpoint["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            return checkpoint  # for torch to refuse
        groups = []
        for number, (own, saved) in enumerate(zip(self.param_groups, saved_groups, strict=True)):
            groups.append(_loaded_group(number, own, saved))
            group = {**groups[-1], "params": own["params"]}
            self._check_group(number, group)
            foreign = not own["use_muon"] or saved.get("method") != own["method"]
            for position, param in enumerate(own["params"]):
                state = checkpoint["state"].get(saved["params"][position], {})
                try:
                    self._check_saved_state(group, param, state, foreign)
                except ValueError as error:
                    raise self._blame(error, number, own, position) from None
        others = {
            _saved_method(s) for s, g in zip(saved_groups, groups, strict=True) if g["use_muon"]
        }
        for other in others - {self._method_name()}:
            _warn_of_other_method(other, self._method_name())
        return {**checkpoint, "param_groups": groups}

    def _check_saved_state(self, group: Group, param: Tensor, state: State, foreign: bool) -> None:
        """Raise unless `state` fits `param`. If it is `foreign`, all of it must be of use here."""
        if group["use_muon"]:
            shapes = state_shapes(self.method, param.shape, self._layout(group, param.shape))
        else:
            shapes = dict.fromkeys(ADAMW_MOMENTS, param.shape)
            _refuse_partial(state, {"exp_avg", "exp_avg_sq", "step"})
        for key in shapes.keys() & state.keys():
            checked_entry(state, key, shapes[key])
        if foreign:
            _refuse_unused(state, {*shapes, "step"})


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _loaded_group(number: int, own: Group, saved: Group) -> Group:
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


def _saved_method(saved: Group) -> str:
    """The method that trained a matrix group. Other packages' Muons do not record one."""
    return saved.get("method", "Muon")


def _refuse_unused(state: State, keys: Set[str]) -> None:
    """Raise if `state` holds a tensor besides `keys`."""
    if unused := [k for k, value in state.items() if k not in keys and isinstance(value, Tensor)]:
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


def _warn_of_other_method(saved: str, own: str) -> None:
    warnings.warn(
        f"A checkpoint of {saved} was loaded into {own}. Its hyperparameters apply from now on, "
        "the learning rate too. Only the state that both keep carries over.",
        stacklevel=2,
    )
