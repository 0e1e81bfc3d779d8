import pytest
import torch

from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.models import build_model
from benchmarks.recipes.models.nanochat import Block, Nanochat
from benchmarks.recipes.models.transformers import NanoGPT
from benchmarks.recipes.nanochat import token_budget
from rgkernels.optim import param_groups


def hollow_model(recipe, **overrides):
    """The recipe's model for its published data, without memory behind it."""
    settings = RECIPES[recipe].settings(overrides)
    shapes = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
    with torch.device("meta"):
        return build_model(settings, shapes.get(settings.dataset, (settings.context,)))


@pytest.mark.parametrize(
    ("recipe", "model", "total", "embedding"),
    [
        ("mnist-mlp3", "mlp3", 669_706, 0),
        ("cifar-vit", "vit", 2_693_578, 0),
        ("nanogpt", "nanogpt", 6_662_656, 6_432_896),
        ("cifar-resnet", "cnn2", 764_706, 0),
        ("cifar-resnet", "resnet9", 6_573_130, 0),
        ("cifar-resnet", "resnet18", 11_173_962, 0),
    ],
)
def test_parameter_counts_are_the_published_ones(recipe, model, total, embedding):
    counts = hollow_model(recipe, model=model).parameter_counts()
    assert counts == {"total": total, "embedding": embedding}


@pytest.mark.parametrize("depth", [4, 5, 12])
def test_nanochats_budget_is_twelve_tokens_a_block_or_head_parameter(depth):
    model = hollow_model("nanochat", model=f"d{depth}")
    count = sum(param.numel() for param in (*model.blocks.parameters(), model.head.weight))
    assert token_budget(depth) == 12 * count
    assert depth != 12 or count == 110_100_912


@pytest.mark.parametrize(
    ("recipe", "hidden", "outer"),
    [
        ("mnist-mlp3", 2, ["head.weight"]),
        ("cifar-vit", 24, ["patch_embedding.weight", "head.weight"]),
        ("nanogpt", 6, ["embedding.weight", "position_embedding.weight"]),
        ("cifar-resnet", 20, ["head.weight"]),
        ("federated", 3, ["head.weight"]),
    ],
)
def test_hidden_matrices_go_to_the_method_and_only_matrices_decay(recipe, hidden, outer):
    roles = hollow_model(recipe).by_role()
    assert len(roles["hidden"]) == hidden
    assert list(roles["outer"]) == outer
    tables = {name for name, param in roles["undecayed"].items() if param.ndim > 1}
    assert tables == ({"class_token", "positions"} if recipe == "cifar-vit" else set())
    for arm in RECIPES[recipe].arms.values():
        assert arm.groups.keys() == roles.keys()
        assert arm.groups["undecayed"].options["weight_decay"] == 0
        on_adamw = {role for role, group in arm.groups.items() if "use_muon" in group.options}
        assert on_adamw == (set() if arm.optimizer in ("SGD", "AdamW") else {"outer", "undecayed"})


@pytest.mark.parametrize("recipe", ["mnist-mlp3", "cifar-vit"])
def test_routing_agrees_with_param_groups(recipe):
    model = hollow_model(recipe)
    groups = [group for group in param_groups(model) if group.get("use_muon", True)]
    theirs = torch.optim.SGD(groups).param_groups
    assert {name for group in theirs for name in group["param_names"]} == set(
        model.by_role()["hidden"]
    )


def test_nanochat_gives_normuon_the_blocks_and_nothing_else():
    model = hollow_model("nanochat")
    groups = RECIPES["nanochat"].runs()[0].optimization.groups
    assert model.by_role().keys() == groups.keys()
    for name, param in model.named_parameters():
        options = groups[model.role(name, param)].options
        assert options.get("use_muon", True) == name.startswith("blocks.")


def test_nanochats_windows_and_value_embeddings_are_where_the_recipe_has_them():
    d12, d4 = hollow_model("nanochat"), hollow_model("nanochat", model="d4")
    assert [block.window for block in d12.blocks] == [512, 512, 512, None] * 3
    assert [block.window for block in d4.blocks] == [None] * 4
    assert list(d12.value_embeddings) == ["1", "3", "5", "7", "9", "11"]


@pytest.mark.parametrize("build", [lambda: NanoGPT(20, 8), lambda: Nanochat(2, 20, 8)])
def test_language_models_do_not_see_ahead(build):
    model = build()
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.1)
    tokens = torch.arange(8).repeat(2, 1)
    tokens[1, 5] = 19
    before, after = model(tokens)
    torch.testing.assert_close(before[:5], after[:5])
    assert (before[5:] - after[5:]).abs().amax(1).min() > 1e-4


def test_a_window_hides_what_lies_further_back():
    block = Block(128, window=2, has_values=False)
    torch.nn.init.normal_(block.out.weight)
    x = torch.randn(1, 6, 128, requires_grad=True)
    block(x, None, torch.zeros(6, 1, 64))[0, 4].sum().backward()
    assert x.grad[0].any(1).tolist() == [False, False, True, True, True, False]
