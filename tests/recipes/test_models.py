import pytest
import torch

from benchmarks.recipes.models.nanochat import Block, Nanochat
from benchmarks.recipes.models.transformers import NanoGPT
from benchmarks.recipes.nanochat import token_budget
from tests.recipes.small import hollow_model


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


def test_nanochats_windows_and_value_embeddings_are_where_the_recipe_has_them():
    d12, d4 = hollow_model("nanochat"), hollow_model("nanochat", model="d4")
    assert [block.window for block in d12.blocks] == [512, 512, 512, None] * 3
    assert [block.window for block in d4.blocks] == [None] * 4
    assert list(d12.value_embeddings) == ["1", "3", "5", "7", "9", "11"]


@pytest.mark.parametrize(("context", "window"), [(16, 128), (512, 128), (513, 256), (1280, 384)])
def test_nanochats_short_window_is_a_quarter_rounded_up_to_a_multiple_of_128(context, window):
    model = hollow_model("nanochat", model="d2", context=context)
    assert [block.window for block in model.blocks] == [window, None]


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
