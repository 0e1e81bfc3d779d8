"""`Muon(model)`: one rate, any scheduler, unfreezing, and what it says when nothing trains."""

import copy
import pickle

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from rgkernels.optim import Muon, param_groups
from tests.optim.stepping import assert_same, every_method, params_of, run, snapshot, through_a_file


def network(blocks=2):
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0) for _ in range(blocks))
    return nn.Sequential(nn.Embedding(11, 8), nn.Sequential(*layers), nn.Linear(8, 5))


def backward(model):
    model.zero_grad()
    model(torch.arange(11)).square().sum().backward()


def rates(optimizer):
    return [float(group["lr"]) * group.get("lr_ratio", 1) for group in optimizer.param_groups]


@every_method
def test_a_model_takes_the_step_of_its_groups(method):
    direct, grouped = method(network(), lr=0.02), method(param_groups(network()), lr=0.02)
    assert [group["lr"] for group in direct.param_groups] == [0.02] * 3
    assert len({group["name"] for group in direct.param_groups}) == 3
    assert_same(snapshot(run(direct, range(2))), snapshot(run(grouped, range(2))))


@pytest.mark.parametrize(
    ("options", "adamw"),
    [({}, 3e-4), ({"adjust_lr_fn": "match_rms_adamw"}, 0.02), ({"adamw_lr": 1e-3}, 1e-3)],
)
def test_adamws_rate(options, adamw):
    assert rates(Muon(network(), lr=0.02, **options)) == pytest.approx([0.02, adamw, adamw])


def test_bare_parameters_are_routed_by_shape_only_when_asked():
    model = network()
    with pytest.raises(ValueError, match=r"Muon\(model, lr=0.02\).*adamw_lr=3e-4"):
        Muon(model.parameters())
    with pytest.raises(ValueError, match="adamw_weight_decay acts on routes"):
        Muon([model[2].weight], adamw_weight_decay=0.1)
    bare, named = (Muon(p, adamw_lr=3e-4) for p in (model.parameters(), model.named_parameters()))
    assert {p.ndim for p in bare.param_groups[0]["params"]} == {2}
    assert len(params_of(bare)) == len(params_of(named)) == len(list(model.parameters()))
    assert "2.weight" not in named.param_groups[0]["param_names"]


def test_a_parameter_list_is_still_its_parameters():
    optimizer = Muon(nn.ParameterList([torch.ones(3, 4), torch.ones(2, 3)]))
    assert [group["use_muon"] for group in optimizer.param_groups] == [True]


SCHEDULERS = {
    "LambdaLR": lambda o: lrs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lrs.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lrs.StepLR(o, 2),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [1, 4]),
    "ConstantLR": lambda o: lrs.ConstantLR(o, total_iters=3),
    "LinearLR": lambda o: lrs.LinearLR(o),
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o: lrs.PolynomialLR(o, 9),
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, 5, eta_min=2e-3),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 3, eta_min=2e-3),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 0.002, 0.02, step_size_up=2),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, 0.02, total_steps=8),
    "ReduceLROnPlateau": lambda o: lrs.ReduceLROnPlateau(o, patience=0, min_lr=1e-3),
    "SequentialLR": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 1)], [3]),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 3)], o),
    "SWALR": lambda o: SWALR(o, 0.005, anneal_epochs=3),
}


