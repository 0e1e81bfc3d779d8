"""A script that ends right after its last step exits cleanly."""

import os
import subprocess
import sys

import pytest

# Each pair of ranks forks from one import of torch. Gloo's threads are made to lag behind the main
# one, which keeps the GIL until the shutdown: without a pause at the exit, most ranks then abort.
SCRIPT = """
import gc, os, sys, time
from pathlib import Path
import torch, torch._dynamo, torch.distributed as dist
from rgkernels.optim import SignMuon

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

def run(rank, store):
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpus[rank % len(cpus)]])
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    weight = torch.nn.Parameter(torch.zeros(64, 64))
    weight.grad = torch.randn(64, 64)
    optimizer = SignMuon([weight], process_group=dist.group.WORLD, gradients="local")
    for task in Path("/proc/self/task").iterdir():
        if "runloop" in (task / "comm").read_text():
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(5)
    optimizer.step()
    end = time.process_time() + 0.03
    while time.process_time() < end:
        pass
    garbage = [Slow()]
    garbage.append(garbage)
    sys.exit()

gc.freeze()
gc.set_threshold(10**9)
for pair in range(4):
    pids = [os.fork() or run(rank, f"{sys.argv[1]}/{pair}") for rank in range(2)]
    print(*(os.waitpid(pid, 0)[1] for pid in pids), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_gloos_threads_do_not_abort_the_shutdown(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path.as_uri()],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.split() == ["0"] * 8, done.stderr
