"""The stages that build the kernels, and that use them as a program would."""

import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Parameter

import rgkernels
from benchmarks.gpu.runner import ROOT, Run
from benchmarks.gpu.setting import on_the_gpu, sizes
from rgkernels import optim
from rgkernels.bench import machine
from rgkernels.bench.workloads import Data, Shape
from tests.test_docs import python_blocks

# One for each kind of launch: whole, in tiles, and with its Gram product in pieces. The rows are
# even, so that two ranks have equal shards.
_SHAPES: list[Shape] = [(64, 100), (768, 768), (3072, 768), (768, 3072), (64, 8192)]
_SHAPES_IN_REHEARSAL: list[Shape] = [(8, 20), (20, 8)]
_STEPS = 3


def build(run: Run) -> None:
    if run.rehearsal:
        from tests.cuda.emulation import host_module

        host_module()
        return
    wanted = {"RGKERNELS_REQUIRE_BUILD": "1", "RGKERNELS_BUILD_CUDA": "1"}
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, env=os.environ | wanted, check=True)


@on_the_gpu
def describe(run: Run, device: torch.device) -> None:
    versions, hardware = machine.versions(), machine.describe(device)
    packages = ", ".join(map(" ".join, versions.items()))
    run.record(f"{hardware['name']}; {packages}", versions=versions, hardware=hardware)


@on_the_gpu
def readme_example(run: Run, device: torch.device) -> None:
    namespace: dict = {"__name__": "__main__"}
    # The emulated kernels would take minutes over it.
    with device, rgkernels.use_backend("torch" if run.rehearsal else "cuda"):
        exec(python_blocks(ROOT / "README.md")[0], namespace)
    accuracy, weight = float(namespace["accuracy"]), next(namespace["model"].parameters())
    run.record(f"test accuracy {accuracy:.1%} on {weight.device}", accuracy=accuracy)
    if not (accuracy > 0.95 and weight.device == device):
        run.fail("the README's example", f"it should pass 95% on {device}")


@on_the_gpu
def graph_replay(run: Run, device: torch.device) -> None:
    """Replays at new learning rates must equal eager steps, bit for bit."""
    for method in sizes(run.rehearsal).methods:
        for dtype in (torch.float32, torch.bfloat16):
            with run.attempt(subject := f"{method} in {dtype}"):
                data, lr = Data(device, dtype), torch.tensor(0.02, device=device)
                params, twins = _parameters(run, data), _parameters(run, data)
                captured, eager = (_optimizer(method, each, lr=lr) for each in (params, twins))
                captured.step()
                eager.step()
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    captured.step()
                for _ in range(_STEPS):
                    lr.mul_(1 if run.rehearsal else 0.5)  # a rate on the CPU is fixed at capture
                    graph.replay()
                    eager.step()
                if all(map(torch.equal, params, twins)):
                    run.record(passed=subject)
                else:
                    run.fail(subject, "a replay differs from an eager step")


@on_the_gpu
def one_of_two_ranks(run: Run, device: torch.device, rank: int) -> None:
    """Both have the same gradients, so each must move as one process does."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = (run.scratch / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    group, data = dist.group.WORLD, Data(device)
    mesh = DeviceMesh.from_group(group, device.type)

    def half(tensor: Tensor) -> DTensor:
        return DTensor.from_local(tensor.detach().chunk(2)[rank].clone(), mesh, [Shard(0)])

    def moved(method: str, sharded: bool = False, **options: object) -> Tensor:
        """This rank's half of each parameter, which started at zero."""
        params = wholes = _parameters(run, data, zeros=True)
        if sharded:
            params = [Parameter(half(whole)) for whole in wholes]
            for param, whole in zip(params, wholes, strict=True):
                param.grad = half(whole.grad)
        optimizer = _optimizer(method, params, **options)
        for _ in range(_STEPS):
            optimizer.step()
        halves = (param if sharded else half(param) for param in params)
        return torch.cat([each.detach().to_local().flatten() for each in halves])

    for subject, method, options in (
        ("averaged gradients", "Muon", {"process_group": group, "gradients": "averaged"}),
        ("sharded parameters", "Muon", {"sharded": True}),
        ("the one-bit exchange", "SignSGD", {"process_group": group, "gradients": "local"}),
    ):
        with run.attempt(subject):
            alone = moved(method)
            error = float((moved(method, **options) - alone).norm() / alone.norm())
            run.record(subject=subject, distance_from_one_process=error)
            if not error < 0.02:  # the accuracy contract's limit, since the engines may differ
                run.fail(subject, f"the ranks are {error:.2g} away from one process")
    dist.destroy_process_group()


def _parameters(run: Run, data: Data, zeros: bool = False) -> list[Parameter]:
    weights, gradients = data.draw(_SHAPES_IN_REHEARSAL if run.rehearsal else _SHAPES)
    params = [Parameter(weight.zero_() if zeros else weight) for weight in weights]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    return params


def _optimizer(method: str, params: list[Parameter], **options: object) -> torch.optim.Optimizer:
    torch.manual_seed(0)  # for the same stochastic rounding
    return getattr(optim, method)(params, **options)
