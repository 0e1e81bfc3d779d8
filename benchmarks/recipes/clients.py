"""The processes of a federated campaign. They talk over the loopback interface only."""

import logging
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.recipes.config import RecipeError

Work = Callable[[torch.device], None]


def run_clients(work: Work, count: int, device: torch.device) -> None:
    """Call `work` in `count` processes of one group. If any fails, raise what went wrong first."""
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # a line a client
    failures = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (work, count, device, Path(folder, "store"), failures)
        try:
            torch.multiprocessing.spawn(_client, arguments, count)
        except torch.multiprocessing.ProcessExitedException as ended:
            if not (ended.signal_name or failures.empty()):
                raise RecipeError(failures.get()) from None
            how = ended.signal_name or f"exit code {ended.exit_code}"
            raise RecipeError(f"Client {ended.error_index} ended with {how}.") from None


def _client(
    rank: int, work: Work, count: int, device: torch.device, store: Path, failures: SimpleQueue
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        work(_join(rank, count, device, store))
    except Exception as error:
        # The others fail in turn, but only once this one has closed its connections.
        kind = "" if isinstance(error, RecipeError) else f"{type(error).__name__}: "
        failures.put(f"Client {rank} failed: {kind}{error}")
        sys.exit(1)
    dist.destroy_process_group()


def _join(rank: int, count: int, device: torch.device, store: Path) -> torch.device:
    """Join the other clients, and return this one's device."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    if device.type == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    timeout = timedelta(hours=1)  # the others wait while client 0 evaluates
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store.as_uri(), timeout, count, rank)
    return device


def _exit_with_parent() -> None:
    """The parent holds the locks, so a client that outlived it could write beside a resumed run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
