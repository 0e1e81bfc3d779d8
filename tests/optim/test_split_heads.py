import copy
import io
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn

from rgkernels.optim import Muon, NorMuon, param_groups
from tests.models.attention import CASES, GROUPED, HEADS, TOKENS, ending_in, transformer, true_heads
from tests.models.handwritten import Net, mlp


def splits(model, **arguments):
    """{the last two parts of a name: its split}."""
    return {
        ".".join(name.removesuffix(".weight").split(".")[-2:]): group["split"]
        for group in param_groups(model, split_heads=True, **arguments)
        if "split" in group
        for name in group["param_names"]
    }


def step_of(model, weight, gradient):
    optimizer = Muon(param_groups(model, split_heads=True), lr=1.0, weight_decay=0.0)
    weight.detach().zero_()
    weight.grad = gradient
    optimizer.step()
    return weight.detach().clone()


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_of_one_true_head_moves_that_head_whole_and_no_other(name):
    model = CASES[name].build().double()
    transposed = name == "gpt2"
    weights = [ending_in(model.named_parameters(), end) for end in CASES[name].projections.split()]
    for weight in weights:
        nn.init.normal_(weight, std=0.2)
    found = [true_heads(model, CASES[name].output, weight, transposed) for weight in weights]
    assert sum(map(len, found)) >= HEADS + 2
    for weight, heads in zip(weights, found, strict=True):
        gradient = torch.randn_like(weight)
        before = step_of(model, weight, gradient)
        for rows in heads:
            changed = gradient.clone()
            (changed.T if transposed else changed)[rows.nonzero()[0]] += 1.0
            moved = step_of(model, weight, changed) != before
            assert torch.equal(moved.any(0 if transposed else 1), rows)


def test_a_fused_gate_and_up_is_halved_and_output_projections_stay_whole():
    assert splits(transformer("phi3", **GROUPED)) == {
        "self_attn.qkv_proj": 8,
        "mlp.gate_up_proj": 2,
    }


@pytest.mark.parametrize(("model_type", "halves"), [("mixtral", 2), ("gpt_oss", None)])
def test_experts_are_halved_unless_their_rows_are_interleaved(model_type, halves):
    with torch.device("meta"):
        model = transformer(model_type, **GROUPED, num_local_experts=4)
    assert splits(model).get("experts.gate_up_proj") == halves


def test_of_a_lora_pair_the_matrix_that_has_the_heads_rows_is_split():
    config = peft.LoraConfig(target_modules=["k_proj", "o_proj"], r=16)  # as wide as the keys
    found = splits(peft.get_peft_model(transformer("llama", **GROUPED), config))
    assert {name: split for name, split in found.items() if "lora" in name} == {"lora_B.default": 2}


def test_the_models_count_of_heads_serves_only_where_no_attention_has_its_own():
    def attention(**settings):
        return Net(**{name: nn.Linear(16, 16) for name in ("wq", "wk")}, **settings)

    config = SimpleNamespace(n_head=4)
    assert splits(Net(attn=attention(), config=config)) == {"attn.wq": 4, "attn.wk": 4}
    mixed = Net(attn=attention(head_dim=8), pool=attention(), config=config)
    assert splits(mixed) == {"attn.wq": 2, "attn.wk": 2}


def test_options_overrule_a_split_and_an_excluded_weight_has_none():
    found = splits(
        transformer("llama", **GROUPED),
        exclude=["*.k_proj.*"],
        options={"*.q_proj.*": {"split": 2}},
    )
    assert found == {"self_attn.q_proj": 2, "self_attn.v_proj": 2}


@pytest.mark.parametrize(
    "model",
    [
        mlp(8, 16, 2),
        Net(attn=Net(qkv=nn.Linear(16, 48))),
        Net(attn=Net(qkv=nn.Linear(16, 32), num_heads=4)),
    ],
    ids=["no attention", "no count of heads", "rows that do not fit the count"],
)
def test_finding_nothing_to_split_is_an_error(model):
    with pytest.raises(ValueError, match="nothing to split"):
        param_groups(model, split_heads=True)


def train(model, optimizer, steps):
    for _ in range(steps):
        model(TOKENS).last_hidden_state.sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("method", [Muon, NorMuon])
@pytest.mark.parametrize("name", ["phi3", "gpt2", "deepseek_v3"])
def test_a_run_with_split_heads_resumes_exactly(name, method):
    model = CASES[name].build()
    optimizer = method(param_groups(model, split_heads=True), lr=0.02)
    train(model, optimizer, 2)
    twin = copy.deepcopy(model)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = method(param_groups(twin, split_heads=True))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(model, optimizer, 2)
    train(twin, resumed, 2)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
