import copy

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from rgkernels.optim import (
    EF21MuonSign,
    EF21MuonUSign,
    EF21SignMuon,
    Muon,
    NorMuon,
    SignMuon,
    param_groups,
)
from tests.accuracy import relative_error
from tests.optim.stepping import (
    assert_same,
    every_method,
    mixed,
    parameters,
    params_of,
    resumed,
    run,
    snapshot,
    through_a_file,
)

SHAPES = [(16, 24), (32, 8)]


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_resume_equals_the_uninterrupted_run(method, dtype, device):
    saved = run(mixed(method, dtype, device, seed=5, ns_coefficients="polar_express"), [0, 1])
    fresh = resumed(mixed(method, dtype, device, lr=1.0), saved)
    assert saved.state_dict().keys() == {"state", "param_groups"}
    assert_same(snapshot(fresh), snapshot(saved))
    assert_same(snapshot(run(fresh, [2, 3])), snapshot(run(saved, [2, 3])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("first", "second"), [(torch.optim.Muon, Muon), (Muon, torch.optim.Muon)])
def test_checkpoints_pass_to_and_from_torchs_muon(first, second, dtype):
    options = {"lr": 0.5, "momentum": 0.8, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    saved = run(first(parameters(*SHAPES, dtype=dtype), **options), [0, 1])
    fresh = resumed(second(parameters(*SHAPES, dtype=dtype)), saved)
    assert fresh.param_groups[0].items() >= options.items()
    start = snapshot(saved)
    for mine, theirs in zip(snapshot(fresh), start, strict=True):
        assert_same(mine["momentum_buffer"], theirs["momentum_buffer"])
    ends = (snapshot(run(each, [2])) for each in (fresh, saved))
    for before, mine, theirs in zip(start, *ends, strict=True):
        origin = before["param"].double()  # torch's bfloat16 iteration sets the tolerance
        assert relative_error(mine["param"] - origin, theirs["param"] - origin) < 0.06


def test_keys_that_a_checkpoint_lacks_keep_their_groups_values():
    saved = run(torch.optim.Muon(parameters(*SHAPES)), [0])
    fresh = Muon([{"params": parameters(*SHAPES), "split": 2, "precision": "float32"}])
    assert resumed(fresh, saved).param_groups[0].items() >= {("split", 2), ("precision", "float32")}


def assert_refused(optimizer, checkpoint, message):
    before, groups = snapshot(run(optimizer, [7])), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        (EF21MuonSign, EF21MuonUSign, "exact_residual, which would be lost"),
        (EF21MuonUSign, EF21SignMuon, "grad_estimator, which would be lost"),
        (NorMuon, Muon, "second_momentum_buffer, which would be lost"),
        (torch.optim.RMSprop, Muon, "square_avg, which would be lost"),
        (torch.optim.AdamW, Muon, "trained by Adam"),
        (lambda params: torch.optim.SGD(params, momentum=0.9), Muon, "checkpoint of SGD"),
    ],
)
def test_state_that_would_be_lost_or_misread_is_refused(saver, loader, message):
    checkpoint = run(saver(parameters(*SHAPES)), [0]).state_dict()
    assert_refused(loader(parameters(*SHAPES), lr=0.5), checkpoint, message)


@pytest.mark.parametrize("loader", [SignMuon, EF21MuonSign, NorMuon])
def test_momentum_passes_to_another_method_with_a_warning(loader):
    saved = run(mixed(Muon), [0])
    with pytest.warns(UserWarning, match=f"checkpoint of Muon was loaded into {loader.__name__}"):
        fresh = resumed(mixed(loader), saved)
    assert_same(snapshot(fresh), snapshot(saved))
    assert run(fresh, [1]).state_dict()["param_groups"][0]["method"] == loader.__name__


@pytest.mark.parametrize("use_muon", [True, False])
def test_a_checkpoint_of_other_shapes_is_refused(use_muon):
    saved, fresh = (
        Muon([{"params": [("w", *parameters(shape))], "use_muon": use_muon}])
        for shape in ((4, 6), (6, 4))
    )
    assert_refused(fresh, run(saved, [0]).state_dict(), r"'w'.*has shape \(4, 6\), not \(6, 4\)")


