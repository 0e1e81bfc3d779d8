"""Image augmentation. torchvision's transforms draw from torch's global generator."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from benchmarks.recipes.data.base import Batch
from benchmarks.recipes.models.base import CLASSES

PADDING = 4
_DISTORT = v2.Compose([v2.RandAugment(2, 9), v2.ColorJitter(0.3, 0.3, 0.3)])
_ERASE = v2.RandomErasing(0.25)
_MIX = v2.RandomChoice(
    [v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(alpha=1.0, num_classes=CLASSES)]
)


def crop_and_flip(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each image's own crop of its padded self, mirrored half of the time, in one gather."""
    count, side = len(images), images.shape[-1]
    top, left = torch.randint(2 * PADDING + 1, (2, count), generator=generator)
    mirrored = torch.rand(count, 1, 1, 1, generator=generator) < 0.5
    windows = F.pad(images, [PADDING] * 4).unfold(2, side, 1).unfold(3, side, 1)
    crops = windows[torch.arange(count), :, top, left]
    return torch.where(mirrored, crops.flip(-1), crops)


def distort(images: Tensor) -> Tensor:
    # One at a time: given a batch, torchvision would treat all of it alike.
    return torch.stack([_DISTORT(image) for image in images])


def erase_and_mix(images: Tensor, labels: Tensor) -> Batch:
    return _MIX(torch.stack([_ERASE(image) for image in images]), labels)
