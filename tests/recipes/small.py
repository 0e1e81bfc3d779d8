"""Small data sets in the real formats, and runs to match."""

import random
import struct
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten

from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.models import build_model

SIDE = 12  # the smallest that every network takes
ROOT = Path(__file__).parents[2]
_IMAGES = {"dataset": "mnist", "batch": 4, "train_size": 12}
_TEXT = {"dataset": "folder:texts", "tokenizer": None, "vocabulary": 300, "context": 16, "batch": 2}
_STEPS = {"steps": 6, "eval_every": 3}
SMALL = {
    "mnist-mlp3": _IMAGES | {"epochs": 2},
    "mnist-trace-log": _IMAGES | {"epochs": 2},
    "cifar-vit": _IMAGES | {"epochs": 2},
    "cifar-resnet": _IMAGES | {"epochs": 2},
    "federated": _IMAGES | _STEPS | {"clients": 1},
    "nanogpt": _TEXT | _STEPS,
    "nanochat": _TEXT | _STEPS | {"model": "d4"},
}


def small_runs(recipe, arms=(), seeds=(1,), **overrides):
    """Runs of six updates on `machine`'s data."""
    overrides = SMALL[recipe] | {"eval_size": 4, "spectra": False} | overrides
    return RECIPES[recipe].runs(arms, seeds, **overrides)


def hollow_model(recipe, **overrides):
    """The recipe's model for its published data, without memory behind it."""
    settings = RECIPES[recipe].settings(overrides)
    shapes = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
    with torch.device("meta"):
        return build_model(settings, shapes.get(settings.dataset, (settings.context,)))


def write_idx(folder, train=100, test=20):
    """MNIST's four files, with images in which the label is the brightest row."""
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    for prefix, count in (("train", train), ("t10k", test)):
        labels = torch.arange(count) % 10
        images = torch.randint(128, (count, SIDE, SIDE), generator=generator)
        images[torch.arange(count), labels] = 255
        for kind, tensor in (("images", images), ("labels", labels)):
            header = struct.pack(f">{1 + tensor.ndim}i", 0x800 + tensor.ndim, *tensor.shape)
            path = folder / f"{prefix}-{kind}-idx{tensor.ndim}-ubyte"
            path.write_bytes(header + tensor.byte().numpy().tobytes())


def documents(count=60):
    words = ["matrix", "sign", "polar", "step", "of", "the", "a", "rate", "falls", "rises."]
    draw = random.Random(0)
    return [f"{i}: " + " ".join(draw.choices(words, k=draw.randint(3, 30))) for i in range(count)]


def assert_same(one, other):
    """Bit for bit, through nested containers."""
    leaves, structure = tree_flatten(one)
    other_leaves, other_structure = tree_flatten(other)
    assert structure == other_structure
    for a, b in zip(leaves, other_leaves, strict=True):
        assert torch.equal(a, b) if torch.is_tensor(a) else a == b
