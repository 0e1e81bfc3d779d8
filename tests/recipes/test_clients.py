import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

from benchmarks.recipes.campaign import run_all
from benchmarks.recipes.clients import run_clients
from benchmarks.recipes.config import RecipeError
from tests.recipes.small import small_runs

pytestmark = pytest.mark.slow


def fail_while_the_other_waits(how, device):
    dist.barrier()
    if dist.get_rank() == 0:
        dist.barrier()
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        raise OSError("No space left on device")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "Client 1 failed: OSError: No space left on device"),
        ("killed", "Client 1 ended with SIGKILL."),
    ],
)
def test_the_first_failure_is_reported_and_not_the_lost_connections(how, message, capfd):
    with pytest.raises(RecipeError) as raised:
        run_clients(partial(fail_while_the_other_waits, how), 2, torch.device("cpu"))
    assert str(raised.value) == message
    assert "Traceback" not in capfd.readouterr().err


def test_a_mistake_that_only_the_clients_find_gets_a_message(machine):
    runs = small_runs("federated", ["SignMuon"], clients=2, train_size=1)
    with pytest.raises(RecipeError, match=r"^Client . failed: 1 training images leave one of 2"):
        run_all(runs, machine)
