"""The MLP and the convolutional networks, for square images of any size."""

import torch
from torch import Tensor, nn

from benchmarks.recipes.models.base import CLASSES, Model


class MLP3(Model):
    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channels * side**2, 512)
        self.fc2 = nn.Linear(512, 512)
        self.head = nn.Linear(512, CLASSES)
        for layer in (self.fc1, self.fc2):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        nn.init.xavier_uniform_(self.head.weight)
        for layer in (self.fc1, self.fc2, self.head):
            nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.fc2(self.fc1(images.flatten(1)).relu()).relu())


class ConvNet(Model):
    def __init__(self, layers: list[nn.Module], features: int) -> None:
        super().__init__()
        # Channels last takes CNN2 through a batch in 0.6 of the time on a CPU.
        self.body = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.head = nn.Linear(features, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images.to(memory_format=torch.channels_last)))


class Residual(nn.Module):
    def __init__(self, *branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = nn.Sequential(*branch)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _normed(fan_in: int, fan_out: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(fan_in, fan_out, size, stride, padding=size // 2, bias=False)
    return [conv, nn.BatchNorm2d(fan_out)]


def _unit(fan_in: int, fan_out: int, stride: int = 1) -> list[nn.Module]:
    return [*_normed(fan_in, fan_out, stride=stride), nn.ReLU(inplace=True)]


class CNN2(ConvNet):
    def __init__(self, channels: int, side: int) -> None:
        layers: list[nn.Module] = []
        for conv in (nn.Conv2d(channels, 64, 5, padding=2), nn.Conv2d(64, 128, 5)):
            # ReLU commutes with the pool, and after it has a quarter of the work.
            layers += [conv, nn.BatchNorm2d(conv.out_channels), nn.MaxPool2d(2), nn.ReLU()]
        features = 128 * ((side // 2 - 4) // 2) ** 2
        layers += [nn.Flatten(), nn.Linear(features, 120), nn.BatchNorm1d(120), nn.ReLU()]
        super().__init__(layers, 120)


class ResNet9(ConvNet):
    def __init__(self, channels: int, side: int) -> None:
        layers = [*_unit(channels, 64), *_unit(64, 128), nn.MaxPool2d(2)]
        layers += [Residual(*_unit(128, 128), *_unit(128, 128))]
        layers += [*_unit(128, 256), nn.MaxPool2d(2), *_unit(256, 512), nn.MaxPool2d(2)]
        layers += [Residual(*_unit(512, 512), *_unit(512, 512))]
        super().__init__([*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 512)


class ResNet18(ConvNet):
    def __init__(self, channels: int, side: int) -> None:
        layers, fan_in = _unit(channels, 64), 64
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = width // fan_in
            shortcut = nn.Sequential(*_normed(fan_in, width, 1, stride)) if stride > 1 else None
            branch = [*_unit(fan_in, width, stride), *_normed(width, width)]
            layers += [Residual(*branch, shortcut=shortcut), nn.ReLU(inplace=True)]
            fan_in = width
        super().__init__([*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1)], 512)
