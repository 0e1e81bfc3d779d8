"""Groups for part of a model, for parameters without their model, and from configuration files."""

import copy
import io

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rgkernels.optim import METHODS, Muon, param_groups
from rgkernels.optim.routing.options import GROUP_KEYS, check_keys
from rgkernels.optim.routing.router import Router
from tests.models.handwritten import Net, gpt, mlp, resnet


def by_name(groups):
    """{group's name: its parameters' names}."""
    return {group["name"]: group["param_names"] for group in groups}


def test_groups_have_distinct_names_that_say_what_sets_them_apart():
    options = {"*.qkv.weight": {"split": 3}, "*.0.fc1.weight": {"split": 2}, "emb.*": {"lr": 0.1}}
    groups = param_groups(gpt(50), options=options | {"last.weight": {"name": "head"}})
    assert [group["name"] for group in groups] == [
        *("hidden_split", "hidden", "hidden_split_2"),
        *("adamw_lr", "head", "adamw_vectors"),
    ]


def test_frozen_parameters_are_listed_and_train_once_unfrozen():
    model = mlp(8, 16, 16, 3).requires_grad_(False)
    model.codes = nn.Parameter(torch.zeros(4, 4, dtype=torch.uint8), requires_grad=False)
    optimizer = Muon(param_groups(model), lr=0.02)
    listed = [param for group in optimizer.param_groups for param in group["params"]]
    assert set(listed) == set(model.parameters()) - {model.codes}
    before = [param.requires_grad_().clone() for param in listed]
    model(torch.randn(5, 8)).square().sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, listed, before))


def test_a_part_of_a_model_keeps_the_routes_that_it_has_in_the_whole():
    model = gpt(50)
    router = Router(options={"*.qkv.weight": {"split": 3}, "emb.*": {"lr": 0.1}})
    part = [model.layers[2].qkv.weight, model.last.weight, model.layers[2].fc1.weight]
    assert by_name(router.model_groups(model, part, taken=["hidden"])) == {
        "hidden_split": ["layers.2.qkv.weight"],
        "hidden_2": ["layers.2.fc1.weight"],
        "adamw": ["last.weight"],
    }
    with pytest.raises(ValueError, match=r"shape \(2, 2\) is not one of Net's"):
        router.model_groups(model, [nn.Parameter(torch.zeros(2, 2))])


def test_checkpoint_wrappers_change_neither_routes_nor_names():
    model = gpt(50)
    expected = by_name(param_groups(model))
    model.layers[1], model.last = (
        checkpoint_wrapper(model.layers[1]),
        checkpoint_wrapper(model.last),
    )
    assert by_name(param_groups(model)) == expected


@pytest.mark.parametrize("build", [gpt, resnet])
def test_named_parameters_are_routed_as_their_model_is(build):
    model = build(50)
    router = Router(exclude=["*.1.*1.weight"])
    groups = router.shape_groups(model.named_parameters())
    assert by_name(groups) == by_name(router.model_groups(model))


def test_bare_parameters_are_routed_by_shape_and_get_no_names():
    shapes = [(10, 64), (64,), (8, 3, 3, 3), (8, 8, 5), (1, 50, 64), (8, 48, 16), (1, 1, 64)]
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    groups = Router(adamw_weight_decay=0.1).shape_groups(iter(params))
    assert {group["name"]: [p.shape for p in group["params"]] for group in groups} == {
        "hidden": [(10, 64), (8, 3, 3, 3)],
        "hidden_conv1d": [(8, 8, 5)],
        "adamw": [(1, 50, 64), (8, 48, 16)],
        "adamw_vectors": [(64,), (1, 1, 64)],
    }
    assert not any("param_names" in group for group in groups)


def test_what_bare_parameters_cannot_answer_is_an_error():
    model = mlp(4, 4, 2)
    with pytest.raises(ValueError, match="named_parameters"):
        Router(exclude=["2.*"]).shape_groups(model.parameters())
    with pytest.raises(ValueError, match="pass the model itself"):
        Router(split_heads=True).shape_groups(model.named_parameters())
    with pytest.raises(ValueError, match="every parameter has a name, or none"):
        Router().shape_groups([model[0].weight, ("bias", model[0].bias)])
    with pytest.raises(TypeError, match="not a Linear"):
        Router().shape_groups(model)
    later = Router(exclude=["other.*"]).shape_groups(model[0].named_parameters(), whole=False)
    assert sum(len(group["params"]) for group in later) == 2


def test_a_layout_sends_an_unknown_tensor_to_the_method():
    model = Net(grid=torch.zeros(8, 2, 32, 16))
    (group,) = param_groups(model, options={"grid": {"batch_dims": 2}})
    assert (group["use_muon"], group["batch_dims"]) == (True, 2)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("splt", "split"),
        ("splits", "split"),
        ("spilt", "split"),
        ("use_moun", "use_muon"),
        ("weight-decay", "weight_decay"),
        ("transpose", "transposed"),
        ("LR", "lr"),
    ],
)
def test_a_key_one_slip_from_a_known_one_is_an_error_that_names_it(typed, meant):
    with pytest.raises(ValueError, match=f"'{typed}' is not a group key. Did you mean '{meant}'"):
        param_groups(gpt(50), options={"*.qkv.weight": {typed: 3}})


def test_the_keys_of_schedulers_trainers_and_new_methods_are_no_slips():
    keys = ["initial_lr", "max_lr", "min_lr", "lr_scale", "base_momentum", "name", "names", "id"]
    (group, *_) = param_groups(gpt(50), options={"*": dict.fromkeys(keys, "mine")})
    assert {group[key] for key in keys} == {"mine"}
    check_keys(["beta1"], also_known=["beta1"])
    with pytest.raises(ValueError, match="'damping'"):
        check_keys(["dampng"], also_known=["damping"])


def test_every_key_of_every_method_is_known():
    methods = METHODS.values() if isinstance(METHODS, dict) else METHODS
    keys = {key for method in methods for key in method([torch.zeros(2, 2)]).defaults}
    assert keys <= set(GROUP_KEYS)


def test_any_sequence_or_mapping_is_stored_as_a_plain_one():
    config = OmegaConf.create(
        {
            "adamw_betas": [0.8, 0.9],
            "exclude": ["*.fc2.weight"],
            "options": {"*.qkv.weight": {"split": [32, 64], "notes": {"sizes": [[1], [2]]}}},
        }
    )
    groups = param_groups(gpt(50), **config, adamw_lr=np.float64(0.5))
    assert groups[0]["split"] == (32, 64)
    assert groups[0]["notes"] == {"sizes": ((1,), (2,))}
    assert groups[-1]["betas"] == (0.8, 0.9)
    assert "layers.0.fc2.weight" in by_name(groups)["adamw"]
    torch.save(Muon(groups).state_dict(), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()))["param_groups"][-1]["lr"] == 0.5


def test_groups_share_no_tensor_rate():
    rate = torch.tensor(0.5)
    groups = copy.deepcopy(Router(adamw_lr=rate)).model_groups(gpt(50))
    groups[-1]["lr"].zero_()
    assert groups[-2]["lr"] == 0.5


@pytest.mark.parametrize(
    "arguments", [{"options": {"split": 3}}, {"options": ["*"]}, {"exclude": [nn.ReLU()]}]
)
def test_patterns_of_the_wrong_form_say_what_is_expected(arguments):
    with pytest.raises(TypeError, match="patterns of names"):
        param_groups(gpt(50), **arguments)
