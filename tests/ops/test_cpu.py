"""What the compiled CPU kernels promise beyond the other back ends."""

import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import rgkernels
from rgkernels.backends import cpu
from rgkernels.backends.cpu.extension import instruction_sets, kernels
from rgkernels.optim import Muon
from tests.accuracy import plain_iteration, real_gradients, relative_error
from tests.ops.slots import METHODS, copy_slot, make_settings, make_slot, tensors_of

SHAPES = [(130, 1200), (300, 70), (129, 129), (3, 20000), (9, 9)]


@pytest.fixture(autouse=True)
def _compiled():
    with rgkernels.use_backend("cpu"):
        yield


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_step_has_the_same_bits_for_any_threads_and_any_batch(method, set_threads):
    slots = [replace(make_slot(s, method), grad=torch.randn(s), direction=None) for s in SHAPES]
    set_threads(1)
    alone = [copy_slot(slot) for slot in slots]
    for slot in alone:
        cpu.step([slot], make_settings(method))
    for threads, count in [(2, 1), (2, 5), (7, 5)]:
        set_threads(threads)
        together = [copy_slot(slot) for slot in slots[:count]]
        cpu.step(together, make_settings(method))
        for slot, expected in zip(together, alone, strict=False):
            for name, tensor in tensors_of(slot).items():
                assert torch.equal(tensor, getattr(expected, name)), (name, threads)


@pytest.mark.parametrize("isa", [name for name, usable in instruction_sets().items() if usable])
def test_int16_is_ten_times_closer_than_bfloat16_on_real_gradients(isa, monkeypatch):
    monkeypatch.setenv("RGKERNELS_CPU_ISA", isa)
    assert kernels().name == isa
    for y in real_gradients():
        exact = plain_iteration(y)
        bound = relative_error(plain_iteration(y, torch.bfloat16), exact) / 10
        assert relative_error(rgkernels.polar(y), exact) < bound


def test_an_unknown_instruction_set_raises(monkeypatch):
    monkeypatch.setenv("RGKERNELS_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"'mmx' cannot run here: choose from .*portable"):
        rgkernels.polar(torch.eye(8))


def test_what_an_earlier_call_left_in_the_workspace_does_not_matter():
    matrices = [torch.randn(shape) for shape in [(17, 45), (45, 17), (21, 21)]]
    before = rgkernels.polar(matrices)
    rgkernels.polar(torch.full((200, 200), torch.nan))
    assert all(map(torch.equal, rgkernels.polar(matrices), before))


def test_the_callers_floating_point_mode_is_put_back():
    rgkernels.polar(torch.randn(300, 300))
    assert (torch.full((100_000,), 1e-38) / 16).all()


def test_python_threads_do_not_share_a_workspace():
    matrices = [torch.randn(100, 300) for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(rgkernels.polar, matrices), rgkernels.polar(matrices)))


def _polar_in_worker(y, expected):
    torch.set_num_threads(1)  # as a DataLoader's workers do
    assert torch.equal(rgkernels.polar(y), expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_worker_and_its_parent_both_go_on(set_threads):
    set_threads(2)
    y = torch.randn(200, 300)
    expected = rgkernels.polar(y)
    worker = multiprocessing.get_context("fork").Process(
        target=_polar_in_worker, args=(y, expected)
    )
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert torch.equal(rgkernels.polar(y), expected)


def test_an_interrupt_leaves_whole_steps():
    def make():
        torch.manual_seed(1)
        params = [torch.nn.Parameter(torch.randn(100, 200)) for _ in range(3)]
        for param in params:
            param.grad = torch.ones_like(param)
        return params, Muon(params, momentum=0.999)

    params, optimizer = make()
    optimizer.step()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        while True:
            optimizer.step()
    except KeyboardInterrupt:
        torch.set_grad_enabled(True)  # the interrupt may have landed inside torch's own no_grad
    finally:
        signal.signal(signal.SIGALRM, previous)

    reached = optimizer.state[params[0]]["momentum_buffer"][0, 0]
    twins, replay = make()
    replay.step()
    while replay.state[twins[0]]["momentum_buffer"][0, 0] < reached:
        replay.step()
    assert all(map(torch.equal, params, twins))
