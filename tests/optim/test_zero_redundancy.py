"""ZeroRedundancyOptimizer, which writes its keywords into every group, and saves groups itself."""

import copy

import pytest
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from rgkernels.optim import Muon, param_groups
from tests.optim.stepping import assert_same, params_of, run, through_a_file
from tests.optim.test_whole_model import network


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def by_hand(model, **adamw):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [{"params": matrices}, {"params": vectors, "use_muon": False, **adamw}]


def test_an_adamw_group_that_is_filled_with_the_methods_rate_is_refused():
    with pytest.raises(ValueError, match="AdamW's group 1 the method's rate"):
        ZeroRedundancyOptimizer(by_hand(network()), Muon, lr=0.02)


@pytest.mark.parametrize(
    ("adamw", "options"),
    [
        ({"lr": 1e-3}, {}),
        ({"lr": 0.02, "lr_ratio": 1}, {}),
        ({"lr": 0.02}, {"adjust_lr_fn": "match_rms_adamw"}),
    ],
)
def test_one_with_a_rate_of_its_own_takes_the_usual_step(adamw, options):
    sharded = ZeroRedundancyOptimizer(by_hand(network(), **adamw), Muon, lr=0.02, **options)
    plain = Muon(by_hand(network(), **adamw), lr=0.02, **options)
    assert_same(params_of(run(sharded, range(2))), params_of(run(plain, range(2))))


def test_its_checkpoint_holds_plain_values_and_resumes():
    def build(model):
        return ZeroRedundancyOptimizer(param_groups(model), Muon, lr=0.02)

    model = network()
    first = run(build(model), [0])
    first.consolidate_state_dict()
    second = build(copy.deepcopy(model))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(params_of(run(second, [1])), params_of(run(first, [1])))


def test_a_ranks_share_of_a_group_prints_without_the_whole_groups_names():
    hidden, *others = param_groups(network())
    share = Muon([hidden | {"params": hidden["params"][1:]}, *others])
    assert "in_proj_weight" not in repr(share)
