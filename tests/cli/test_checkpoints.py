import argparse
import json
import pickle
import shutil
import struct
import sys
import zipfile
from collections import defaultdict, deque
from http import HTTPStatus
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from rgkernels.cli.shapes import users_model
from rgkernels.models.checkpoints import open_checkpoint, open_series
from tests.trace_log_reference import needs_weightwatcher

WEIGHTS = {"a.weight": torch.arange(12.0).view(4, 3), "a.bias": torch.ones(4)}
OTHER = {name: -tensor for name, tensor in WEIGHTS.items()}
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(4, 3)}}, "param_groups": [{"params": [0]}]}


class AttributeDict(dict):
    """As Lightning's."""


class History(list):
    pass


def read_tensors(path):
    return {name: tensor.read() for name, tensor in open_checkpoint(path).tensors.items()}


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
        {"model": WEIGHTS, "log": defaultdict(list, loss=[1.0]), "last": deque([1, 2], 5)},
        {"hyper_parameters": AttributeDict(lr=0.1, depth=2), "state_dict": WEIGHTS},
        {"model": WEIGHTS, "by": {HTTPStatus.OK: History([AttributeDict(a=deque([deque([1])]))])}},
        {"model": defaultdict(None, WEIGHTS)},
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
    views = dict(zip("qkv", torch.randn(4, 3, 5).permute(1, 2, 0), strict=True))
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


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_only_unpickling_could_read_says_how_to_save_it(tmp_path):
    torch.save(WEIGHTS, tmp_path / "pickle_protocol", pickle_protocol=5)
    with zipfile.ZipFile(tmp_path / "TorchScript", "w") as archive:
        # What torch.jit.script(nn.Identity()) stored, before torch dropped that function.
        archive.writestr(
            "model/data.pkl",
            b"\x80\x02c__torch__.torch.nn.modules.linear\nIdentity\nq\x00)\x81"
            b"}(X\x08\x00\x00\x00trainingq\x01\x88X\x16\x00\x00\x00_is_full_backward_hookq\x02Nubq\x03.",
        )
    torch.save({"a": TwoTensor(torch.eye(3), torch.eye(3))}, tmp_path / "subclasses")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name} .*{path.name}.*: save"):
            open_checkpoint(path)


@needs_weightwatcher
def test_a_head_is_left_out_with_the_embedding_that_it_is_tied_to(command, tmp_path):
    table = torch.randn(30, 12)
    saved = {"decoder.weight": table, "fc.weight": torch.randn(12, 12), "embed.weight": table}
    torch.save(saved, path := tmp_path / "model.pt")
    assert [row["parameter"] for row in command.json("spectrum --json", path)] == ["fc.weight"]
    assert "decoder.weight" in command.stderr


def test_sparse_tensors_and_a_compressed_archive_read_too(tmp_path):
    torch.save({**WEIGHTS, "graph": torch.eye(3).to_sparse()}, tmp_path / "sparse.pt")
    assert_reads(tmp_path / "sparse.pt", {**WEIGHTS, "graph": torch.eye(3)})
    torch.save(WEIGHTS, tmp_path / "plain.pt")
    with (
        zipfile.ZipFile(tmp_path / "plain.pt") as plain,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as small,
    ):
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
    assert_reads(tmp_path / "small.pt")


def test_a_second_model_in_a_file_is_named(tmp_path):
    torch.save({"model_ema": OTHER, "model": WEIGHTS, "optimizer": OPTIMIZER}, tmp_path / "a.pt")
    (note,) = open_checkpoint(tmp_path / "a.pt").notes
    assert "'model_ema'" in note


