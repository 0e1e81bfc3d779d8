"""Stepping parameters during the backward pass, so that their gradients need not all exist."""

import contextvars
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from rgkernels.distributed.dtensor import has_dtensors
from rgkernels.optim.instances import live_instances

# Entries of gradient that wait for a step: enough matrices to keep the threads or the GPU busy.
_CPU_BUCKET, _DEVICE_BUCKET = 1 << 23, 1 << 25


@contextmanager
def stepping_in_backward(
    params: Sequence[Tensor], step: Callable[[set[int]], None], on_first: Callable[[], None]
) -> Iterator[set[int]]:
    """Call `step` with the ids of each full bucket of parameters whose gradients are ready, and
    free those. Yields the ids of all that have been stepped so."""
    _refuse_ranks(params)
    stepped: set[int] = set()
    waiting: dict[int, Tensor] = {}
    # A GPU's hooks run on autograd's threads, which do not see `use_backend`.
    context, lock = contextvars.copy_context(), threading.Lock()

    def on_gradient(param: Tensor) -> None:
        with lock:
            if not (stepped or waiting):
                on_first()
            if id(param) in stepped or id(param) in waiting:
                raise RuntimeError(
                    "A gradient arrived twice inside in_backward(), so a step would miss part of "
                    "it. Put only the last backward() in the block, and use_reentrant=False in "
                    "checkpoints that share weights."
                )
            waiting[id(param)] = param
            limit = _CPU_BUCKET if param.is_cpu else _DEVICE_BUCKET
            if sum(map(Tensor.numel, waiting.values())) >= limit:
                context.run(step, set(waiting))
                stepped.update(waiting)
                while waiting:
                    waiting.popitem()[1].grad = None

    with ExitStack() as hooks:
        for param in dict.fromkeys(params):
            if param.requires_grad:
                hooks.enter_context(param.register_post_accumulate_grad_hook(on_gradient))
        yield stepped


def refuse_loss_scaling() -> None:
    def is_scaling() -> bool:
        return any(s._scale is not None for s in live_instances(torch.amp.GradScaler))

    if is_scaling():
        gc.collect()  # it may be an earlier run's
    if is_scaling():
        raise RuntimeError(
            "in_backward() cannot run while a GradScaler is in use, since an overflow is known "
            "only after the whole backward pass: train in bfloat16, or call scaler.step(optimizer)."
        )


def _refuse_ranks(params: Sequence[Tensor]) -> None:
    if has_dtensors(params) or (
        dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    ):
        raise RuntimeError(
            "in_backward() cannot run under DDP or FSDP2, which finish averaging the gradients "
            "only as the backward pass ends: call backward() and then step()."
        )
