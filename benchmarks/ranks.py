"""Step times and network bytes of the distributed steps, on CPU ranks of one thread each.

    torchrun --nproc-per-node 2 benchmarks/ranks.py time
    unshare -rn sh -c 'ip link set lo up && torchrun --nproc-per-node 8 benchmarks/ranks.py bytes'

`time` also runs Keller Jordan's distributed Muon and dion's, where they are installed.
`bytes` reads Linux's counter of the loopback interface, hence a network namespace of its own.
"""

import argparse
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rgkernels import optim
from rgkernels.bench.contestants import HYPERPARAMETERS
from rgkernels.bench.peers import dion_muon, installed_version
from rgkernels.bench.race import compared
from rgkernels.bench.workloads import Data, workload
from rgkernels.cli.output import say, show_table
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS

ONE_BIT = ["SignSGD", "SignMuon", "MuonUSign", "MuonSign", "EF21MuonSign"]
METHODS = ["Muon", *ONE_BIT, "EF21SignMuon", "EF21MuonUSign"]
MODES = ["alone", "ddp", "fsdp", "local"]
# Other packages' Muon, and how each is distributed.
PEERS = {"muon-optimizer": ["ddp"], "dion": ["ddp", "fsdp"]}
CPU = torch.device("cpu")


class Weights(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        shapes = workload(name, CPU)
        self.weights = nn.ParameterList(torch.randn(shape) * 0.02 for shape in shapes)

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


def build(name: str, method: str, mode: str, group: Any) -> Any:
    """One of our methods or a peer, after one step, with gradients for the next."""
    torch.manual_seed(0)
    model = Weights(name)
    mesh = DeviceMesh.from_group(group, "cpu")
    if mode == "fsdp":
        fully_shard(model, mesh=mesh)
    params = list(model.parameters())
    for param, grad in zip(params, Data(CPU).draw(workload(name, CPU))[1], strict=True):
        if isinstance(param, DTensor):
            grad = distribute_tensor(grad, mesh, param.placements, src_data_rank=None)
        param.grad = grad.roll(dist.get_rank()) if mode == "local" else grad
    if method == "dion":
        optimizer = dion_muon(DEFAULT_COEFFICIENTS, params, mesh if mode == "fsdp" else group)
    elif method == "muon-optimizer":
        from muon import Muon

        optimizer = Muon(params, **HYPERPARAMETERS)
    elif mode in ("ddp", "local"):
        gradients = "averaged" if mode == "ddp" else mode
        optimizer = getattr(optim, method)(params, process_group=group, gradients=gradients)
    else:
        optimizer = getattr(optim, method)(params)
    optimizer.step()
    return optimizer


def peer_entries(args: argparse.Namespace) -> list[tuple[str, str]]:
    entries = [(peer, mode) for peer in args.peers for mode in PEERS[peer] if mode in args.modes]
    uneven = any(n % dist.get_world_size() for n in Counter(workload(args.workload, CPU)).values())
    if uneven and ("muon-optimizer", "ddp") in entries:
        entries.remove(("muon-optimizer", "ddp"))
        if dist.get_rank() == 0:  # it gathers one matrix from each rank at once
            say("muon-optimizer is left out: on gloo, the ranks must divide each shape's count.")
    return entries


def seconds(step: Callable[[], object]) -> float:
    """The slowest rank's time."""
    dist.barrier()
    start = time.perf_counter()
    step()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def time_steps(args: argparse.Namespace) -> None:
    rows = []
    for method in args.methods:
        entries = [(method, mode) for mode in args.modes]
        entries += peer_entries(args) if method == "Muon" else []
        steps = [build(args.workload, *entry, dist.group.WORLD).step for entry in entries]
        rounds = [list(map(seconds, steps)) for _ in range(args.rounds)]
        times = list(zip(*rounds, strict=True))
        for entry, own in zip(entries, times, strict=True):
            gain = compared(times[0], own)
            spread = "{:.2f}-{:.2f}".format(*gain["spread"])
            rows.append(
                [*entry, f"{1e3 * statistics.median(own):.1f}", f"{gain['ratio']:.2f}", spread]
            )
    if dist.get_rank() == 0:
        title = f"{args.workload} on {dist.get_world_size()} ranks"
        show_table(title, ["method", "mode", "ms", "speed-up", "spread"], rows, (0, 1))


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(
        next(line for line in lines if line.strip().startswith("lo:")).split(":")[1].split()[8]
    )


def bytes_a_rank(step: Callable[[], object], group: Any) -> float:
    """What the interface carries during `step`, with TCP's headers and two barriers, per rank."""
    dist.barrier(group)
    before = loopback_bytes()
    dist.barrier(group)
    step()
    dist.barrier(group)
    return (loopback_bytes() - before) / group.size()


def count_bytes(args: argparse.Namespace) -> None:
    for ranks in args.ranks or [dist.get_world_size()]:
        group = dist.new_group(list(range(ranks)))
        if dist.get_rank() < ranks:
            model = nn.parallel.DistributedDataParallel(Weights(args.workload), process_group=group)
            all_reduce = bytes_a_rank(partial(torch.Tensor.backward, model()), group)
            rows = [["DDP's all-reduce", f"{all_reduce / 1e6:.3f}", "", "", "1.0"]]
            del model
            for method in args.methods:
                optimizer = build(args.workload, method, "local", group)
                sent = [0] * ranks
                dist.all_gather_object(sent, optimizer.traffic.sent, group)
                wire = bytes_a_rank(optimizer.step, group)
                sizes = [f"{size / 1e6:.3f}" for size in (wire, statistics.mean(sent), max(sent))]
                rows.append([method, *sizes, f"{all_reduce / wire:.1f}"])
            if dist.get_rank() == 0:
                title = f"{args.workload} on {ranks} ranks: MB that a rank sends in a step"
                headers = ["", "interface", "traffic", "busiest rank's", "times fewer"]
                show_table(title, headers, rows)
        dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["time", "bytes"])
    parser.add_argument("--workload", default="gpt2")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=[*METHODS, "NorMuon"])
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES, help="for time")
    parser.add_argument(
        "--peers",
        nargs="*",
        default=list(filter(installed_version, PEERS)),
        choices=list(PEERS),
        help="for time, beside Muon (default: those that are installed)",
    )
    parser.add_argument("--rounds", type=int, default=9, help="for time")
    parser.add_argument("--ranks", nargs="+", type=int, help="for bytes: sizes of subgroups")
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    (time_steps if args.what == "time" else count_bytes)(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