def test_a_folder_with_two_models_asks_which(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\x16\7Mac OS X")
    assert_reads(tmp_path)
    save_file(OTHER, tmp_path / "model_ema.safetensors")
    with pytest.raises(ValueError, match=r"model.safetensors, model_ema.safetensors: name one"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_missing_shard_is_named(tmp_path, indexed):
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    save_file(WEIGHTS, tmp_path / first)
    if indexed:
        index = {"weight_map": {"a.weight": first, "b.weight": second}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FileNotFoundError, match=f"lacks 1 of its 2 shards: {second}"):
        open_checkpoint(tmp_path)
    assert "one of 2 shards" in open_checkpoint(tmp_path / first).notes[0]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n")
    with pytest.raises(ValueError, match=f"{name} is only a Git LFS pointer"):
        open_checkpoint(tmp_path)


def blocks(scales, side, shape):
    return torch.kron(scales, torch.ones(side, side))[: shape[0], : shape[1]]


STEPS = torch.arange(-60.0, 60).view(12, 10) % 15 - 7  # exact in int8 and in float8
INT8, FLOAT8 = STEPS.to(torch.int8), STEPS.to(torch.float8_e4m3fn)
ROWS, TILES = torch.arange(1.0, 13)[:, None], torch.tensor([[1.0, 2], [3, 4]])


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize(
    ("stored", "true"),
    [
        ({"weight": FLOAT8}, STEPS),
        ({"weight": FLOAT8, "weight_scale": torch.tensor(2.0), "input_scale": ROWS}, 2 * STEPS),
        ({"weight": FLOAT8, "scale_weight": torch.tensor([2.0])}, 2 * STEPS),
        ({"weight": FLOAT8, "weight_scale_inv": TILES}, STEPS * blocks(TILES, 8, (12, 10))),
        ({"weight": INT8, "weight_scale": ROWS.half()}, STEPS * ROWS),
        ({"weight._data": INT8, "weight._scale": ROWS}, STEPS * ROWS),
        ({"weight": INT8, "SCB": 127 * ROWS[:, 0]}, STEPS * ROWS),
        (
            {"weight": INT8, "weight_scale": ROWS, "weight_zero_point": ROWS.to(torch.int8)},
            (STEPS - ROWS) * ROWS,
        ),
    ],
)
def test_8_bit_weights_are_read_with_their_scales(tmp_path, save, stored, true):
    save({f"fc.{name}": tensor for name, tensor in stored.items()}, tmp_path / "weights")
    assert open_checkpoint(tmp_path / "weights").tensors["fc.weight"].dtype == torch.float32
    torch.testing.assert_close(read_tensors(tmp_path / "weights"), {"fc.weight": true})


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"weight": INT8}, "no scale of a known name"),
        ({"weight": FLOAT8, "w_scale": ROWS}, "no scale of a known name"),
        ({"weight": FLOAT8, "weight_scale": torch.ones(5)}, "scales in an unknown layout"),
        ({"weight": INT8, "weight_scale": torch.ones(2, 1)}, "scales in an unknown layout"),
        ({"qweight": INT8.int(), "scales": TILES, "qzeros": TILES.int()}, "packed"),
        ({"weight": INT8.byte().view(-1, 1), "weight.absmax": ROWS}, "packed"),
    ],
)
def test_a_weight_that_cannot_be_restored_says_why(command, tmp_path, stored, cause):
    save_file({f"fc.{name}": t for name, t in stored.items()}, path := tmp_path / "m.safetensors")
    (row,) = command.json("spectrum --json", path)
    assert cause in row["status"]
    assert row["alpha"] is None
    assert cause in command.error("bench --exclude= --checkpoint", path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files")
def test_a_file_larger_than_memory_is_read_a_tensor_at_a_time(tmp_path):
    size, small = 1 << 40, WEIGHTS["a.weight"]
    header = {
        "small": {"dtype": "F32", "shape": [4, 3], "data_offsets": [0, 48]},
        "large": {"dtype": "BF16", "shape": [1 << 20, 1 << 19], "data_offsets": [48, 48 + size]},
    }
    text = json.dumps(header).encode()
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + small.numpy().tobytes())
        file.truncate(file.tell() + size)
    tensors = open_checkpoint(path).tensors
    assert tensors["large"][:2] == ((1 << 20, 1 << 19), torch.bfloat16)
    assert torch.equal(tensors["small"].read(), small)
    path.unlink()


