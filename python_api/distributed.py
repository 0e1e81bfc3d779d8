"""The optimizer among several processes: what the ranks check together, and which step runs."""

import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from rgkernels.buckets import grouped
from rgkernels.distributed.cuts import check_cuts, is_dtensor, links_of, local, sharding
from rgkernels.distributed.exchange import averaging_jobs, exchange_jobs
from rgkernels.distributed.link import Link, Traffic
from rgkernels.distributed.replicas import equalize, replicated_step
from rgkernels.distributed.roll import agree_on, call_roll
from rgkernels.distributed.schedule import assign, overlap
from rgkernels.distributed.shards import sharded_step
from rgkernels.layout import Layout
from rgkernels.operands import Slot
from rgkernels.optim import rank_state
from rgkernels.optim.auxiliary import AdamWSettings, AdamWSlot, adamw_settings, adamw_step
from rgkernels.optim.base import MatrixOptimizer, Work
from rgkernels.optim.hyperparameters import Group
from rgkernels.optim.state import State, fitted_slot, fitted_state
from rgkernels.optim.tensors import check_matrix

_RUN = ("process_group", "gradients", "traffic", "_owners", "_step_supports_amp_scaling")


class DistributedOptimizer(MatrixOptimizer):
    """`MatrixOptimizer` under DDP, on DTensors, or with local gradients.

    Attributes:
        traffic: the bytes that this rank's steps have `sent` and `received` on `process_group`.
    """

    traffic = Traffic()
    _sharded = False  # some parameter is a DTensor
    _owners: tuple[int, ...] | None = None  # by index, for each parameter that the ranks compared
    _step_supports_amp_scaling = False
    _gradients_compared = False
    _link: Link  # this step's
    _elsewhere: frozenset[int] = frozenset()  # ids of parameters with a gradient on other ranks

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

    def state_dict(self) -> StateDict:
        return rank_state.labelled(super().state_dict(), self._label())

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

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedOptimizer":
        """A copy works among the same ranks."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        twin.__dict__.update({name: getattr(self, name) for name in _RUN})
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
        # GradScaler would skip step() on the one rank that overflowed, and hang the others.
        self._step_supports_amp_scaling = self.gradients == "local"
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
        call_roll([link], self._describe(), [])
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
            elif not self._find_gradients():
                return Work({}, {})
            else:  # a verdict does not cover the exchange's state
                self._verdicts.clear()
        return super()._gather()

    def _check_averaged(self, links: list[Link], params: list[Tensor]) -> None:
        """Raise unless the ranks have the same `params`, with gradients for the same ones."""
        flags = [p.grad is not None or self._missing_gradient(p) is not None for p in params]
        counts = call_roll(links, self._describe(params), flags)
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

    def _find_gradients(self) -> bool:
        """Learn which parameters have a gradient elsewhere. False if a GradScaler overflowed."""
        params = self._params()
        flags = [bool(getattr(self, "found_inf", 0)), *(p.grad is not None for p in params)]
        overflowed, *counts = call_roll([self._link], self._describe(), flags)
        self._elsewhere = frozenset(id(p) for p, count in zip(params, counts, strict=True) if count)
        grads = [param.grad for param in dict.fromkeys(params) if param.grad is not None]
        if (scale := getattr(self, "grad_scale", None)) is not None and grads:
            torch._foreach_div_(grads, scale.reshape(()))
        return not overflowed

    def _missing_gradient(self, param: Tensor) -> Tensor | None:
        return param.new_zeros(()).expand_as(param) if id(param) in self._elsewhere else None

    def _slot(
        self,
        param: Tensor,
        grad: Any,
        layout: Layout,
        index: int,
        new_states: dict[Tensor, State],
    ) -> Slot:
        if self._sharded and is_dtensor(param):
            check_cuts(param)
            if sharding(grad) != sharding(param):  # tensor parallelism leaves partial sums
                grad = grad.redistribute(*sharding(param))
            check_matrix(local(param), local(grad))
            state = fitted_state(self.state.get(param, {}), param, layout, self.method)
            new_states[param] = state
            return fitted_slot(layout, index, param, grad, state, self.method)
        slot = super()._slot(param, grad, layout, index, new_states)
        if self._owners and self.gradients == "local":
            rank_state.fit(new_states[param], slot, self._owners[index], self._link.rank)
        return slot

    def _checked_checkpoint(self, checkpoint: StateDict) -> StateDict:
        checkpoint = rank_state.unlabelled(checkpoint, self._label())
        return super()._checked_checkpoint(rank_state.placed(checkpoint, self._params()))

    def _run(self, work: Work) -> None:
        if self._sharded:
            for settings, slots in work.matrices.items():
                sharded_step([slot for slot in slots if is_dtensor(slot.param)], settings)
                slots[:] = [slot for slot in slots if not is_dtensor(slot.param)]
        if not self._owners:
            super()._run(work)
            return
        if self.gradients == "local":
            self._exchange(work)
        else:
            replicated_step(work.matrices, self._link)
            super()._run(work._replace(matrices={}))
        self.traffic = self.traffic.plus(*self._link.traffic)

    def _exchange(self, work: Work) -> None:
        jobs = [
            exchange_jobs(
                [rank_state.enter(self.state[s.param], s) for s in slots], settings, self._link
            )
            for settings, slots in work.matrices.items()
        ]
        jobs += [
            averaging_jobs([s.grad for s in slots], partial(_adamw_on, slots, adamw), self._link)
            for adamw, slots in work.auxiliary.items()
        ]
        overlap(chain.from_iterable(jobs))

    def _from_owner(self, param: Tensor, tensor: Tensor) -> Tensor:
        """The server's `tensor` for `param`. With local gradients only its owner has that."""
        if self.gradients == "local":
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            self._new_link().broadcast([tensor], self.state[param][rank_state.OWNER])()
        return tensor

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _label(self) -> str | None:
        return rank_state.label(self.process_group) if self.gradients == "local" else None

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
            keys = {
                key: group.get(key) for key in ("adjust_lr_fn", "batch_dims", "split", "transposed")
            }
            lines.append(f"group {number} with {settings} and {keys}")
            lines += [
                f"parameter {position} of group {number}, {tuple(param.shape)} of {param.dtype}"
                for position, param in enumerate(group["params"])
                if wanted is None or id(param) in wanted
            ]
        return lines


def _adamw_on(
    slots: list[AdamWSlot], settings: AdamWSettings, numbers: list[int], grads: list[Tensor]
) -> None:
    """AdamW's step for some of the `slots`, with other gradients than their own."""
    adamw_step(
        [
            replace(slots[number], grad=torch.empty_like(slots[number].param).copy_(grad))
            for number, grad in zip(numbers, grads, strict=True)
        ],
        settings,
    )


def _refuse_fsdp1(params: list[Any]) -> None:
    for param in params:
        if getattr(param[1] if isinstance(param, tuple) else param, "_fsdp_flattened", False):
            raise ValueError(
                "FullyShardedDataParallel (FSDP1) flattens parameters, so their matrices are lost: "
                "shard the model with torch.distributed.fsdp.fully_shard (FSDP2) instead"
            )
