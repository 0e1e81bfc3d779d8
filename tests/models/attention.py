"""Small models with real attention, and which rows belong to which head by their behaviour."""

from typing import NamedTuple

import timm
import torch
import transformers as hf
from torch import nn

HEADS, WIDTH, LENGTH = 4, 32, 6
SIZES = {
    "vocab_size": 50,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "pad_token_id": 0,
}
GROUPED = {**SIZES, "num_key_value_heads": 2}
TOKENS = torch.arange(1, LENGTH + 1)[None]


def transformer(model_type, **settings):
    config = hf.AutoConfig.for_model(model_type, **settings)
    return hf.AutoModel.from_config(config, attn_implementation="eager").eval()


class TorchAttention(nn.Module):
    """`nn.MultiheadAttention` never calls its output projection, so that is moved outside."""

    def __init__(self, source_width=WIDTH):
        super().__init__()
        self.embed, self.source = nn.Embedding(50, WIDTH), nn.Embedding(50, source_width)
        self.mix = nn.MultiheadAttention(
            WIDTH, HEADS, kdim=source_width, vdim=source_width, batch_first=True
        )
        nn.init.eye_(self.mix.out_proj.weight)
        self.o_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        source = self.source(tokens)
        return self.o_proj(self.mix(self.embed(tokens), source, source)[0])


def vit():
    sizes = {"img_size": 32, "embed_dim": WIDTH, "num_heads": HEADS, "depth": 1}
    return timm.create_model("vit_tiny_patch16_224", **sizes)


class Case(NamedTuple):
    build: object
    output: str  # how the name of the output projection ends
    projections: str  # how the names of the weights that hold heads end


def _case(model_type, output, projections, **settings):
    return Case(lambda: transformer(model_type, **settings), output, projections)


QKV = "q_proj.weight k_proj.weight v_proj.weight"
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
CASES = {
    "llama": _case("llama", "o_proj", QKV, **GROUPED),
    "qwen2": _case("qwen2", "o_proj", QKV, **GROUPED),
    "qwen3": _case("qwen3", "o_proj", QKV, **GROUPED, head_dim=12),
    "mistral": _case("mistral", "o_proj", QKV, **GROUPED),
    "phi3": _case("phi3", "o_proj", "qkv_proj.weight", **GROUPED),
    "gpt2": _case("gpt2", "attn.c_proj", "c_attn.weight", **SIZES),
    "gpt_neox": _case("gpt_neox", "attention.dense", "query_key_value.weight", **SIZES),
    "bert": _case(
        "bert", "attention.output.dense", "query.weight key.weight value.weight", **SIZES
    ),
    "falcon": _case("falcon", "attention.dense", "query_key_value.weight", **SIZES),
    "gpt_bigcode": _case("gpt_bigcode", "attn.c_proj", "c_attn.weight", **SIZES),
    "deepseek_v3": _case(
        "deepseek_v3",
        "o_proj",
        "q_b_proj.weight kv_b_proj.weight",
        **{**SIZES, **LATENT, "num_key_value_heads": HEADS, "v_head_dim": 8},
    ),
    "vit": Case(vit, "attn.proj", "qkv.weight"),
    "torch": Case(TorchAttention, "o_proj", "in_proj_weight"),
    "torch, cross": Case(lambda: TorchAttention(20), "o_proj", QKV.replace(".", "_")),
}


def ending_in(named, ending):
    (found,) = (value for name, value in named if name.endswith(ending))
    return found


def true_heads(model, output, weight, transposed):
    """The rows of `weight` in sets that play the same part for the same query heads.

    A row serves the heads whose outputs depend on it. A value's row matters linearly. A query's
    row sees one position's input, so its gradients from that position are all parallel.
    """
    seen = []
    projection = ending_in(model.named_modules(), output)
    hook = projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    pixels = torch.randn(1, 3, 32, 32, dtype=torch.float64)
    model(pixels if hasattr(model, "patch_embed") else TOKENS)
    hook.remove()
    marks = []
    for head in seen[0].flatten(0, -2)[-1].chunk(HEADS):
        first, second = (
            torch.autograd.grad(part, weight, retain_graph=True)[0]
            for part in (head[0], head[1])  # these share their queries and keys, but no value
        )
        whole = torch.autograd.grad(head @ torch.randn_like(head), weight, retain_graph=True)[0]
        first, second, whole = (g.T if transposed else g for g in (first, second, whole))
        is_value = ~(first.any(1) & second.any(1))
        is_query = torch.cosine_similarity(first, second, eps=1e-30).abs() > 1 - 1e-9
        marks.append(whole.any(1) * (1 + is_value + 2 * is_query))
    _, labels = torch.stack(marks, 1).unique(dim=0, return_inverse=True)
    return [labels == label for label in labels.unique()]
