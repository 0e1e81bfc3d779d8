"""`create_optimizer_v2`, with timm's layer decay and schedulers."""

import copy

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2, list_optimizers
from timm.scheduler import create_scheduler_v2

from rgkernels.optim import METHODS, param_groups, register_timm
from tests.optim.stepping import assert_same, params_of, resumed, run, snapshot


@pytest.fixture(autouse=True)
def _registered():
    register_timm()


def vit():
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 2, "num_classes": 5}
    return timm.create_model("vit_tiny_patch16_224", **sizes)


def by_name(groups, model):
    homes = {param: group for group in groups for param in group["params"]}
    return {name: homes[param] for name, param in model.named_parameters()}


def test_every_method_is_registered():
    assert {f"rg{name.lower()}" for name in METHODS} <= set(list_optimizers())
    optimizer = create_optimizer_v2(vit(), "rgnormuon", beta2=0.5)
    assert (type(optimizer), optimizer.defaults["beta2"]) == (METHODS["NorMuon"], 0.5)


@pytest.mark.parametrize("layer_decay", [None, 0.5])
@pytest.mark.parametrize(
    "make", [vit, lambda: timm.create_model("test_convnext")], ids=["vit", "convnext"]
)
def test_the_model_gives_the_routes_and_timm_the_rest(make, layer_decay):
    model = make()
    options = {"lr": 1e-3, "weight_decay": 0.05, "betas": (0.8, 0.9), "eps": 1e-6}
    ours, adamw = (
        create_optimizer_v2(model, name, layer_decay=layer_decay, foreach=True, **options)
        for name in ("rgmuon", "adamw")
    )
    assert len({group["name"] for group in ours.param_groups}) == len(ours.param_groups)
    routes, timms = by_name(param_groups(model), model), by_name(adamw.param_groups, model)
    for name, group in by_name(ours.param_groups, model).items():
        assert group["use_muon"] == routes[name]["use_muon"], name
        keys = ["lr", "lr_scale", "weight_decay", *["betas", "eps"] * (not group["use_muon"])]
        assert list(map(group.get, keys)) == list(map(timms[name].get, keys)), name
        assert group.get("lr_ratio", 1) == 1


def test_the_fallback_list_goes_to_adamw():
    model = vit()
    optimizer = create_optimizer_v2(model, "rgmuon", fallback_list=["*.fc1.*"], exclude="*.qkv.*")
    groups = by_name(optimizer.param_groups, model)
    assert [name for name, group in groups.items() if group["use_muon"]] == [
        f"blocks.{block}.{layer}.weight" for block in "01" for layer in ("attn.proj", "mlp.fc2")
    ]


def test_bare_parameters_and_groups_of_ones_own_are_routed_too():
    model = vit()
    bare = create_optimizer_v2(model.parameters(), "rgmuon", lr=0.01, weight_decay=0.05)
    assert len(params_of(bare)) == len(list(model.parameters()))
    assert [group["weight_decay"] for group in bare.param_groups] == [0.05, 0.05, 0]

    def groups(model):
        return [{"params": model.blocks.parameters()}, {"params": model.head.weight, "lr": 0.1}]

    own = create_optimizer_v2(model, "rgmuon", lr=0.01, param_group_fn=groups)
    rates = [(group["use_muon"], group["lr"]) for group in own.param_groups]
    assert rates == [(True, 0.01), (False, 0.01), (False, 0.1)]


@pytest.mark.parametrize("sched", ["cosine", "tanh", "step", "multistep", "plateau", "poly"])
def test_each_scheduler_keeps_the_proportion_under_layer_decay_and_resumes(sched):
    def start(model, name, **options):
        optimizer = create_optimizer_v2(model, name, lr=0.02, layer_decay=0.5, **options)
        epochs = {"warmup_epochs": 1, "decay_epochs": 2, "decay_milestones": [3]}
        rates = {"min_lr": 0.002, "warmup_lr": 0.001, "patience_epochs": 0}
        return optimizer, create_scheduler_v2(optimizer, sched, 5, **epochs, **rates)[0]

    def advance(optimizer, scheduler, epochs):
        for epoch in epochs:
            run(optimizer, [epoch])
            scheduler.step(epoch + 1, 1.0)
        return optimizer

    model, twin = vit(), vit()
    first = start(model, "rgmuon", adjust_lr_fn="original", adamw_lr=1e-3)
    advance(*first, range(2))
    assert not any(map(torch.equal, model.parameters(), twin.parameters()))
    second = start(vit(), "rgmuon", adjust_lr_fn="original", adamw_lr=1e-3)
    resumed(second[0], first[0])
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    assert_same(snapshot(advance(*second, range(2, 5))), snapshot(advance(*first, range(2, 5))))

    timms = by_name(advance(*start(twin, "adamw"), range(5)).param_groups, twin)
    for name, group in by_name(first[0].param_groups, model).items():
        share = 1 if group["use_muon"] else 0.05
        assert group["lr"] * group.get("lr_ratio", 1) == pytest.approx(timms[name]["lr"] * share)
