"""The reference classes on the default process group."""

import pytest
import torch

from rgkernels.optim import reference
from tests.optim.stepping import assert_same, parameters, run, snapshot


def _train(group, shared, alone):
    def build(name):
        matrices = {"params": parameters((32, 8), (16, 24), (3, 12, 8)), "use_muon": True}
        others = {"params": parameters((7,)), "use_muon": False}
        return run(getattr(reference, name)([matrices, others][: 1 + ("Aux" in name)]), [0, 1])

    ours, single = build(shared), build(alone)
    assert ours.process_group is torch.distributed.group.WORLD
    assert single.process_group is None
    assert ours.traffic.received > 0
    torch.testing.assert_close(snapshot(ours), snapshot(single))
    return [entry["param"] for entry in snapshot(ours)]


@pytest.mark.parametrize("name", ["Muon", "MuonWithAuxAdam"])
def test_ranks_share_the_work_and_each_holds_all_of_the_result(on_ranks, name):
    first, *others = on_ranks(4, _train, name, f"SingleDevice{name}")
    assert_same(others, [first] * 3)
