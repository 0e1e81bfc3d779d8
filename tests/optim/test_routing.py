import re
from collections import defaultdict

import peft
import pytest
import timm
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from rgkernels.optim import Muon, param_groups
from tests.models.handwritten import Net
from tests.models.test_reading import SMALL
from tests.optim.stepping import every_method, params_of, run


def table(model, **arguments):
    """{route: the names that take it}, without 1-D tensors. Numbers in names become *."""
    groups = Muon(param_groups(model, adamw_weight_decay=0.1, **arguments)).param_groups
    listed = [id(param) for group in groups for param in group["params"]]
    assert sorted(listed) == sorted(map(id, model.parameters()))
    routes = defaultdict(set)
    for group in groups:
        keys = [
            f"{key}={group[key]}" for key in ("batch_dims", "transposed", "split") if key in group
        ]
        kind = "muon" if group["use_muon"] else "adamw" if group["weight_decay"] else "undecayed"
        for name, param in zip(group["param_names"], group["params"], strict=True):
            if param.ndim < 2:
                assert kind == "undecayed", name
            else:
                short = re.sub(r"(?<=\.)\d+(?=\.)", "*", name).removesuffix(".weight")
                routes[" ".join([kind, *keys])].add(short)
    return routes


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))


def t5():
    config = hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(config)


def lora(model, **config):
    return peft.get_peft_model(model, peft.LoraConfig(**config))


def named(**layers):
    return nn.ModuleDict(layers)


