"""Transfers within a process group, on collectives that both gloo and NCCL have."""

import atexit
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

Wait = Callable[[], object]  # ends a transfer, whose tensors are off limits until then

_ALIGNMENT = 8  # bytes, so that a tensor of any dtype can be viewed within a message
_gloo_twins: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Traffic(NamedTuple):
    """Bytes of payload that one rank has sent to the others, and received from them."""

    sent: int = 0
    received: int = 0

    def plus(self, sent: int, received: int) -> "Traffic":
        return Traffic(self.sent + sent, self.received + received)


class Link:
    """One rank's end of a process group, for tensors on `device`.

    Where the group cannot carry those, as NCCL cannot carry offloaded shards, messages are built on
    a device that it serves.
    """

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.carrier = _carrier(group, device)
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.traffic = Traffic()
        _pause_at_exit()

    def largest_on_host(self, values: Sequence[int], dtype: torch.dtype) -> list[int]:
        """The largest of each value over the ranks. It never waits for a device."""
        tensor = torch.tensor(values, dtype=dtype, device="cpu")
        if self.size > 1:
            options = dist.AllreduceOptions()
            options.reduceOp = dist.ReduceOp.MAX
            _host_group(self.group).allreduce([tensor], options).wait()
        return tensor.tolist()

    def swap(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Tensor]]
    ) -> Wait:
        """Send `outgoing[j]` to rank j, and fill `incoming[j]` with what rank j sends."""
        _copy(incoming[self.rank], outgoing[self.rank])
        if self.size == 1:
            return _done
        sources, targets = (
            [() if peer == self.rank else tensors for peer, tensors in enumerate(side)]
            for side in (outgoing, incoming)
        )
        sent, sent_sizes = self._outgoing(sources)
        received, received_sizes, deliver = self._incoming(targets)
        work = dist.all_to_all_single(
            received, sent, received_sizes, sent_sizes, self.group, async_op=True
        )
        self.traffic = self.traffic.plus(len(sent), len(received))
        return _then(work, deliver)

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> Wait:
        """Overwrite `tensors` with rank `root`'s."""
        if self.size == 1 or not tensors:
            return _done
        deliver: Wait = _done
        if root == self.rank:
            message, _ = self._outgoing([tensors])
            self.traffic = self.traffic.plus(len(message) * (self.size - 1), 0)
        else:
            message, _, deliver = self._incoming([tensors])
            self.traffic = self.traffic.plus(0, len(message))
        work = dist.broadcast(message, group=self.group, group_src=root, async_op=True)
        return _then(work, deliver)

    def reduce(self, tensor: Tensor, largest: bool = False) -> Wait:
        """Overwrite a contiguous `tensor` with the sum, or the `largest`, over the ranks."""
        if self.size == 1:
            return _done
        ring = 2 * tensor.nbytes * (self.size - 1) // self.size
        self.traffic = self.traffic.plus(ring, ring)
        op = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        carried = tensor if self.carrier == self.device else tensor.to(self.carrier, copy=True)
        work = dist.all_reduce(carried, op, self.group, async_op=True)
        return _then(work, _done if carried is tensor else partial(tensor.copy_, carried))

    def average(self, tensor: Tensor) -> Wait:
        """Overwrite a contiguous `tensor` with its mean over the ranks."""
        return self.reduce(tensor.div_(self.size))

    def gather(self, value: T) -> list[T]:
        """Each rank's small Python value."""
        values = [value] * self.size
        with torch.accelerator.device_index(self.carrier.index):  # NCCL would take the current one
            dist.all_gather_object(values, value, self.group)
        return values

    def _outgoing(self, parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, list[int]]:
        message, sizes, views = self._message(parts)
        _copy(views, _joined(parts))
        return message, sizes

    def _incoming(self, parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, list[int], Wait]:
        """Also the call that fills the tensors, once the message has arrived."""
        message, sizes, views = self._message(parts)
        if views:
            return message, sizes, partial(_copy, _joined(parts), views)
        torch.autograd.graph.increment_version(_joined(parts))  # which a collective does not
        return message, sizes, _done

    def _message(self, parts: Sequence[Sequence[Tensor]]) -> tuple[Tensor, list[int], list[Tensor]]:
        """Room for all the tensors, the bytes of each part of it, and a view for each tensor.

        A lone tensor is its own message where it can be, and then there are no views.
        """
        sizes = [sum(map(_padded_bytes, tensors)) for tensors in parts]
        if len(lone := _joined(parts)) == 1 and self._travels_as_it_is(lone[0]):
            return lone[0].detach().view(-1).view(torch.uint8), sizes, []
        message = torch.empty(sum(sizes), dtype=torch.uint8, device=self.carrier)
        views, at = [], 0
        for tensors in parts:
            for tensor in tensors:
                views.append(message[at : at + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
                at += _padded_bytes(tensor)
        return message, sizes, views

    def _travels_as_it_is(self, tensor: Tensor) -> bool:
        fills_a_message = 0 < tensor.nbytes == _padded_bytes(tensor)
        return fills_a_message and tensor.is_contiguous() and self.carrier == self.device


def served_types(group: Any) -> list[str]:
    return [device.type for device in group._device_types]


def _carrier(group: Any, device: torch.device) -> torch.device:
    if device.type != "cpu" or "cpu" in (served := served_types(group)):
        return device
    return torch.device(served[0], torch.get_device_module(served[0]).current_device())


def _host_group(group: Any) -> Any:
    """The group itself if it serves the CPU, and else the same ranks on gloo."""
    if "cpu" in (served := served_types(group)):
        return group
    if group not in _gloo_twins:
        # Unlike `new_group`, this involves no rank outside the group.
        store = dist.PrefixStore("rgkernels", group.get_group_store())
        timeout = group._get_backend(torch.device(served[0])).options._timeout
        _gloo_twins[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    return _gloo_twins[group]


@cache
def _pause_at_exit() -> None:
    """Let gloo's threads free the last transfer's tensors before Python shuts down.

    They do so after `wait()` has returned, and need the GIL for it. One that is still waiting for
    the GIL at the shutdown aborts the process, and nothing joins them while the group is referred
    to, as it is by torch's own modules even after `destroy_process_group()`.
    """
    atexit.register(time.sleep, 0.1)


def _padded_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _joined(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in parts for tensor in tensors]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def _then(work: Any, deliver: Wait) -> Wait:
    def wait() -> None:
        work.wait()
        deliver()

    return wait


def _done() -> None:
    pass
