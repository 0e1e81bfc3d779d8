"""Step times and network bytes of the distributed steps, on CPU ranks of one thread each.

    torchrun --nproc-per-node 2 benchmarks/ranks.py time
    unshare -rn sh -c 'ip link set lo up && torchrun --nproc-per-node 8 benchmarks/ranks.py bytes'

`bytes` reads Linux's counter of the loopback interface, hence a network namespace of its own.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from rgkernels import optim
from rgkernels.bench.workloads import workload
from rgkernels.cli.output import show_table

ONE_BIT = ["SignSGD", "SignMuon", "MuonUSign", "MuonSign", "EF21MuonSign"]
METHODS = ["Muon", *ONE_BIT, "EF21SignMuon", "EF21MuonUSign"]
MODES = ["alone", "ddp", "fsdp", "local"]


class Weights(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        shapes = workload(name, torch.device("cpu"))
        self.weights = nn.ParameterList(torch.randn(shape) * 0.02 for shape in shapes)

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


def build(name: str, method: str, mode: str, group: Any) -> Any:
    """An optimizer that has taken one step, with gradients for the next."""
    torch.manual_seed(dist.get_rank() if mode == "local" else 0)
    model = Weights(name)
    options = {}
    if mode == "fsdp":
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    elif mode != "alone":
        options = {"process_group": group, "gradients": "averaged" if mode == "ddp" else mode}
    for param in model.parameters():
        param.grad = torch.empty_like(param)
        (param.grad.to_local() if isinstance(param, DTensor) else param.grad).normal_()
    optimizer = getattr(optim, method)(model.parameters(), **options)
    optimizer.step()
    return optimizer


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
        steps = [build(args.workload, method, m, dist.group.WORLD).step for m in args.modes]
        rounds = [list(map(seconds, steps)) for _ in range(args.rounds)]
        for number, mode in enumerate(args.modes):
            medians = [statistics.median(times[n] for times in rounds) for n in (0, number)]
            low, _, high = statistics.quantiles(times[0] / times[number] for times in rounds)
            gain = f"{medians[0] / medians[1]:.2f}"
            rows.append([method, mode, f"{1e3 * medians[1]:.1f}", gain, f"{low:.2f}-{high:.2f}"])
    if dist.get_rank() == 0:
        title = f"{args.workload} on {dist.get_world_size()} ranks"
        show_table(title, ["method", "mode", "ms", "speed-up", "quartiles"], rows, (0, 1))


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