BERT_TABLES = {f"bert.embeddings.{kind}_embeddings" for kind in ("word", "position", "token_type")}
LLAMA_ENDS = {"model.embed_tokens", "lm_head"}
EXPERTS = {f"model.layers.*.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
GPT2_LAYERS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
GPT2 = {
    "muon transposed=True": {f"transformer.h.*.{name}" for name in GPT2_LAYERS},
    "adamw": {"transformer.wte", "transformer.wpe"},
}

# Each model, and every matrix of it that does not go to the method as it is.
MODELS = {
    "gpt2": (gpt2, GPT2),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)), {"adamw": BERT_TABLES}),
    "bert classifier": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL)),
        {"adamw": {*BERT_TABLES, "classifier"}},
    ),
    "t5": (
        t5,
        {
            "adamw": {"shared"}
            | {
                f"{stack}.block.*.layer.*.SelfAttention.relative_attention_bias"
                for stack in ("encoder", "decoder")
            }
        },
    ),
    "llama": (llama, {"adamw": LLAMA_ENDS}),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL)),
        {"adamw": LLAMA_ENDS, "muon batch_dims=1": EXPERTS},
    ),
    "gpt-oss": (
        lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**SMALL, num_local_experts=4)),
        {
            "adamw": LLAMA_ENDS,
            "muon batch_dims=1 transposed=True": EXPERTS,
            "undecayed": {f"{name}_bias" for name in EXPERTS},
        },
    ),
    "resnet": (lambda: timm.create_model("resnet18"), {"adamw": {"conv1", "fc"}}),
    "vit": (
        lambda: timm.create_model("vit_tiny_patch16_224", depth=2),
        {"adamw": {"pos_embed", "patch_embed.proj", "head"}, "undecayed": {"cls_token"}},
    ),
    "headless vit": (
        lambda: timm.create_model("vit_tiny_patch16_224", depth=2, num_classes=0),
        {"adamw": {"pos_embed", "patch_embed.proj"}, "undecayed": {"cls_token"}},
    ),
    "depthwise": (
        lambda: timm.create_model("mobilenetv2_050"),
        {"adamw": {"conv_stem", "blocks.*.*.conv_dw", "classifier"}},
    ),
    "lstm": (
        lambda: named(embed=nn.Embedding(9, 4), lstm=nn.LSTM(4, 6, 2), out=nn.Linear(6, 9)),
        {"adamw": {"embed", "out"}},
    ),
    "attention": (
        lambda: named(mix=nn.MultiheadAttention(8, 2, add_bias_kv=True), out=nn.Linear(8, 3)),
        {"adamw": {"out"}, "undecayed": {"mix.bias_k", "mix.bias_v"}},
    ),
    "audio": (
        lambda: named(
            stem=nn.Conv1d(2, 4, 3),
            conv=weight_norm(nn.Conv1d(4, 4, 3)),
            up=nn.ConvTranspose1d(4, 8, 2),
            out=nn.Conv1d(8, 1, 1),
            norm=nn.LayerNorm((8, 5)),
        ),
        {
            "adamw": {"stem", "out"},
            "muon batch_dims=0": {"conv.parametrizations.weight.original1"},
            "muon batch_dims=0 transposed=True": {"up"},
            "undecayed": {"conv.parametrizations.weight.original0", "norm", "norm.bias"},
        },
    ),
    "bare parameters": (
        lambda: nn.ParameterList(
            [nn.Parameter(torch.empty(4, 4)), nn.Parameter(torch.empty(1, 4))]
        ),
        {"undecayed": {"1"}},
    ),
    "lora": (
        lambda: lora(llama(), target_modules=["q_proj", "down_proj"]),
        {"adamw": {f"base_model.model.{name}" for name in LLAMA_ENDS}},
    ),
    "lora without a head": (
        lambda: lora(hf.LlamaModel(hf.LlamaConfig(**SMALL)), target_modules="all-linear"),
        {"adamw": {"base_model.model.embed_tokens"}},
    ),
    "a copy of the head beside another method's adapters": (
        lambda: peft.get_peft_model(
            timm.create_model("resnet10t", num_classes=64),
            peft.LoHaConfig(target_modules=["layer4.0.conv2"], modules_to_save=["fc"]),
        ),
        {
            "adamw": {
                f"base_model.model.{name}"
                for name in ("conv1.*", "fc.original_module", "fc.modules_to_save.default")
            }
        },
    ),
    "no head": (lambda: hf.LlamaModel(hf.LlamaConfig(**SMALL)), {"adamw": {"embed_tokens"}}),
    "a head that is registered first": (
        lambda: hf.XLMRobertaForSequenceClassification(hf.XLMRobertaConfig(**SMALL)),
        {"adamw": {"classifier.out_proj", *(f"ro{name[:4]}a{name[4:]}" for name in BERT_TABLES)}},
    ),
    "mamba": (
        lambda: hf.MambaModel(hf.MambaConfig(**SMALL)),
        {"adamw": {"embeddings", "layers.*.mixer.conv1d", "layers.*.mixer.A_log"}},
    ),
    "xlnet": (
        lambda: hf.XLNetModel(hf.XLNetConfig(vocab_size=50, d_model=16, n_layer=2, n_head=2)),
        {
            "adamw": {"word_embedding", "layer.*.rel_attn.seg_embed"}
            | {f"layer.*.rel_attn.{name}" for name in "qkvor"},
            "undecayed": {"mask_emb", *(f"layer.*.rel_attn.r_{name}_bias" for name in "rsw")},
        },
    ),
    "bare tensors": (
        lambda: Net(
            grid=torch.empty(8, 2, 32, 16),
            cube=torch.empty(8, 32, 16),
            phases=torch.empty(16, 16, dtype=torch.complex64),
            ffn=Net(w=torch.empty(4, 32, 16), gate=nn.Linear(16, 4), mix=nn.Linear(4, 16)),
        ),
        {"adamw": {"grid", "cube", "phases"}, "muon batch_dims=1": {"ffn.w"}},
    ),
    "lora at the ends": (
        lambda: lora(llama(), target_modules=["q_proj", "embed_tokens", "lm_head"]),
        {
            "adamw": {f"base_model.model.lm_head.lora_{side}.default" for side in "AB"}
            | {f"base_model.model.model.embed_tokens.lora_embedding_{s}.default" for s in "AB"}
            | {f"base_model.model.{name}.base_layer" for name in LLAMA_ENDS}
        },
    ),
    "in a training wrapper": (
        lambda: named(lm=llama(), value=nn.Linear(16, 2)),
        {"adamw": {"lm.model.embed_tokens", "lm.lm_head", "value"}},
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_only_hidden_matrices_go_to_the_method(name):
    build, expected = MODELS[name]
    with torch.device("meta"):
        routes = table(build())
    routes.pop("muon", None)
    assert routes == expected


def test_ddp_and_compile_change_neither_routes_nor_names():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = gpt2()
        model.transformer.h[0] = torch.compile(model.transformer.h[0], backend="eager")
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert table(wrapped) == GPT2
        for pattern in ("transformer.h.1.mlp.c_fc.weight", "_orig_mod.module.*.1.mlp.c_fc.weight"):
            assert "transformer.h.*.mlp.c_fc" in table(wrapped, exclude=pattern)["adamw"]
    finally:
        dist.destroy_process_group()


def test_exclude_and_options_take_globs():
    routes = table(gpt2(), exclude=["*.mlp.*"], options={"*.c_attn.*": {"split": 3}})
    assert routes == {
        "muon transposed=True split=3": {"transformer.h.*.attn.c_attn"},
        "muon transposed=True": {"transformer.h.*.attn.c_proj"},
        "adamw": GPT2["adamw"] | {"transformer.h.*.mlp.c_fc", "transformer.h.*.mlp.c_proj"},
    }


def test_options_overrule_the_route_and_reach_a_tied_weight_by_either_name():
    options = {"lm_head.*": {"lr": 0.5}, "*.wpe.*": {"use_muon": True}}
    groups = param_groups(gpt2(), adamw_lr=0.25, adamw_betas=(0.5, 0.6), options=options)
    found = {name: group for group in groups for name in group["param_names"]}
    assert found["transformer.wte.weight"]["lr"] == 0.5
    assert found["transformer.wpe.weight"]["use_muon"]
    assert found["transformer.ln_f.bias"].items() >= {("lr", 0.25), ("betas", (0.5, 0.6))}


@pytest.mark.parametrize("arguments", [{"exclude": ["c_attn"]}, {"options": {"c_attn": {}}}])
def test_a_pattern_that_matches_nothing_is_an_error(arguments):
    with pytest.raises(ValueError, match="'c_attn' matches no parameter"):
        param_groups(gpt2(), **arguments)


def test_a_model_that_cannot_be_routed_says_why():
    with pytest.raises(TypeError, match="the model itself"):
        param_groups(nn.Linear(2, 2).parameters())
    with pytest.raises(ValueError, match="no floating-point parameter"):
        param_groups(nn.ReLU())
    with pytest.raises(ValueError, match="one forward pass"):
        param_groups(nn.LazyLinear(2))


@every_method
def test_one_optimizer_moves_every_parameter_and_prints_where_each_went(method):
    model = gpt2()
    optimizer = method(param_groups(model), lr=0.02)
    before = [param.clone() for param in params_of(optimizer)]
    assert not any(map(torch.equal, params_of(run(optimizer, [0])), before))
    _, matrices, tables, _ = repr(optimizer).split("\nGroup ")
    assert matrices.startswith(f"0 (hidden_transposed): {method.__name__}, 6,144 values")
    assert re.search(r"transformer\.h\.\*\.attn\.c_attn\.weight +\(16, 48\) x 2", matrices)
    assert tables.startswith("1 (adamw): AdamW")
    assert "transformer.wte.weight" in tables
