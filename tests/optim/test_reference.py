import muon
import pytest
import torch

from rgkernels.optim import Muon, reference
from tests.accuracy import assert_contract, relative_error
from tests.optim.stepping import (
    assert_same,
    parameters,
    params_of,
    resumed,
    run,
    snapshot,
)

MATRICES = [(16, 24), (32, 8), (3, 20, 8), (2, 2, 2, 12, 6), (24, 16)]
CLASSES = ["SingleDeviceMuon", "Muon", "SingleDeviceMuonWithAuxAdam", "MuonWithAuxAdam"]


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    """The package's distributed classes need a process group, of which one rank asks little."""
    monkeypatch.setattr(muon, "dist", OneRank)


class OneRank:
    get_world_size = staticmethod(lambda: 1)
    get_rank = staticmethod(lambda: 0)
    all_gather = staticmethod(lambda gathered, own: None)


def build(module, name):
    matrices = parameters(*MATRICES)
    if "Aux" not in name:
        return getattr(module, name)(matrices, weight_decay=0.01)
    others = {"params": parameters((7,), (5, 3)), "use_muon": False}
    return getattr(module, name)([others, {"params": matrices, "use_muon": True}])


def assert_follows(ours, theirs, seeds):
    start = snapshot(theirs)
    ends = (snapshot(run(each, seeds)) for each in (ours, theirs))
    for origin, mine, other in zip(start, *ends, strict=True):
        error = relative_error(*(end.pop("param") - origin["param"] for end in (mine, other)))
        assert error < (1e-3 if "exp_avg" in other else 0.05)  # the package iterates in bfloat16
        assert float(mine.pop("step", 0)) == other.pop("step", 0)
        torch.testing.assert_close(mine, other)


@pytest.mark.parametrize("name", CLASSES)
def test_it_follows_the_package(name):
    ours, theirs = build(reference, name), build(muon, name)
    assert [p.shape for p in params_of(ours)] == [p.shape for p in params_of(theirs)]
    for mine, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert all(mine[key] == other[key] for key in other.keys() - {"params"})
    assert_follows(ours, theirs, range(3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CLASSES)
def test_it_loads_the_packages_checkpoints(name):
    theirs = run(build(muon, name), [0, 1])
    assert_follows(resumed(build(reference, name), theirs), theirs, [2, 3])


def test_one_ranks_share_of_a_checkpoint_warns():
    checkpoint = run(build(muon, "Muon"), [0]).state_dict()
    del checkpoint["state"][1], checkpoint["state"][3]
    with pytest.warns(UserWarning, match="no state for 2 of 5"):
        build(reference, "Muon").load_state_dict(checkpoint)


@pytest.mark.parametrize("shape", [(32, 2, 3, 3), (8, 4, 4, 1)])
def test_a_kernel_is_flattened_but_scaled_by_its_last_two_sizes(shape):
    (kernel,) = parameters(shape)
    start = kernel.detach().clone()
    run(reference.SingleDeviceMuon([kernel], lr=1.0), [0])
    update = muon.muon_update(kernel.grad, torch.zeros(shape))
    assert relative_error(start - kernel, update.reshape(shape)) < 0.05


def test_a_missing_gradient_counts_as_zero():
    missing, zero = (run(build(reference, "MuonWithAuxAdam"), [0]) for _ in range(2))
    missing.zero_grad()
    zero.zero_grad(set_to_none=False)
    missing.step()
    zero.step()
    assert_same(snapshot(missing), snapshot(zero))


def test_group_keys_are_honoured():
    ours, plain = (
        run(build([{"params": parameters((8, 4, 3)), "batch_dims": 0}], 0.02, 0.0), [0])
        for build in (reference.SingleDeviceMuon, Muon)
    )
    assert_same(snapshot(ours), snapshot(plain))


def test_names_are_sorted_with_their_parameters():
    optimizer = reference.Muon(list(zip("ab", parameters((2, 2), (3, 3)), strict=True)))
    assert optimizer.param_groups[0]["param_names"] == ["b", "a"]


def test_a_group_must_say_whether_it_uses_muon():
    with pytest.raises(ValueError, match="needs use_muon"):
        reference.MuonWithAuxAdam([{"params": parameters((2, 2))}])


def test_zeropower_is_polar_in_bfloat16():
    stack = torch.randn(2, 24, 16)
    result = reference.zeropower_via_newtonschulz5(stack, 5)
    assert result.dtype == muon.zeropower_via_newtonschulz5(stack, 5).dtype
    assert_contract(result[1], stack[1])
