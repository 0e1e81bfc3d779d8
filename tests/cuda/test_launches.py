"""How a step uses the device: its launches, stream, waits and replay."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rgkernels import optim
from rgkernels.backends.cuda import runtime
from tests.cuda.emulation import STREAM, host_variable

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
METHODS = [optim.Muon, optim.SignSGD, optim.EF21MuonSign, optim.NorMuon]


def warm_optimizer(method, device, shapes=((9, 20), (9, 130)), dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param)
    optimizer = method(params, lr=torch.tensor(1e-3, device=device))
    optimizer.step()
    return optimizer, params


class Graph(TorchDispatchMode):
    """Records what a GPU would be given, as a CUDA graph does: each launch with its arguments."""

    def __init__(self):
        super().__init__()
        self.launches, self.torch_ops, self.memory = [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.torch_ops.append(op.__name__)
        if op._schema.is_mutable:
            return self.launches.append(lambda: op(*args, **kwargs or {})) or args[0]
        self.memory.append(op(*args, **kwargs or {}))
        return self.memory[-1]

    @contextmanager
    def capture(self):
        import triton

        def recording(function):
            return lambda *args, **kw: self.launches.append(lambda: function(*args, **kw))

        queue = runtime.extension().Queue
        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(triton.JITFunction, "run", recording(triton.JITFunction.run))
            for name in ("prepare", "apply", "sign_step"):
                patch.setattr(queue, name, recording(getattr(queue, name)))
            yield self

    def replay(self):
        for launch in self.launches:
            launch()


def captured_step(optimizer, device):
    graph = Graph() if device.type == "cpu" else torch.cuda.CUDAGraph()
    with graph.capture() if device.type == "cpu" else torch.cuda.graph(graph):
        optimizer.step()
    return graph


@pytest.mark.parametrize("method", METHODS)
def test_a_replayed_step_follows_the_learning_rate_and_draws_new_bits(gpu, method):
    (eager, expected), (captured, params) = (warm_optimizer(method, gpu) for _ in range(2))
    graph = captured_step(captured, gpu)
    for lr in (3e-3, 1e-2):
        for optimizer in (eager, captured):
            optimizer.param_groups[0]["lr"].fill_(lr)
        eager.step()
        graph.replay()
    assert all(map(torch.equal, params, expected))
    assert captured.state[params[0]]["step"] == 3


def test_launches_grow_with_shapes_and_not_with_parameters(emulated):
    def count(copies):
        shapes = [(9, 20), (20, 9), (9, 130), (130, 9)] * copies
        graph = captured_step(warm_optimizer(optim.Muon, emulated, shapes)[0], emulated)
        before = host_variable("launches")
        graph.replay()
        return host_variable("launches") - before, len(graph.launches)

    # Two passes prepare and one applies. With them: the step counts, the padding, the whole tiles,
    # 12 symmetric products, and for each oblong shape 2 Gram matrices and 2 multiplications.
    assert count(1) == count(3) == (3, 2 + 3 + 12 + 2 * 4)


@pytest.mark.parametrize("method", METHODS)
def test_a_step_reads_nothing_back_and_takes_the_current_stream(emulated, method):
    optimizer, _ = warm_optimizer(method, emulated, [(9, 20)])
    ops = captured_step(optimizer, emulated).torch_ops
    assert not [op for op in ops if op.startswith(("_local_scalar", "item", "equal", "nonzero"))]
    assert host_variable("last_stream") == STREAM


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_host(method):
    optimizer, _ = warm_optimizer(method, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_step_runs_on_the_current_stream_of_its_tensors_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    (first, expected), (second, params) = (warm_optimizer(optim.Muon, device) for _ in range(2))
    expected[0].grad.neg_()
    first.step()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)  # work on any other stream would overtake the new gradient
        params[0].grad.neg_()
        with torch.cuda.device(0):
            second.step()
    torch.cuda.synchronize(device)
    assert all(map(torch.equal, params, expected))
