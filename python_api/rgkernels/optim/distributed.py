"""The optimizer among several processes: which step runs, and on what state."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from rgkernels.core.layout import Layout
from rgkernels.core.operands import Slot
from rgkernels.distributed.dtensor import check_cuts, is_dtensor, local, sharding
from rgkernels.distributed.link import Traffic
from rgkernels.distributed.one_bit import averaging_jobs, exchange_jobs
from rgkernels.distributed.replicated import replicated_step
from rgkernels.distributed.schedule import overlap
from rgkernels.distributed.sharded import sharded_step
from rgkernels.optim import rank_state
from rgkernels.optim.auxiliary import AdamWSettings, AdamWSlot, adamw_step
from rgkernels.optim.base import Work
from rgkernels.optim.ranks import RankedOptimizer
from rgkernels.optim.state import State, fitted_slot, fitted_state
from rgkernels.optim.tensors import check_matrix


class DistributedOptimizer(RankedOptimizer):
    """`MatrixOptimizer` under DDP, on DTensors, or with local gradients.

    Attributes:
        traffic: the bytes that this rank's steps have `sent` and `received` on `process_group`.
    """

    traffic = Traffic()
    _of_the_run = (*RankedOptimizer._of_the_run, "traffic")

    def state_dict(self) -> StateDict:
        return rank_state.labelled(super().state_dict(), self._label())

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

    def _label(self) -> str | None:
        return rank_state.label(self.process_group) if self.gradients == "local" else None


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
