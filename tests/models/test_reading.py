import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rgkernels.core.layout import matrix_layout
from rgkernels.models.reading import Role, read_model, read_shape, read_shapes

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}

MODELS = {
    "gpt2": lambda: hf.GPT2Model(hf.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL)),
    "lstm": lambda: nn.ModuleDict(
        {"embed": nn.Embedding(9, 4), "lstm": nn.LSTM(4, 6, 2), "out": nn.Linear(6, 9)}
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_names_and_shapes_read_as_the_modules_do(name):
    with torch.device("meta"):
        model = MODELS[name]()
    shapes = {name: param.shape for name, param in sorted(model.named_parameters())}
    assert read_shapes(shapes) == {found.name: found for found in read_model(model).values()}


@pytest.mark.parametrize(
    ("name", "shape", "role", "keys"),
    [
        ("h.0.attn.bias", (1, 1, 1024, 1024), Role.BUFFER, {}),
        ("blocks.0.heads.0.tril", (256, 256), Role.BUFFER, {}),
        ("layers.0.mlp.experts.up_proj", (8, 48, 16), Role.HIDDEN, {"batch_dims": 1}),
        ("layer.0.rel_attn.q", (768, 12, 64), Role.UNKNOWN, {"batch_dims": 0}),
        ("layers.0.moe.bias", (8, 1, 16), Role.VECTOR, {"batch_dims": 0}),
        ("layers.0.mlp.input_linear.weight", (8, 2048, 1024), Role.HIDDEN, {"batch_dims": 1}),
        ("mask_token", (1, 1, 768), Role.VECTOR, {"batch_dims": 0}),
        ("pos_embed", (1, 197, 768), Role.TABLE, {"batch_dims": 0}),
    ],
)
def test_a_checkpoints_tensor_is_known_by_name_and_shape(name, shape, role, keys):
    found = read_shapes({name: shape})[name]
    assert (found.role, found.layout_keys) == (role, keys)


@pytest.mark.parametrize(
    ("role", "shapes"),
    [
        (Role.HIDDEN, [(10, 64), (1, 64), (64, 32, 3, 3), (64, 32, 5), (8, 4, 2, 16, 16)]),
        (Role.VECTOR, [(), (64,), (1, 1, 64), (64, 1, 1)]),
        (Role.TABLE, [(1, 197, 64), (1, 64, 7, 7)]),
        (Role.UNKNOWN, [(768, 12, 64), (8, 48, 16), (8, 2, 32, 16)]),
    ],
)
def test_a_shape_alone_tells_only_matrices_and_kernels_from_the_rest(role, shapes):
    assert {read_shape(shape).role for shape in shapes} == {role}


WORDS = [*"012", "weight", "bias", "weight_hh", "weight_ih", "experts", "head", "lora_A", "embed"]
NAMES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(".".join)
SHAPES = st.lists(st.sampled_from([0, 1, 3, 16, 32]), max_size=4).map(tuple)


@settings(deadline=None, derandomize=True, max_examples=200)
@given(st.dictionaries(NAMES, SHAPES, max_size=8))
def test_any_names_and_shapes_are_read_and_each_layer_gets_a_layout_that_covers_it(shapes):
    readings = read_shapes(shapes)
    assert {name: found.shape for name, found in readings.items()} == shapes
    for found in (found for found in readings.values() if found.is_layer):
        layout = matrix_layout(found.shape, **found.layout_keys)
        assert layout.batch * layout.rows * layout.cols == torch.Size(found.shape).numel()


def test_an_adapter_follows_a_layer_that_is_quantised_into_one_column():
    model = nn.ModuleDict({"first": nn.Linear(8, 16), "last": nn.Linear(16, 5)})
    for layer in model.values():
        packed = torch.zeros(layer.weight.numel() // 2, 1, dtype=torch.uint8)
        layer.weight = nn.Parameter(packed, requires_grad=False)
        layer.lora_A = nn.Linear(layer.in_features, 2, bias=False)
    readings = read_model(model)
    roles = [readings[layer.lora_A.weight].role for layer in model.values()]
    assert roles == [Role.HIDDEN, Role.HEAD]
