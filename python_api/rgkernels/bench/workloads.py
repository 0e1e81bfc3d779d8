"""The lists of matrices that one optimizer step updates, and random data for them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

# (fan-out, fan-in), or (count, fan-out, fan-in) for a stack that is one parameter.
Shape = tuple[int, ...]

CPU_WORKLOADS = ("mlp3", "small", "vit", "resnet18", "gpt2", "nanochat-d12")
WORKLOADS = (*CPU_WORKLOADS, "llama-1b", "moe")
GRADIENTS = ("power-law", "gaussian")


def default_workloads(device: torch.device) -> tuple[str, ...]:
    return CPU_WORKLOADS if device.type == "cpu" else WORKLOADS


def workload(name: str, device: torch.device) -> list[Shape]:
    """The shapes of the workload `name`. The 12-block models have 2 blocks on a CPU."""
    blocks = 2 if device.type == "cpu" else 12
    mlp = [(3072, 768), (768, 3072)]
    shapes: dict[str, Sequence[Shape]] = {
        "mlp3": [(512, 784), (512, 512)],
        "small": [(128, 128)] * 48,
        "vit": [(576, 192), (192, 192), (768, 192), (192, 768)] * 6,
        "resnet18": list(resnet18_layers().values()),
        "gpt2": [(2304, 768), (768, 768), *mlp] * blocks,
        "nanochat-d12": ([(768, 768)] * 4 + mlp) * blocks,
        "llama-1b": ([(2048, 2048), (512, 2048), (8192, 2048)] * 2 + [(2048, 8192)]) * 16,
        "moe": [(64, 768, 2048)] * 4,
    }
    if name not in shapes:
        raise ValueError(f"there is no workload {name!r}: choose from {', '.join(WORKLOADS)}")
    return list(shapes[name])


def resnet18_layers() -> dict[str, Shape]:
    """The 19 convolutions after the stem, each as the matrix that Muon sees."""
    layers: dict[str, Shape] = {}
    inputs = 64
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            layers[f"{block}.conv1"] = (width, 9 * inputs)
            layers[f"{block}.conv2"] = (width, 9 * width)
            if inputs != width:
                layers[f"{block}.downsample"] = (width, inputs)
            inputs = width
    return layers


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def shape_counts(shapes: Sequence[Shape]) -> dict[str, int]:
    return Counter(map(shape_text, shapes))


def plain_operations(shapes: Sequence[Shape]) -> int:
    """Operations in five Newton-Schulz steps of three full products each."""
    return _operations(shapes, 20, 10)


def gram_operations(shapes: Sequence[Shape]) -> int:
    """Operations in five steps of the Gram form with one restart, symmetric products halved."""
    return _operations(shapes, 6, 14)


def library_operations(shapes: Sequence[Shape]) -> int:
    """Operations in five steps of the Gram form with one restart, on full products."""
    return min(_operations(shapes, 8, 28), plain_operations(shapes))


def _operations(shapes: Sequence[Shape], oblong: int, square: int) -> int:
    sides = [(math.prod(shape[:-2]), *sorted(shape[-2:])) for shape in shapes]
    return sum(count * n * n * (oblong * m + square * n) for count, n, m in sides)


def exact_device(device: torch.device) -> torch.device:
    """Where to factorise, and to compute in float64. Apple's GPUs can do neither."""
    return torch.device("cpu") if device.type == "mps" else device


class Sampler:
    """Random float32 matrices on a device, in the same order for every sampler."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._basis = cache(self._new_basis)

    def gaussian(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def with_singular_values(self, values: Tensor, rows: int, cols: int) -> Tensor:
        """Matrices of one shape share their singular vectors, but pair them differently."""
        left = self._basis("left", rows, len(values))[:, self._order(len(values))]
        right = self._basis("right", cols, len(values))[:, self._order(len(values))]
        return (left * values) @ right.T

    def power_law(self, *shape: int) -> Tensor:
        """The i-th singular value of each matrix is 1/i: ill-conditioned, as real gradients are."""
        *stack, rows, cols = shape
        values = 1 / torch.arange(1, min(rows, cols) + 1, device=self.device)
        matrices = [self.with_singular_values(values, rows, cols) for _ in range(math.prod(stack))]
        return torch.stack(matrices).view(shape)

    def _order(self, size: int) -> Tensor:
        return self.gaussian(size).argsort()

    def _new_basis(self, side: str, size: int, rank: int) -> Tensor:
        columns = self.gaussian(size, rank).to(exact_device(self.device))
        return torch.linalg.qr(columns).Q.to(self.device)


@dataclass(frozen=True)
class Data:
    """Where a workload's tensors live, and what they hold."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    gradients: str = GRADIENTS[0]

    def draw(self, shapes: Sequence[Shape]) -> tuple[list[Tensor], list[Tensor]]:
        """Weights and gradients, the same on every call."""
        sampler = Sampler(self.device)
        gradient = sampler.gaussian if self.gradients == "gaussian" else sampler.power_law
        weights = [sampler.gaussian(*s).mul_(s[-1] ** -0.5).to(self.dtype) for s in shapes]
        return weights, [gradient(*shape).to(self.dtype) for shape in shapes]
