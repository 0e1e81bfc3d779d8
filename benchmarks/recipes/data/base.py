"""What images and text have in common."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

SPLITS = ("train", "val", "test")
SPLIT_SEED = 20260807
Batch = tuple[Tensor, Tensor]  # inputs, targets


@dataclass(frozen=True)
class Source:
    """Where this machine keeps data. None of it goes into a record."""

    directory: Path = Path("~/.cache/rgkernels/data")
    download: bool = False
    text_folder: Path | None = None


class Sampler:
    """Endless batches, in an order that its own generator and a queue of indices decide."""

    def __init__(self, seed: int, client: int = 0) -> None:
        # Hashed, so that the order shares no random numbers with the weights of the same seed.
        mixed = np.random.SeedSequence([seed, client]).generate_state(1).item()
        self.generator = torch.Generator().manual_seed(mixed)
        self.queue = torch.empty(0, dtype=torch.long)

    def draw(self, size: int) -> Batch:
        raise NotImplementedError

    def take(self, count: int, population: int) -> Tensor:
        """The next `count` indices, from one shuffle of `population` after another."""
        while len(self.queue) < count:
            shuffled = torch.randperm(population, generator=self.generator)
            self.queue = torch.cat([self.queue, shuffled])
        taken, self.queue = self.queue[:count], self.queue[count:]
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.get_state(), "queue": self.queue.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["generator"])
        self.queue = state["queue"]


class Data(Protocol):
    description: dict[str, Any]  # the sizes of the splits, and a digest of their contents
    input_shape: tuple[int, ...]
    probes: dict[str, Batch]  # what is evaluated, for each of SPLITS

    def sampler(self, seed: int, client: int) -> Sampler: ...


def digest(tensors: Iterable[Tensor]) -> str:
    sha = hashlib.sha256()
    for tensor in tensors:
        sha.update(tensor.contiguous().numpy().data)
    return sha.hexdigest()
