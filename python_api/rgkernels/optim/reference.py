"""Presets of `Muon` with the names and numbers of Keller Jordan's `muon` module.

A script written for that module changes only its import, and its checkpoints load.
"""

import math
import warnings
from functools import lru_cache
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from rgkernels.core.layout import Layout, matrix_layout
from rgkernels.ops.polar import polar
from rgkernels.optim import methods
from rgkernels.optim.groups import ADAMW_DEFAULTS
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.routing.options import LAYOUT_KEYS

__all__ = [
    "Muon",
    "MuonWithAuxAdam",
    "SingleDeviceMuon",
    "SingleDeviceMuonWithAuxAdam",
    "zeropower_via_newtonschulz5",
]


def zeropower_via_newtonschulz5(G: Tensor, steps: int) -> Tensor:
    """`rgkernels.polar` of a matrix or a stack, returned in bfloat16."""
    return polar(G, ns_steps=steps).bfloat16()


class SingleDeviceMuon(methods.Muon):
    """Nesterov Muon in which a missing gradient counts as zero."""

    _adamw_defaults: ClassVar[Group] = {**ADAMW_DEFAULTS, "eps": 1e-10}

    def __init__(
        self, params: ParamsT, lr: float = 0.02, weight_decay: float = 0, momentum: float = 0.95
    ) -> None:
        super().__init__(params, lr, weight_decay, momentum, process_group=self._ranks())

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        has_state = [bool(self.state.get(p)) for g in self.param_groups for p in g["params"]]
        if any(has_state) and not all(has_state):
            warnings.warn(
                f"The checkpoint has no state for {has_state.count(False)} of {len(has_state)} "
                "parameters, so theirs starts from zero. In the muon module each rank holds only "
                "its own share: merge the ranks' state_dict()['state'] to keep it all.",
                stacklevel=2,
            )

    def _ranks(self) -> Any:
        """The process group that shares the work."""
        return None

    def _gradients(self, params: list[Tensor]) -> list[Tensor | None]:
        return [torch.zeros_like(param) if param.grad is None else param.grad for param in params]

    def _layout(self, group: Group, shape: torch.Size) -> Layout:
        if any(group.get(key) is not None for key in ("adjust_lr_fn", *LAYOUT_KEYS)):
            return super()._layout(group, shape)
        return _default_layout(shape)


class Muon(SingleDeviceMuon):
    """Sorts its matrices by shape, and shares the work over the default process group, if any."""

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if param_group["use_muon"]:  # a checkpoint lists its state in this order
            shapes = [param.shape for param in param_group["params"]]
            order = sorted(range(len(shapes)), key=shapes.__getitem__, reverse=True)
            for key in param_group.keys() & {"params", "param_names"}:
                param_group[key] = [param_group[key][position] for position in order]

    def _ranks(self) -> Any:
        shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return dist.group.WORLD if shared else None


class SingleDeviceMuonWithAuxAdam(SingleDeviceMuon):
    """`SingleDeviceMuon` for the groups with `use_muon=True`, and AdamW for the others."""

    def __init__(self, param_groups: ParamsT) -> None:
        super().__init__(param_groups)

    def add_param_group(self, param_group: Group) -> None:
        if "use_muon" not in param_group:
            raise ValueError(f"Each group of {type(self).__name__} needs use_muon=True or False")
        super().add_param_group(param_group)


class MuonWithAuxAdam(SingleDeviceMuonWithAuxAdam, Muon):
    """`Muon` for the groups with `use_muon=True`, and AdamW for the others."""


@lru_cache(maxsize=1024)
def _default_layout(shape: torch.Size) -> Layout:
    """4-D is one matrix and the rest are stacks. Either way the last two sizes give lambda."""
    return matrix_layout(
        shape,
        lambda fan_out, fan_in: math.sqrt(max(1, shape[-2] / shape[-1])),
        batch_dims=0 if len(shape) == 4 else len(shape) - 2,
    )
