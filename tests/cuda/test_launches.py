"""How a step uses the device: its launches, stream, waits and replay."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rgkernels.backends.cuda import runtime
from rgkernels.ops.step import step
from tests.cuda.emulation import STREAM, host_variable
from tests.cuda.test_indexing import assert_same_slots
from tests.ops.slots import METHODS, copy_slot, make_settings, make_slot

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
methods = pytest.mark.parametrize("name", ["Muon", "SignSGD", "EF21MuonSign", "NorMuon"])


class Run:
    """bfloat16 parameters after one step, whose learning rate is on their device."""

    def __init__(self, name, device, shapes=((9, 20), (9, 130))):
        torch.manual_seed(0)
        self.device, method = device, METHODS[name]
        self.slots = [copy_slot(make_slot(s, method, torch.bfloat16), device) for s in shapes]
        self.settings = make_settings(method)._replace(lr=torch.tensor(1e-3, device=device))
        self.step()

    def step(self):
        step(self.slots, self.settings)

    def capture(self):
        on_host = self.device.type == "cpu"
        graph = Graph() if on_host else torch.cuda.CUDAGraph()
        with graph.capture() if on_host else torch.cuda.graph(graph):
            self.step()
        return graph


class Graph(TorchDispatchMode):
    """Records what a GPU would be given, as a CUDA graph does: each launch with its arguments."""

    def __init__(self):
        super().__init__()
        self.launches, self.torch_ops, self.memory = [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.torch_ops.append(op.__name__)
        if op._schema.is_mutable:
            self.launches.append(lambda: op(*args, **kwargs or {}))
            return args[0] if op._schema.returns else None
        self.memory.append(result := op(*args, **kwargs or {}))
        if not op.is_view and "empty" not in op.__name__:
            self.launches.append(lambda: result.copy_(op(*args, **kwargs or {})))
        return result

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


@methods
def test_a_replayed_step_follows_the_learning_rate_and_draws_new_bits(gpu, engine, name):
    eager, captured = Run(name, gpu), Run(name, gpu)
    graph = captured.capture()
    for lr in (3e-3, 1e-2):
        eager.settings = eager.settings._replace(lr=float(captured.settings.lr.fill_(lr)))
        eager.step()
        graph.replay()
    assert_same_slots(captured.slots, eager.slots)


def test_launches_grow_with_shapes_and_not_with_parameters(emulated, triton_only):
    def count(copies):
        run = Run("Muon", emulated, [(9, 20), (20, 9), (9, 130), (130, 9)] * copies)
        graph, before = run.capture(), host_variable("launches")
        graph.replay()
        return host_variable("launches") - before, len(graph.launches)

    # Two calls, prepare and apply, make three launches. With them go 2 for the counts, the padding,
    # the whole tiles, 12 symmetric products, and 4 more for each oblong shape.
    assert count(1) == count(2) == (3, 2 + 4 + 12 + 2 * 4)


@methods
def test_a_step_reads_nothing_back_and_takes_the_current_stream(emulated, engine, name):
    ops = Run(name, emulated, [(9, 20)]).capture().torch_ops
    assert not [op for op in ops if op.startswith(("_local_scalar", "item", "equal", "nonzero"))]
    assert host_variable("last_stream") == STREAM


@needs_gpu
@methods
def test_a_step_never_waits_for_the_gpu(name):
    run = Run(name, torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_step_runs_on_the_current_stream_of_its_tensors_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    first, second = Run("Muon", device), Run("Muon", device)
    first.slots[0].grad.neg_()
    first.step()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)  # work on any other stream would overtake the new gradient
        second.slots[0].grad.neg_()
        with torch.cuda.device(0):
            second.step()
    torch.cuda.synchronize(device)
    assert_same_slots(second.slots, first.slots)
