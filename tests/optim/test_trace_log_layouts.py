"""`TraceLogRG` on stacks of experts, recurrent weights and real architectures."""

import pytest
import torch
from torch import nn

from rgkernels.optim import Muon, TraceLogRG, param_groups
from tests.trace_log_reference import needs_weightwatcher


def step_on(opt, grads):
    for param, grad in grads:
        param.grad = grad.clone()
    opt.step()


def holding(**tensors):
    model = nn.Module()
    for name, tensor in tensors.items():
        model.register_parameter(name, nn.Parameter(tensor.clone()))
    return model


def wrapped(model, groups=None, **options):
    base = torch.optim.SGD(groups or model.parameters(), lr=0.05)
    return TraceLogRG(base, model, "tangent", **options)


@needs_weightwatcher
@pytest.mark.parametrize("strided", [False, True])
def test_each_expert_is_corrected_as_if_it_were_alone(device, strided):
    weights, grads = torch.randn(2, 3, 48, 16, device=device)
    weights[1] = 0  # it is analysed once it has moved
    stack = holding(experts=weights.mT.contiguous().mT if strided else weights)
    apart = holding(**{f"w{number}": weight for number, weight in enumerate(weights)})
    together, alone = wrapped(stack), wrapped(apart)
    for _ in range(2):
        step_on(together, [(stack.experts, grads)])
        step_on(alone, zip(apart.parameters(), grads, strict=True))
    torch.testing.assert_close(stack.experts, torch.stack(list(apart.parameters())))
    assert list(together.get_supports()) == ["experts[0]", "experts[1]", "experts[2]"]
    assert list(together.get_supports().values()) == list(alone.get_supports().values())
    rows = together.pop_step_stats()
    assert [row["status"] for row in rows] == ["ok", "skipped", "ok", "ok", "ok", "ok"]
    assert [row["is_first_apply"] for row in rows] == [True, False, True, False, True, False]


def test_ranks_are_set_for_a_stack_or_one_expert_and_are_saved():
    model = holding(experts=torch.randn(3, 48, 16))
    opt, resumed = (wrapped(model, watch_every_steps=None) for _ in range(2))
    opt.set_supports({"experts": 12, "experts[1]": 5, "experts[2]": None})
    resumed.load_state_dict(opt.state_dict())
    assert resumed.get_supports() == {"experts[0]": 12, "experts[1]": 5}
    with pytest.raises(ValueError, match=r"'experts\[3\]' names no parameter"):
        opt.set_supports({"experts[3]": 5})
    with pytest.raises(ValueError, match="from 1 to 16, not 17"):
        opt.set_supports({"experts": 17})
    fewer = wrapped(holding(experts=torch.randn(2, 48, 16)), watch_every_steps=None)
    with pytest.raises(ValueError, match=r"a matrix \[2\] in 'experts'"):
        fewer.load_state_dict(opt.state_dict())


def test_equal_experts_are_rounded_independently(device):
    weight, grad = torch.randn(2, 1, 48, 16, device=device).bfloat16().repeat(1, 2, 1, 1)
    opt = wrapped(model := holding(experts=weight), watch_every_steps=None)
    opt.set_supports({"experts": 8})
    step_on(opt, [(model.experts, grad)])
    assert not torch.equal(*model.experts)


@needs_weightwatcher
def test_a_groups_layout_overrules_the_reading_and_an_unknown_one_is_named():
    model = holding(known=torch.randn(2, 2, 12, 20), other=torch.randn(4, 12, 20))
    groups = [{"params": [model.known], "batch_dims": 2}, {"params": [model.other]}]
    opt = wrapped(model, groups)
    step_on(opt, [(param, torch.randn_like(param)) for param in model.parameters()])
    *known, other = opt.pop_step_stats()
    assert [(row["parameter"], row["status"]) for row in known] == [
        (f"known[{i}, {j}]", "ok") for i in range(2) for j in range(2)
    ]
    assert (other["parameter"], other["status"]) == ("other", "skipped")
    assert "layout is unknown" in other["reason"]


@needs_weightwatcher
def test_recurrent_weights_are_corrected_and_embeddings_are_named():
    model = nn.Sequential(nn.Embedding(20, 12), nn.LSTM(12, 10))
    opt = wrapped(model)
    assert list(opt.refresh_ranks().attrs["left_out"]) == ["0.weight"]
    model(torch.randint(20, (30,)))[0].square().sum().backward()
    opt.step()
    rows = [(row["parameter"], row["status"]) for row in opt.pop_step_stats()]
    assert rows == [("1.weight_ih_l0", "ok"), ("1.weight_hh_l0", "ok")]


@pytest.mark.slow
def test_every_matrix_of_a_mixtral_is_corrected():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.MixtralForCausalLM(config)
    opt = TraceLogRG(Muon(param_groups(model), lr=0.01), model, "tangent")
    tokens = torch.randint(64, (8, 32))
    model(tokens, labels=tokens).loss.backward()
    opt.step()
    table = opt.pop_spectra()
    matrices = sum(param.numel() for param in model.parameters() if param.ndim > 1)
    assert (table.N * table.M).sum() == matrices - model.get_input_embeddings().weight.numel()
    assert [row["status"] for row in opt.pop_step_stats()] == ["ok"] * len(table)
