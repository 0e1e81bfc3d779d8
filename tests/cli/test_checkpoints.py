import argparse
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from rgkernels.models.checkpoints import read_tensors

WEIGHTS = {"a.weight": torch.arange(12.0).view(4, 3), "a.bias": torch.ones(4)}
OTHER = {name: -tensor for name, tensor in WEIGHTS.items()}
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(4, 3)}}, "param_groups": [{"params": [0]}]}


def assert_reads(path, expected=WEIGHTS):
    torch.testing.assert_close(read_tensors(path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "saved",
    [
        WEIGHTS,
        {"epoch": 3, "state_dict": WEIGHTS, "optimizer_states": [OPTIMIZER], "callbacks": {}},
        {"model_ema": OTHER, "model": WEIGHTS, "optimizer": OPTIMIZER, "loss": torch.tensor(1.0)},
        {"model": "resnet", "model_state_dict": WEIGHTS},
        {"model": {"depth": 2}, "net": WEIGHTS},
        {"state_dict": WEIGHTS, "path": Path("runs"), "best": np.float64(0.9)},
        {"args": argparse.Namespace(lr=0.1), "rng": np.random.get_state(), "model": WEIGHTS},
        {f"module._orig_mod.{name}": tensor for name, tensor in WEIGHTS.items()},
        {**WEIGHTS, "count": torch.tensor(7), "_extra_state": None, "optimizer": OPTIMIZER},
        {**WEIGHTS, "tied.weight": WEIGHTS["a.weight"]},
        {"a": {"weight": nn.Parameter(WEIGHTS["a.weight"]), "bias": WEIGHTS["a.bias"]}},
    ],
)
def test_a_checkpoint_as_users_save_it_reads_like_a_clean_one(tmp_path, saved):
    torch.save(saved, tmp_path / "last.ckpt")
    assert_reads(tmp_path / "last.ckpt")


def test_the_old_torch_format_reads_where_torch_can_read_it_safely(tmp_path):
    torch.save({"model": WEIGHTS}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    try:
        torch.load(tmp_path / "old.pth", weights_only=True)
    except pickle.UnpicklingError:  # as in torch 2.16
        with pytest.raises(ValueError, match="weights_only=True"):
            read_tensors(tmp_path / "old.pth")
    else:
        assert_reads(tmp_path / "old.pth")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_format_is_known_by_content_and_the_dtype_is_kept(tmp_path, save, dtype):
    narrow = {name: tensor.to(dtype) for name, tensor in WEIGHTS.items()}
    save(narrow, tmp_path / "weights")
    assert_reads(tmp_path / "weights", narrow)


def test_views_of_one_buffer_are_not_taken_for_ties(tmp_path):
    views = dict(zip("qkv", torch.randn(3, 4, 4), strict=True))
    torch.save(views, tmp_path / "qkv.pt")
    assert_reads(tmp_path / "qkv.pt", views)


def test_a_sharded_folder_reads_as_one_model(tmp_path):
    shards = {name: f"model-{number}.safetensors" for number, name in enumerate(WEIGHTS)}
    for name, shard in shards.items():
        save_file({name: WEIGHTS[name]}, tmp_path / shard)
    assert_reads(tmp_path)
    save_file({"stale": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_reads(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text("{")
    with pytest.raises(ValueError, match=r"index\.json is not a shard index"):
        read_tensors(tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_from_the_file_runs(tmp_path):
    torch.save({"model": WEIGHTS, "hook": Touches(tmp_path / "ran")}, tmp_path / "last.pt")
    assert_reads(tmp_path / "last.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("kept", [0, 40, -8])
def test_a_truncated_file_is_named(tmp_path, save, kept):
    path = tmp_path / "cut.bin"
    save(WEIGHTS, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.bin is damaged"):
        read_tensors(path)


@pytest.mark.parametrize("saved", [nn.Linear(3, 4), OPTIMIZER, {"epoch": 1}])
def test_a_file_with_no_state_dict_says_what_to_save(tmp_path, saved):
    torch.save(saved, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"save model\.state_dict"):
        read_tensors(tmp_path / "model.pt")


def test_bench_takes_the_hidden_matrices(command, tmp_path):
    shapes = {
        "wte.weight": (50, 8),
        "cls_token": (1, 1, 8),
        "h.0.attn.bias": (1, 1, 16, 16),
        "h.0.mlp.weight": (32, 8),
        "h.0.mlp.bias": (32,),
        "conv.weight": (8, 4, 3, 3),
        "experts": (2, 8, 16),
        "lm_head.weight": (50, 8),
    }
    path = tmp_path / "model.pt"
    torch.save({name: torch.zeros(shape) for name, shape in shapes.items()}, path)

    def timed(options):
        report = command.json(f"bench --peers torch {options} --checkpoint", path)
        return report["results"][0]["shapes"]

    assert "experts is 3-D" in command.error("bench --checkpoint", path)
    assert timed("--batch-dims 1") == {"32x8": 1, "8x36": 1, "2x8x16": 1}
    assert "wte.weight, lm_head.weight" in command.stderr
    assert timed("--batch-dims 0 --exclude conv.* h.*") == {"50x8": 2, "2x128": 1}
    assert "matches no matrix" in command.error("bench --exclude typo --checkpoint", path)