def test_a_first_moment_without_a_second_is_refused():
    optimizer = Muon([{"params": parameters((4,)), "use_muon": False}])
    lion = {
        "state": {0: {"exp_avg": torch.ones(4)}},
        "param_groups": [{"params": [0], "lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0}],
    }
    assert_refused(optimizer, lion, "lacks its exp_avg_sq and step")


def test_a_checkpoint_of_other_groups_is_refused():
    named = list(zip("ab", parameters((4, 4), (4, 4)), strict=True))
    checkpoint = run(Muon(named), [0]).state_dict()
    assert_refused(Muon(named[:1]), checkpoint, "doesn't match the size")
    bare = [param for _, param in named]
    assert_refused(Muon([{"params": bare, "use_muon": False}]), checkpoint, "a matrix method")


def test_load_hooks_see_and_shape_the_state_in_its_own_dtype():
    saved, fresh, dtypes = run(mixed(Muon, torch.float16), [0]), mixed(Muon, torch.float16), []
    checkpoint = through_a_file(saved.state_dict())
    fresh.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    fresh.register_load_state_dict_post_hook(
        lambda o: dtypes.append(o.state[params_of(o)[0]]["momentum_buffer"].dtype)
    )
    fresh.load_state_dict({"inner": checkpoint})
    assert dtypes == [torch.float32]
    assert "param_groups" in checkpoint


def small_model(dtype):
    layers = nn.Embedding(7, 8), nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 3)
    return nn.Sequential(*layers).to(dtype)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@every_method
@pytest.mark.parametrize(("dtype", "flat"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_fresh_optimizer_resumes_through_distributed_checkpoint(method, dtype, flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model = small_model(dtype)
    groups = param_groups(model, options={"1.weight": {"split": (4, 8)}})
    saved = run(method(groups, lr=0.02), [0, 1])
    dcp.save(get_optimizer_state_dict(model, saved, options=options), checkpoint_id=tmp_path)

    twin = copy.deepcopy(model)
    twin.zero_grad()
    fresh = method(param_groups(twin, options={"1.weight": {"split": (4, 8)}}))
    template = get_optimizer_state_dict(twin, fresh, options=options)
    dcp.load(template, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, fresh, template, options=options)
    assert_same(snapshot(run(fresh, [2])), snapshot(run(saved, [2])))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saver", [torch.optim.Muon, EF21MuonSign])
def test_distributed_checkpoint_carries_over_another_optimizers_momentum(saver, tmp_path, recwarn):
    model = nn.Linear(8, 12, bias=False)
    saved = run(saver(model.parameters()), [0])
    dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=tmp_path)
    model.zero_grad()
    fresh = Muon(model.parameters())
    template = get_optimizer_state_dict(model, fresh)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=saver is torch.optim.Muon)
    dcp.load(template, checkpoint_id=tmp_path, planner=planner)
    set_optimizer_state_dict(model, fresh, template)
    assert_same(*(each.state[model.weight]["momentum_buffer"] for each in (fresh, saved)))
    warned = any("checkpoint of EF21MuonSign" in str(warning.message) for warning in recwarn)
    assert warned == (saver is EF21MuonSign)


def test_numpy_hyperparameters_are_saved_as_plain_numbers(tmp_path):
    groups = [
        {"params": [torch.zeros(4, 4)]},
        {"params": [torch.zeros(4)], "use_muon": False, "betas": (np.float32(0.5), 0.9)},
    ]
    optimizer = Muon(groups, ns_steps=np.int64(4))
    optimizer.param_groups[0]["lr"] = np.cos(1.0)  # as a schedule written with NumPy sets it
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    matrices, others = torch.load(tmp_path / "optimizer.pt", weights_only=True)["param_groups"]
    assert (matrices["lr"], matrices["ns_steps"], others["betas"]) == (np.cos(1.0), 4, (0.5, 0.9))
