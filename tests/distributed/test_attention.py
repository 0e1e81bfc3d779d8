"""Routes, `split_heads` and `qk_clip` under FSDP2."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from rgkernels.optim import Muon, param_groups, qk_clip
from tests.distributed.models import assert_same, mesh_of, slow
from tests.models.handwritten import MODELS, Net


def _routes(model):
    return [
        {**group, "params": [p.shape for p in group["params"]]} for group in param_groups(model)
    ]


def _routes_stay(group):
    for name, part in {"gpt": "layers.1", "u-net": "enc1", "twin critics": "q2"}.items():
        model = MODELS[name][0]()
        expected = _routes(model)
        fully_shard(model.get_submodule(part), mesh=mesh_of(group))  # which changes its class
        fully_shard(model, mesh=mesh_of(group))
        assert _routes(model) == expected


def test_sharding_changes_no_route(on_ranks):
    on_ranks(2, _routes_stay)


def _attention():
    return nn.TransformerEncoderLayer(24, 3, 32, dropout=0.0)  # a head straddles the two shards


def _train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(5, 2, 24, generator=torch.Generator().manual_seed(step))
        model(inputs).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def _split_heads(group, folder):
    alone = _attention()
    sharded, resumed = (
        fully_shard(m, mesh=mesh_of(group)) for m in (copy.deepcopy(alone), _attention())
    )
    runs = [
        (model, Muon(param_groups(model, split_heads=True), lr=0.02))
        for model in (alone, sharded, resumed)
    ]
    assert runs[1][1].param_groups[0]["split"] == 9
    for run in runs[:2]:
        _train(*run, range(1))
    assert_same([sharded.self_attn.in_proj_weight], [alone.self_attn.in_proj_weight], 1e-6)
    dcp.save(dict(enumerate(get_state_dict(*runs[1]))), checkpoint_id=folder, process_group=group)
    weights, state = get_state_dict(*runs[2])
    dcp.load({0: weights, 1: state}, checkpoint_id=folder, process_group=group)
    set_state_dict(*runs[2], model_state_dict=weights, optim_state_dict=state)
    for run in runs[1:]:
        _train(*run, range(1, 4))
    assert_same(resumed.parameters(), sharded.parameters())


def test_split_heads_steps_as_in_one_process_and_resumes_exactly(on_ranks, tmp_path):
    on_ranks(2, _split_heads, tmp_path)


VIEWS = {
    "whole": lambda net: (net.q.weight, net.k.weight, (net.q.bias, net.k.bias)),
    "sliced": lambda net: (*net.qkv.weight.chunk(3)[:2], net.qkv.bias.chunk(3)[:2]),
    "transposed": lambda net: (net.flipped.T[:15], net.flipped.T[15:30], None),
    "interleaved": lambda net: (*net.qkv.weight.view(3, 3, 5, 7).unbind(1)[:2], None),
}


def _clips(group, dtype):
    for name, views in VIEWS.items():
        layers = {"q": nn.Linear(7, 15), "k": nn.Linear(7, 5), "qkv": nn.Linear(7, 45)}
        alone = Net(**layers, flipped=torch.randn(7, 45)).to(dtype)
        if name == "interleaved" and 3 % group.size():  # torch cannot make that view
            continue
        start, sharded = (
            copy.deepcopy(alone),
            fully_shard(copy.deepcopy(alone), mesh=mesh_of(group)),
        )
        for model in (alone, sharded):
            query, key, biases = views(model)
            qk_clip(query, key, torch.tensor([50.0, 300.0, 170.0]), biases=biases)
        assert not all(map(torch.equal, alone.parameters(), start.parameters()))
        assert_same(sharded.parameters(), alone.parameters())


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_qk_clip_gives_uneven_shards_and_their_slices_the_bits_of_one_process(
    on_ranks, ranks, dtype
):
    on_ranks(ranks, _clips, dtype)


def _clips_a_model(group, model_type):
    from tests.optim.test_qk_clip import clip, loud, max_logits  # transformers is slow to import

    model = fully_shard(loud(model_type), mesh=mesh_of(group))
    before = max_logits(model)
    threshold, clipped = clip(model, model_type, before)
    after = max_logits(model)
    assert torch.equal(after[~clipped], before[~clipped])
    assert after.max() == pytest.approx(threshold, rel=1e-6)


@pytest.mark.parametrize(
    "model_type", [slow(name) for name in ("qwen2", "phi3", "gpt2", "gpt_neox")]
)
def test_qk_clip_brings_a_sharded_model_down_to_the_threshold(on_ranks, model_type):
    on_ranks(2, _clips_a_model, model_type)
