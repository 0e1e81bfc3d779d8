"""Real forward and backward passes under DDP, FSDP2 and the exchange."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from rgkernels import optim
from tests.distributed import models
from tests.distributed.models import slow

NAMES = ["Muon", "SignMuon", "EF21MuonSign", "NorMuon", "TraceLogRG"]


def final_loss(name, seed, mode="alone", group=None):
    """The held-out loss after 30 steps. The ranks divide the batches that one process would see."""
    torch.manual_seed(seed)
    model = net = nn.Sequential(
        nn.Linear(8, 22), nn.Tanh(), nn.Linear(22, 18), nn.Tanh(), nn.Linear(18, 2)
    )
    inputs = torch.randn(50, 24, 8)
    targets = (inputs[..., :2] + inputs[..., 2:4] * 0.5).tanh()
    options = {}
    if mode == "fsdp":
        fully_shard(model, mesh=models.mesh_of(group))
    elif mode == "ddp":
        net, options = (
            nn.parallel.DistributedDataParallel(model, process_group=group),
            {"process_group": group},
        )
    elif mode == "local":
        options = {"process_group": group, "gradients": "local"}
    method = getattr(optim, "Muon" if name == "TraceLogRG" else name)
    opt = method(optim.param_groups(model, adamw_lr=0.01), lr=0.02, **options)
    if name == "TraceLogRG":
        opt = optim.TraceLogRG(opt, model, watch_every_steps=None)
        opt.set_supports({"2": 6})
    mine = slice(None) if group is None else slice(group.rank(), None, group.size())
    for x, y in zip(inputs[:30], targets, strict=False):
        nn.functional.mse_loss(net(x[mine]), y[mine]).backward()
        opt.step()
        opt.zero_grad()
    with torch.no_grad():
        return (nn.functional.mse_loss(net(inputs[30:]), targets[30:]) / targets.var()).item()


def _final_loss(group, name, mode):
    return final_loss(name, 0, mode, group)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("Muon", 2),
        *(slow(name, n) for name in NAMES for n in (1, 2, 3, 4) if (name, n) != ("Muon", 2)),
    ],
)
def test_training_reaches_the_loss_of_one_process_within_the_spread_of_seeds(on_ranks, name, ranks):
    seeds = [final_loss(name, seed) for seed in range(3)]
    assert max(seeds) < 0.2
    for mode in "ddp", "fsdp":
        losses = on_ranks(ranks, _final_loss, name, mode)
        assert len(set(losses)) == 1
        assert abs(losses[0] - seeds[0]) < (max(seeds) - min(seeds)) / 2


@pytest.mark.parametrize("name", ["SignMuon", slow("EF21MuonSign"), slow("TraceLogRG")])
def test_a_model_learns_from_local_gradients(on_ranks, name):
    losses = on_ranks(3, _final_loss, name, "local")
    assert len(set(losses)) == 1
    assert losses[0] < 0.2
