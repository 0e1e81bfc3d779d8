import gzip
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.config import RecipeError
from benchmarks.recipes.data import Source, images, load_data
from benchmarks.recipes.data.augmentation import crop_and_flip
from tests.recipes.small import SIDE, small_runs, write_idx


@pytest.mark.parametrize("count", [60_000, 50_000])
def test_the_first_5000_of_the_permutation_validate_and_the_rest_train(count):
    train, val = images.split_indices(count)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(20260807))
    assert torch.equal(val, order[:5000])
    assert sorted(train.tolist() + val.tolist()) == list(range(count))


@pytest.mark.parametrize("kind", ["equal", "dirichlet"])
def test_shards_divide_the_training_set(kind):
    labels = torch.arange(5500) % 10
    shards = images.shard_indices(labels, 11, kind, seed=0)
    assert sorted(torch.cat(shards).tolist()) == list(range(5500))
    commonest = np.mean([labels[shard].bincount().max() / len(shard) for shard in shards])
    if kind == "equal":
        assert {len(shard) for shard in shards} == {500}
    assert (commonest > 0.25) == (kind == "dirichlet")


@pytest.mark.parametrize(("count", "sizes"), [(8, [4, 4]), (9, [4, 5]), (10, [4, 4, 2])])
def test_an_epoch_shows_each_image_once_and_never_alone(machine, count, sizes):
    data = load_data(small_runs("mnist-mlp3", train_size=count)[0].settings, machine.source)
    sampler = data.sampler(seed=0, client=0)
    for _ in range(2):
        batches = [sampler.draw(4)[0] for _ in sizes]
        assert list(map(len, batches)) == sizes
        assert torch.equal(
            torch.cat(batches).unique(dim=0), data.normalised(data.train[0]).unique(dim=0)
        )


def test_each_image_gets_its_own_crop_and_flip():
    image = torch.arange(1, 201, dtype=torch.uint8).view(2, 10, 10)
    padded = F.pad(image, [4] * 4)
    crops = [padded[:, top : top + 10, left : left + 10] for top in range(9) for left in range(9)]
    possible = torch.stack(crops + [crop.flip(-1) for crop in crops])
    drawn = crop_and_flip(image.expand(2000, -1, -1, -1), torch.Generator().manual_seed(0))
    assert torch.equal(drawn.unique(dim=0), possible.unique(dim=0))


def test_fashion_mnist_is_read_from_debians_archives(tmp_path, monkeypatch):
    write_idx(tmp_path / "debian")
    for path in list((tmp_path / "debian").iterdir()):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    monkeypatch.setattr(images, "DEBIAN_FASHION_MNIST", tmp_path / "debian")
    settings = RECIPES["cifar-vit"].settings({"dataset": "fashion-mnist"})
    data = load_data(settings, Source(tmp_path / "nothing"))
    assert [data.description[split] for split in ("train", "val", "test")] == [90, 10, 20]
    assert data.input_shape == (1, SIDE, SIDE)
    pixels, labels = data.probes["val"]
    brightest = pixels[torch.arange(10), 0, labels]
    torch.testing.assert_close(brightest, torch.full_like(brightest, (1 - 0.2860) / 0.3530))


@pytest.mark.parametrize(
    ("recipe", "deviation"),
    [("cifar-vit", (0.2470, 0.2435, 0.2616)), ("cifar-resnet", (0.2023, 0.1994, 0.2010))],
)
def test_cifar10_keeps_its_axes_and_takes_the_recipes_deviation(
    tmp_path, monkeypatch, recipe, deviation
):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    pixels = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
    batch = {"data": pixels.reshape(4, -1), "labels": [3, 1, 4, 1], "label_names": list("abcde")}
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    for name in (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch", "batches.meta"):
        (folder / name).write_bytes(pickle.dumps(batch))
    data = load_data(RECIPES[recipe].defaults, Source(tmp_path))
    mean, deviation = torch.tensor([(0.4914, 0.4822, 0.4465), deviation])[..., None, None]
    inputs, labels = data.probes["test"]
    torch.testing.assert_close(inputs, (torch.tensor(pixels) / 255 - mean) / deviation)
    assert labels.tolist() == [3, 1, 4, 1]
    assert data.sampler(0, 0).draw(8)[0].shape == (8, 3, 32, 32)


@pytest.mark.parametrize("name", images.DATASETS)
def test_a_missing_data_set_says_how_to_get_it(tmp_path, monkeypatch, name):
    monkeypatch.setattr(images, "DEBIAN_FASHION_MNIST", tmp_path)
    with pytest.raises(RecipeError, match=rf"{name} is not in .*--download.*apt install"):
        load_data(replace(RECIPES["mnist-mlp3"].defaults, dataset=name), Source(tmp_path))
