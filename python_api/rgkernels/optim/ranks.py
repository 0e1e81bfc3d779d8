"""An optimizer among several processes: what the ranks check together before they step."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from rgkernels.core.buckets import grouped
from rgkernels.distributed.consistency import agree_on, check_consistent
from rgkernels.distributed.dtensor import is_dtensor, links_of, sharding
from rgkernels.distributed.link import Link
from rgkernels.distributed.replicated import equalize
from rgkernels.distributed.schedule import assign
from rgkernels.optim.auxiliary import adamw_settings
from rgkernels.optim.base import MatrixOptimizer, Work
from rgkernels.optim.hyperparameters import LAYOUT_KEYS, Group


class RankedOptimizer(MatrixOptimizer):
    """Makes sure that all ranks will send and expect the same, and gives each matrix an owner."""

    # What a deep copy shares with its original.
    _of_the_run: ClassVar[tuple[str, ...]] = ("process_group", "gradients", "_owners")
    _sharded = False  # some parameter is a DTensor
    _owners: tuple[int, ...] | None = None  # by index, for each parameter that the ranks compared
    _gradients_compared = False
    _link: Link  # this step's
    _elsewhere: frozenset[int] = frozenset()  # ids of parameters with a gradient on other ranks

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Or GradScaler would skip step() on the one rank that overflowed, and hang the others."""
        return self.gradients == "local"

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. With a `process_group`, every rank must add the same group."""
        if isinstance(param_group, dict) and not isinstance(param_group["params"], Tensor | set):
            param_group["params"] = list(param_group["params"])
            _refuse_fsdp1(param_group["params"])
        super().add_param_group(param_group)
        self._sharded |= any(map(is_dtensor, self.param_groups[-1]["params"]))
        if self._owners is not None:
            try:
                self._admit()
            except (ValueError, RuntimeError):
                self.param_groups.pop()
                raise

    def __getstate__(self) -> dict[str, Any]:
        if self.gradients == "local":
            raise TypeError(
                'An optimizer with gradients="local" cannot be pickled, since it is nothing '
                "without its process group: save its state_dict() on each rank"
            )
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._sharded = any(map(is_dtensor, self._params()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "RankedOptimizer":
        """A copy works among the same ranks."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        twin.__dict__.update({name: getattr(self, name) for name in self._of_the_run})
        return twin

    def _distribute(self) -> None:
        if self.gradients not in ("averaged", "local"):
            raise ValueError(f'gradients must be "averaged" or "local", not {self.gradients!r}')
        if self.process_group is None:
            if self.gradients == "local":
                raise ValueError(
                    'gradients="local" needs a process_group, such as torch.distributed.group.WORLD'
                    " after init_process_group()"
                )
            return
        if not isinstance(self.process_group, torch.distributed.ProcessGroup):
            raise TypeError(
                "process_group must be a ProcessGroup that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {self.process_group!r}"
            )
        self._admit()

    @torch.no_grad()
    def _admit(self) -> None:
        """Compare the ranks' models. With local gradients, equalize and share out what is new."""
        params, owners = self._params(), list(self._owners or ())
        if self.gradients == "local" and self._sharded:
            raise ValueError(
                'gradients="local" needs a whole model on each rank, but this one has DTensors, '
                "whose gradients are averaged already: leave that argument out"
            )
        if not params:
            self._owners = ()
            return
        link = self._new_link()
        check_consistent([link], self._describe(), [])
        if self.gradients == "local":
            equalize(params[len(owners) :], link)
        # A group at a time, so that the owners do not depend on when a group was added.
        loads, first = [0] * link.size, 0
        for group in self.param_groups:
            sizes = [p.numel() * (p.requires_grad and group["use_muon"]) for p in group["params"]]
            owners += assign(sizes, loads)[len(owners) - first :]
            first += len(sizes)
        self._owners = tuple(owners)

    def _gather(self) -> Work:
        if self._sharded:
            placed = filter(is_dtensor, self._params())
            for alike in grouped(placed, lambda param: sharding(param)[0]):
                self._check_averaged(links_of(alike[0]), alike)
        if self.process_group is not None and self._owners:
            self._link = self._new_link()
            if self.gradients == "averaged":
                self._check_averaged([self._link], self._params())
                if not self._gradients_compared:
                    self._compare_gradients()
            elif unscale_together(self, self.process_group):
                self._find_gradients()
                self._verdicts.clear()  # a verdict does not cover the exchange's state
            else:
                return Work({}, {})
        return super()._gather()

    def _check_averaged(self, links: list[Link], params: list[Tensor]) -> None:
        """Raise unless the ranks have the same `params`, with gradients for the same ones."""
        flags = [p.grad is not None or self._missing_gradient(p) is not None for p in params]
        counts = check_consistent(links, self._describe(params), flags)
        if 1 in counts:
            culprit = params[counts.index(1)]
            with self._blaming([param is culprit for param in self._params()].index(True)):
                raise RuntimeError(
                    "only some ranks have a gradient for it, so the gradients were not averaged. "
                    'Give DDP find_unused_parameters=True, or without DDP pass gradients="local"'
                )

    def _compare_gradients(self) -> None:
        """Without DDP, each matrix would silently follow its owner's gradient alone."""
        grads = [p.grad for p in self._params() if p.ndim > 1 and p.grad is not None]
        plain = [g for g in grads if g.is_floating_point() and not (g.is_sparse or is_dtensor(g))]
        if plain and not agree_on(self._link, plain[0]):
            raise RuntimeError(
                "The ranks' gradients differ, so they were not averaged: wrap the model in "
                'DistributedDataParallel, or pass gradients="local"'
            )
        self._gradients_compared = bool(plain)

    def _find_gradients(self) -> None:
        """Learn which parameters have a gradient on any rank."""
        params = self._params()
        counts = check_consistent(
            [self._link], self._describe(), [p.grad is not None for p in params]
        )
        self._elsewhere = frozenset(id(p) for p, count in zip(params, counts, strict=True) if count)

    def _missing_gradient(self, param: Tensor) -> Tensor | None:
        return param.new_zeros(()).expand_as(param) if id(param) in self._elsewhere else None

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _new_link(self) -> Link:
        devices = {param.device for param in self._params()}
        if len(devices) > 1:
            raise ValueError(
                "With a process_group, each rank's parameters must be on one device, not on "
                + " and ".join(sorted(map(str, devices)))
            )
        return Link(self.process_group, devices.pop())

    def _describe(self, params: list[Tensor] | None = None) -> list[str]:
        """What the ranks must agree on: a line for each group, and for each of its `params`."""
        wanted = None if params is None else set(map(id, params))
        lines = [f'{type(self).__name__} with gradients="{self.gradients}"']
        for number, group in enumerate(self.param_groups):
            settings = self._settings(group) if group["use_muon"] else adamw_settings(group)
            if isinstance(settings.lr, Tensor):  # on a GPU, where reading it would take a wait
                settings = settings._replace(lr=torch.nan)
            keys = {key: group.get(key) for key in ("adjust_lr_fn", *LAYOUT_KEYS)}
            lines.append(f"group {number} with {settings} and {keys}")
            lines += [
                f"parameter {position} of group {number}, {tuple(param.shape)} of {param.dtype}"
                for position, param in enumerate(group["params"])
                if wanted is None or id(param) in wanted
            ]
        return lines


@torch.no_grad()
def unscale_together(optimizer: Optimizer, process_group: Any) -> bool:
    """Do the part that a GradScaler has left to `step()`. False if any rank overflowed."""
    if (found_inf := getattr(optimizer, "found_inf", None)) is None:
        return True
    params = dict.fromkeys(param for group in optimizer.param_groups for param in group["params"])
    link = Link(process_group, next(iter(params)).device)
    (overflowed,) = check_consistent([link], ["a GradScaler"], [bool(found_inf)])
    grads = [param.grad for param in params if param.grad is not None]
    if (scale := getattr(optimizer, "grad_scale", None)) is not None and grads:
        torch._foreach_div_(grads, scale.reshape(()))
    return not overflowed


def _refuse_fsdp1(params: list[Any]) -> None:
    for param in params:
        if getattr(param[1] if isinstance(param, tuple) else param, "_fsdp_flattened", False):
            raise ValueError(
                "FullyShardedDataParallel (FSDP1) flattens parameters, so their matrices are lost: "
                "shard the model with torch.distributed.fsdp.fully_shard (FSDP2) instead"
            )