def test_every_scheduler_of_torch_is_tried():
    assert set(lrs.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("make", [float, torch.tensor])
def test_adamw_steps_in_proportion_under_every_scheduler_and_resumes(name, make):
    def start():
        model = network(1).double()
        optimizer = Muon(model, lr=make(0.02), adamw_lr=1e-3)
        return model, optimizer, SCHEDULERS[name](optimizer)

    def advance(model, optimizer, scheduler):
        bias, lr = model[2].bias.detach().clone(), float(optimizer.param_groups[0]["lr"])
        for param in model.parameters():
            param.grad = torch.ones_like(param)  # so that AdamW moves each entry by its rate
        optimizer.step()
        scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        torch.testing.assert_close(bias - model[2].bias, torch.full_like(bias, lr / 20))
        return lr

    first, second = start(), start()
    seen = {advance(*first) for _ in range(3)}
    for new, old in zip(second, first, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    seen |= {advance(*parts) for _ in range(3) for parts in (first, second)}
    assert len(seen) > 1
    assert_same(snapshot(second[1]), snapshot(first[1]))


def test_rates_that_were_built_apart_and_then_merged_raise_before_they_do_harm():
    optimizer = Muon(param_groups(network()), lr=0.02)
    for lr in (1e-4, 2e-4):
        for group in optimizer.param_groups:
            group["lr"] = lr
        run(optimizer, [0])
    lrs.OneCycleLR(optimizer, 0.02, total_steps=10)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"Muon\(model, lr=0.02\).*a rate for each group"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_rates_that_were_built_equal_or_meet_later_are_the_users_own():
    equal = run(Muon(param_groups(network(), adamw_lr=0.02), lr=0.02), [0])
    meeting = run(Muon(param_groups(network()), lr=0.02), [0])
    for group in meeting.param_groups:
        group["lr"] = 0.01
    loaded = Muon(param_groups(network()), lr=0.02)
    loaded.load_state_dict(equal.state_dict())
    for optimizer in (meeting, loaded):
        assert run(optimizer, [1]).state[params_of(optimizer)[-1]]["step"] == 2


def test_unfreezing_needs_no_call():
    model = network()
    model[1].requires_grad_(False)
    optimizer = Muon(model, lr=0.02)
    backward(model)
    optimizer.step()
    assert len(optimizer.state) == len(optimizer.state_dict()["state"]) == 3
    before = copy.deepcopy(model.requires_grad_())
    backward(model)
    optimizer.step()
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("listing", ["parameters", "named_parameters"])
def test_an_added_group_is_routed_and_takes_over_what_has_not_stepped(listing):
    model = network()
    model[1].requires_grad_(False)
    optimizer = Muon(model, lr=0.02)
    backward(model)
    optimizer.step()
    with pytest.raises(ValueError, match="have not stepped"):
        optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.add_param_group(
        {"params": getattr(model[1].requires_grad_(), listing)(), "lr": 0.002}
    )
    assert sorted(map(id, params_of(optimizer))) == sorted(map(id, model.parameters()))
    assert rates(optimizer)[-2:] == pytest.approx([0.002, 3e-5])
    assert len({group["name"] for group in optimizer.param_groups}) == 5

    twin = copy.deepcopy(model)
    resumed = Muon(twin)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(snapshot(run(resumed, [1])), snapshot(run(optimizer, [1])))


def test_bare_parameters_that_groups_list_keep_their_routes_when_they_are_taken_over():
    model = network()
    model[1].requires_grad_(False)
    options = {"*.in_proj_weight": {"split": 3}}
    optimizer = Muon(param_groups(model, options=options), lr=0.02)
    optimizer.add_param_group({"params": model[1].requires_grad_().parameters(), "lr": 0.002})
    assert rates(optimizer)[-3:] == pytest.approx([0.002, 0.002, 3e-5])
    assert [group.get("split") for group in optimizer.param_groups[-3:]] == [3, None, None]
    assert sorted(map(id, params_of(optimizer))) == sorted(map(id, model.parameters()))


def test_only_a_name_that_the_user_chose_is_saved():
    groups = param_groups(network())
    groups[0]["name"] = "hidden"
    saved = Muon(groups).state_dict()["param_groups"]
    assert [group["name"] for group in saved] == ["hidden", {}, {}]


def test_unnamed_parameters_can_join_named_groups():
    optimizer = Muon(param_groups(network()))
    extra = nn.Parameter(torch.zeros(4, 4))
    optimizer.add_param_group({"params": [extra]})
    run(optimizer, [0])
    assert extra.any()


def test_a_first_step_that_trains_nothing_says_so():
    model = network().requires_grad_(False)
    grouped, direct = Muon(param_groups(model)), Muon(model)
    model.append(nn.Linear(5, 5))
    with pytest.warns(UserWarning, match="no gradient"):
        direct.step()
    backward(model)
    with pytest.warns(UserWarning, match="no gradient"):
        grouped.step()
    with pytest.raises(RuntimeError, match=r"lacks, such as '3\.weight'"):
        direct.step()


def test_a_parameter_that_replaces_another_takes_over_its_state():
    kept, swapped = (run(Muon(network(), lr=0.02), [0]) for _ in range(2))
    for group in swapped.param_groups:
        group["params"] = [nn.Parameter(param.detach().clone()) for param in group["params"]]
    assert_same(snapshot(run(swapped, [1])), snapshot(run(kept, [1])))
    assert len(swapped.state_dict()["state"]) == len(params_of(swapped))


def test_config_containers_are_stored_as_plain_values():
    config = OmegaConf.create(
        {"betas": [0.8, 0.9], "options": {"*.in_proj_weight": {"split": [8, 16]}}}
    )
    model = network()
    by_hand = [
        {"params": [model[2].weight], "split": OmegaConf.create([2, 3])},
        {"params": [model[2].bias], "use_muon": False, "betas": config.betas},
    ]
    for optimizer in (Muon(model, adamw_betas=config.betas, options=config.options), Muon(by_hand)):
        groups = through_a_file(run(optimizer, [0]).state_dict())["param_groups"]
        assert groups[-1]["betas"] == (0.8, 0.9)
        assert {group.get("split") for group in groups} & {(8, 16), (2, 3)}


def test_copies_keep_routing():
    optimizer = run(Muon(network(), lr=0.02), [0])
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        twin.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
        assert rates(run(twin, [1]))[-1] == pytest.approx(3e-4)


def test_thirty_blocks_print_on_one_screen():
    optimizer = Muon(network(30), lr=0.02)
    text = repr(optimizer)
    assert len(text.splitlines()) <= 30
    assert max(map(len, text.splitlines())) <= 100
    assert "1.*.self_attn.in_proj_weight   (24, 8) x 30" in text
    tensors = [t for state in run(optimizer, [0]).state.values() for t in state.values()]
    assert f"{sum(t.nbytes for t in tensors):,} bytes of state; back end cpu on cpu" in text
