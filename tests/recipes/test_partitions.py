"""Which parameters each recipe gives to the method. The package's own routing has no say."""

from fnmatch import fnmatchcase

import pytest
import torch

from benchmarks.recipes.arms import build_optimizer
from benchmarks.recipes.catalog import RECIPES
from rgkernels.optim import METHODS
from tests.recipes.small import hollow_model

# For each group in order, the number of its tensors and patterns that their names match.
_MLP3 = {"hidden": (2, "fc?.weight"), "outer": (1, "head.weight"), "undecayed": (3, "*.bias")}
_CNN2 = {
    "hidden": (3, "body.[049].weight"),
    "outer": (1, "head.weight"),
    "undecayed": (10, "*.bias body.[15].weight body.10.weight"),
}
PARTITIONS = {
    ("mnist-mlp3", "mlp3"): _MLP3,
    ("mnist-trace-log", "mlp3"): _MLP3,
    ("cifar-vit", "vit"): {
        "hidden": (24, "*.qkv.weight *.out.weight *.up.weight *.down.weight"),
        "outer": (2, "patch_embedding.weight head.weight"),
        "undecayed": (54, "*.bias *norm.weight class_token positions"),
    },
    ("nanogpt", "nanogpt"): {
        "hidden": (6, "[qkv].weight out.weight up.weight down.weight"),
        "outer": (2, "*embedding.weight"),
        "undecayed": (3, "*norm.weight"),
    },
    ("nanochat", "d4"): {
        "hidden": (20, "*.[qkv].weight *.out.weight *.down.weight"),
        "mlp_inputs": (4, "*.up.weight"),
        "value_gates": (2, "*.value_gate.weight"),
        "head": (1, "head.weight"),
        "embedding": (1, "embedding.weight"),
        "value_embeddings": (2, "value_embeddings.*"),
        "stream_scales": (1, "stream_scales"),
        "input_scales": (1, "input_scales"),
        "smear_and_backout": (3, "smear smear_gate.weight backout"),
    },
    ("cifar-resnet", "resnet18"): {
        "hidden": (20, "body.0.weight *.branch.[03].weight *.shortcut.0.weight"),
        "outer": (1, "head.weight"),
        "undecayed": (41, "*.bias body.1.weight *.branch.[14].weight *.shortcut.1.weight"),
    },
    ("cifar-resnet", "resnet9"): {
        "hidden": (8, "body.[038].weight body.12.weight *.branch.[03].weight"),
        "outer": (1, "head.weight"),
        "undecayed": (17, "*.bias body.[149].weight body.13.weight *.branch.[14].weight"),
    },
    ("cifar-resnet", "cnn2"): _CNN2,
    ("federated", "cnn2"): _CNN2,
}
TO_THE_METHOD = ("hidden", "mlp_inputs", "value_gates")


@pytest.mark.parametrize(("recipe", "model_name"), PARTITIONS)
def test_every_arm_has_the_recipes_partition(recipe, model_name, one_client):
    partition = PARTITIONS[recipe, model_name]
    model = hollow_model(recipe, model=model_name).to_empty(device=torch.device("cpu"))
    names = {param: name for name, param in model.named_parameters()}
    for run in RECIPES[recipe].runs(seeds=[0], model=model_name):
        groups = build_optimizer(run, model).param_groups
        assert [group["role"] for group in groups] == list(partition)
        assert sum(len(group["params"]) for group in groups) == len(names)
        for group, (count, patterns) in zip(groups, partition.values(), strict=True):
            assert len(group["params"]) == count
            for name in map(names.get, group["params"]):
                assert any(fnmatchcase(name, pattern) for pattern in patterns.split()), name
            if run.optimization.optimizer in METHODS:
                assert group["use_muon"] == (group["role"] in TO_THE_METHOD)
            if group["role"] == "undecayed":
                assert group["weight_decay"] == 0