def test_only_a_name_that_cannot_be_a_path_is_asked_of_the_hub(tmp_path, monkeypatch):
    asked = []

    def download(repository, revision, allow_patterns, ignore_patterns):
        asked.append((repository, revision))
        if repository != "owner/model":
            raise LookupError("Repository Not Found\nand more")
        if "*model.bin" in allow_patterns:
            torch.save(WEIGHTS, tmp_path / "pytorch_model.bin")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for mistyped in ("runs/last", "last.pt", "./last", "a/b/c"):
        with pytest.raises(FileNotFoundError, match=f"No such file or folder: {mistyped}$"):
            open_checkpoint(mistyped)
    assert not asked
    assert_reads("owner/model@step100")
    assert set(asked) == {("owner/model", "step100")}
    with pytest.raises(
        FileNotFoundError, match=r"No such file or folder: owner/modle.*Not Found\)$"
    ):
        open_checkpoint("owner/modle")


@pytest.mark.slow
def test_a_real_model_on_the_hub_is_read_by_name():
    timm = pytest.importorskip("timm")
    state = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    assert_reads("timm/resnet18.a1_in1k", {k: v for k, v in state.items() if v.is_floating_point()})


def test_checkpoints_come_in_the_order_of_training(tmp_path):
    def order(*names, **saved):
        for name in names:
            torch.save({"model": WEIGHTS, "global_step": saved.get(name)}, tmp_path / name)
        series = open_series([str(tmp_path / name) for name in names])
        return [(Path(checkpoint.source).name, checkpoint.step) for checkpoint in series]

    assert order("last", "step=20.ckpt", last=30) == [("step=20.ckpt", 20), ("last", 30)]
    assert order("epoch10", "epoch9") == [("epoch9", None), ("epoch10", None)]
    assert order("before", "after") == [("before", None), ("after", None)]


def test_a_trainers_folder_is_its_checkpoints_unless_it_has_a_model_of_its_own(tmp_path):
    for step in (10, 5):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file(WEIGHTS, folder / "model.safetensors")
        torch.save(OPTIMIZER, folder / "optimizer.pt")
    assert [checkpoint.step for checkpoint in open_series([str(tmp_path)])] == [5, 10]
    shutil.copy(folder / "model.safetensors", tmp_path)
    (final,) = open_series([str(tmp_path)])
    assert "checkpoint-*" in final.notes[0]


def test_bench_takes_the_matrices_that_the_optimizers_would(command, tmp_path):
    shapes = {
        "wte.weight": (50, 8),
        "cls_token": (1, 1, 8),
        "h.0.attn.bias": (1, 1, 16, 16),
        "h.0.mlp.weight": (8, 32),  # stored transposed, as its bias shows
        "h.0.mlp.bias": (32,),
        "h.0.conv.weight": (8, 8, 3, 3),
        "h.0.experts": (2, 8, 16),
        "h.0.q": (8, 2, 16),
        "lm_head.weight": (50, 8),
    }
    path = tmp_path / "model.pt"
    torch.save({name: torch.zeros(shape).bfloat16() for name, shape in shapes.items()}, path)

    def taken(exclude=None, batch_dims=None):
        args = argparse.Namespace(checkpoint=path, exclude=exclude, batch_dims=batch_dims)
        layers, dtype = users_model(args)
        assert dtype == torch.bfloat16
        return list(layers.values())

    report = command.json("bench --peers torch --checkpoint", path)
    assert report["results"][0]["shapes"] == {"32x8": 1, "8x72": 1, "2x8x16": 1}
    assert "wte.weight, h.0.q, lm_head.weight" in command.stderr
    assert "h.0.q is 3-D" in command.error("bench --exclude wte.* --checkpoint", path)
    assert "matches no matrix" in command.error("bench --exclude typo --checkpoint", path)
    assert taken(batch_dims=1) == [(32, 8), (8, 72), (2, 8, 16), (8, 2, 16)]
    assert taken(["*.conv.*", "*.mlp.*"], 0) == [(50, 8), (2, 128), (8, 32), (50, 8)]
