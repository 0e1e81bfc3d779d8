"""MNIST, Fashion-MNIST and CIFAR-10: their splits, the clients' shards, and batches."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets
from torchvision.datasets.utils import extract_archive

from benchmarks.recipes.config import RecipeError, Settings
from benchmarks.recipes.data.augmentation import crop_and_flip, distort, erase_and_mix
from benchmarks.recipes.data.base import SPLIT_SEED, Batch, Sampler, Source, digest

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
VALIDATION_SIZE = 5000
# name: loader, mean, deviation
DATASETS = {
    "mnist": (datasets.MNIST, (0.1307,), (0.3081,)),
    "fashion-mnist": (datasets.FashionMNIST, (0.2860,), (0.3530,)),
    "cifar10": (datasets.CIFAR10, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
}


def load_images(settings: Settings, source: Source) -> "Images":
    name = settings.dataset
    if name not in DATASETS:
        raise RecipeError(f"This recipe takes images: --dataset is one of {', '.join(DATASETS)}.")
    if name == "fashion-mnist" and (archives := list(DEBIAN_FASHION_MNIST.glob("*.gz"))):
        with tempfile.TemporaryDirectory() as root:
            raw = Path(root, "FashionMNIST", "raw")
            raw.mkdir(parents=True)
            for archive in archives:
                extract_archive(archive, raw)
            return Images(settings, *_read(name, Source(Path(root))))
    return Images(settings, *_read(name, source))


def _read(name: str, source: Source) -> list[Batch]:
    """The published training and test sets, as bytes of (image, channel, row, column)."""
    root = source.directory.expanduser()
    try:
        sets = [DATASETS[name][0](root, train, download=source.download) for train in (True, False)]
    except (RuntimeError, OSError) as error:
        reason = f"could not be downloaded ({error})" if source.download else f"is not in {root}"
        raise RecipeError(
            f"{name} {reason}. --download fetches it, and --data-dir names another folder. "
            "Every image recipe also runs with --dataset fashion-mnist, "
            "which `apt install dataset-fashion-mnist` provides."
        ) from error
    pixels = [torch.as_tensor(each.data) for each in sets]
    return [
        (images.view(*images.shape[:3], -1).permute(0, 3, 1, 2), torch.as_tensor(each.targets))
        for images, each in zip(pixels, sets, strict=True)
    ]


def split_indices(count: int) -> tuple[Tensor, Tensor]:
    """Which of the published training images train, and which validate."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(SPLIT_SEED))
    held_out = min(VALIDATION_SIZE, count // 10)
    return order[held_out:], order[:held_out]


def shard_indices(labels: Tensor, clients: int, kind: str | None, seed: int) -> list[Tensor]:
    """Each client's images: equal and random, or each class in Dirichlet(0.5) proportions."""
    random = np.random.default_rng(seed)
    if kind == "dirichlet":
        owners = np.empty(len(labels), dtype=np.int64)
        for label in labels.unique():
            members = (labels == label).numpy()
            shares = random.dirichlet([0.5] * clients)
            owners[members] = random.choice(clients, members.sum(), p=shares)
    else:
        owners = random.permutation(len(labels)) % clients
    shards = [torch.from_numpy(np.flatnonzero(owners == client)) for client in range(clients)]
    if not all(map(len, shards)):
        raise RecipeError(f"{len(labels)} training images leave one of {clients} clients none.")
    return shards


class Images:
    def __init__(self, settings: Settings, published_train: Batch, test: Batch) -> None:
        self.settings = settings
        _, mean, deviation = DATASETS[settings.dataset]
        if settings.dataset == "cifar10":
            deviation = settings.cifar_deviation or deviation
        self.mean, self.deviation = (255 * torch.tensor([mean, deviation]))[..., None, None]

        images, labels = published_train
        train, val = split_indices(len(labels))
        train = train[: settings.train_size]
        self.train = images[train], labels[train]
        splits = {"train": self.train, "val": (images[val], labels[val]), "test": test}
        self.input_shape = tuple(images.shape[1:])
        self.description = {
            "unit": "images",
            **{split: len(targets) for split, (_, targets) in splits.items()},
            "sha256": digest(tensor for split in splits.values() for tensor in split),
        }
        self.probes = {}
        for split, (inputs, targets) in splits.items():
            size = settings.eval_size or (len(val) if split == "train" else None)
            self.probes[split] = self.normalised(inputs[:size]), targets[:size]

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def sampler(self, seed: int, client: int) -> Sampler:
        shards = shard_indices(
            self.train[1], self.settings.clients or 1, self.settings.shards, seed
        )
        return ImageSampler(self, shards[client], seed, client)


class ImageSampler(Sampler):
    def __init__(self, data: Images, shard: Tensor, seed: int, client: int) -> None:
        super().__init__(seed, client)
        self.data, self.shard = data, shard

    def draw(self, size: int) -> Batch:
        settings = self.data.settings
        if settings.epochs:  # a batch does not reach into the next epoch
            left = len(self.queue) or len(self.shard)
            # Batch norm cannot train on one image, so a lone last one joins the batch before.
            size = left if left <= size + 1 else size
        chosen = self.shard[self.take(size, len(self.shard))]
        images, labels = (tensor[chosen] for tensor in self.data.train)
        if settings.augmentation:
            images = crop_and_flip(images, self.generator)
        if settings.augmentation == "strong":
            return erase_and_mix(self.data.normalised(distort(images)), labels)
        return self.data.normalised(images), labels
