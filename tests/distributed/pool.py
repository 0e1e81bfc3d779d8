"""Real processes on gloo over loopback. One pool serves every test, through subgroups."""

import multiprocessing
import os
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

# Ranks fork from a server that has imported these once, and has started no threads.
_PRELOADED = [
    "rgkernels.optim",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.tensor.parallel",
    "pytest",
]


class Pool:
    """`size` ranks, which run functions that they can import."""

    def __init__(self, size, folder, timeout=60):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.pipes, self.processes, self.timeout = [], [], timeout
        for rank in range(size):
            mine, theirs = context.Pipe()
            arguments = (rank, size, f"file://{folder}/store", timeout, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(mine)
            theirs.close()

    def start(self, ranks, function, *args):
        """Calls function(group, *args) on the first `ranks` ranks."""
        for pipe in self.pipes[:ranks]:
            pipe.send((ranks, function, args))

    def run(self, ranks, function, *args):
        """`start`, and return each rank's result."""
        self.start(ranks, function, *args)
        answers = [self._answer(pipe) for pipe in self.pipes[:ranks]]
        failures = [f"rank {j}: {text}" for j, (text, _) in enumerate(answers) if text]
        if failures:
            self.close()  # its collectives may be out of step
            raise AssertionError("\n".join(failures))
        return [result for _, result in answers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []

    def _answer(self, pipe):
        if not pipe.poll(2 * self.timeout + 60):
            return "no answer", None
        try:
            return pipe.recv()
        except EOFError:
            return "died", None


def _serve(rank, size, store, timeout, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("error", module="rgkernels")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=timeout)
    dist.init_process_group("gloo", store, timeout, size, rank)
    groups = {n: dist.new_group(range(n), timeout) for n in range(1, size)}
    groups[size] = dist.group.WORLD
    while True:
        ranks, function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(groups[ranks], *args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
            return  # which closes its connections, so that the others do not wait
