from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

from rgkernels.optim import qk_clip
from tests.models.attention import GROUPED, HEADS, SIZES, WIDTH, transformer

BATCH = torch.arange(48).view(3, 16)


def separate(model):
    attention = model.layers[0].self_attn
    query, key = attention.q_proj, attention.k_proj
    return query.weight, key.weight, (query.bias, key.bias)


def fused(model):
    weight = model.layers[0].self_attn.qkv_proj.weight
    return weight[:WIDTH], weight[WIDTH : WIDTH + WIDTH // 2], None


def transposed(model):
    layer = model.h[0].attn.c_attn
    return *layer.weight.T.chunk(3)[:2], layer.bias.chunk(3)[:2]


def interleaved(model):
    layer = model.layers[0].attention.query_key_value
    weight, bias = layer.weight.view(HEADS, 3, -1, WIDTH), layer.bias.view(HEADS, 3, -1)
    return weight[:, 0], weight[:, 1], (bias[:, 0], bias[:, 1])


# Each model's settings, its query, key and biases, and how many query heads share a key.
MODELS = {
    "llama": (GROUPED, separate, 2),
    "qwen2": (GROUPED, separate, 2),
    "phi3": (GROUPED, fused, 2),
    "gpt2": (SIZES, transposed, 1),
    "gpt_neox": (SIZES, interleaved, 1),
}


def loud(model_type, dtype=torch.float32):
    """A model whose logits are in the hundreds, and to which its biases matter."""
    model = transformer(model_type, **MODELS[model_type][0])
    model.set_attn_implementation("sdpa")
    query, key, biases = MODELS[model_type][1](model)
    for tensor in (query, key, *(biases or ())):
        if tensor is not None:
            tensor.detach().normal_(std=1.0 if tensor.ndim > 1 else 3.0)
    return model.to(dtype)


def max_logits(model):
    """From what the model hands to `scaled_dot_product_attention`, so after RoPE."""
    real = functional.scaled_dot_product_attention
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=real) as spy:
        model(BATCH).last_hidden_state.sum().backward()  # which makes FSDP2 shard again
    query, key = (tensor.detach().double() for tensor in spy.call_args.args[:2])
    key = key.repeat_interleave(HEADS // key.shape[1], 1)
    return (query @ key.mT * spy.call_args.kwargs["scale"]).amax((0, 2, 3))


def clip(model, model_type, logits):
    """Clips between the second and the third highest key head, or between the only two."""
    _, parts, shared = MODELS[model_type]
    largest = logits.view(-1, shared).amax(1)
    threshold = largest.quantile(0.5).item()
    query, key, biases = parts(model)
    qk_clip(query, key, logits, threshold=threshold, biases=biases)
    return threshold, (largest > threshold).repeat_interleave(shared)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_type", MODELS)
def test_the_same_batch_then_peaks_at_the_threshold_and_other_heads_are_untouched(
    model_type, dtype
):
    model = loud(model_type, dtype)
    old = [param.detach().clone() for param in model.parameters()]
    before = max_logits(model)
    threshold, clipped = clip(model, model_type, before)
    after = max_logits(model)
    assert torch.equal(after[~clipped], before[~clipped])
    # The forward pass rounds queries and keys, which leaves the logits this uncertain.
    noise = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1)
    assert threshold * (1 - 4 * noise) < after.max() <= threshold * (1 + noise)
    changed = sum((param != was).sum() for param, was in zip(model.parameters(), old, strict=True))
    query, key, biases = MODELS[model_type][1](model)
    assert changed == sum(t.numel() for t in (query, key, *(biases or ())) if t is not None) / 2


def test_query_heads_that_share_a_key_take_the_factor_of_the_largest():
    query, key = torch.ones(8, 3), torch.ones(4, 3)
    qk_clip(query, key, [50.0, 400.0, -torch.inf, 100.0], key_heads=2)
    assert query[:, 0].tolist() == [0.5] * 4 + [1.0] * 4
    assert key[:, 0].tolist() == [0.5] * 2 + [1.0] * 2


def test_a_slight_clip_still_shrinks_bfloat16_weights():
    query, key = torch.ones(2, 2, 2, dtype=torch.bfloat16)
    qk_clip(query, key, [100.1])
    assert (query.float() * key.float()).max() <= 100 / 100.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_logits": [200.0, torch.nan]}, "not finite"),
        ({"max_logits": [200.0, torch.inf]}, "not finite"),
        ({"max_logits": torch.ones(3, 2)}, "one value for each query head"),
        ({"max_logits": [200.0] * 3}, "3 heads, which do not fit"),
        ({"key_heads": 1}, "key_heads=1"),
        ({"key": torch.ones(6, 3)}, "key's 6 rows"),
        ({"threshold": 0}, "positive"),
        ({"biases": torch.ones(2)}, "a pair"),
        ({"biases": (None, torch.ones(3))}, "its bias 3"),
        ({"key": nn.Parameter(torch.ones(8, 3)).double()}, "would do nothing"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    arguments = {"query": torch.ones(8, 3), "key": torch.ones(8, 3), "max_logits": [200.0, 300.0]}
    with pytest.raises(ValueError, match=message):
        qk_clip(**arguments | change)
    assert (arguments["query"] == 1).all()


def test_a_whole_fused_weight_for_both_is_an_error():
    weight = torch.ones(12, 4)
    with pytest.raises(ValueError, match="each one's slice"):
        qk_clip(weight, weight, [200.0, 300.0])
