"""The two ways in which tokens become rows of a batch."""

from bisect import bisect_left, insort
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.recipes.data.base import Batch, Sampler

POOL_SIZE = 1000


class Tokens(NamedTuple):
    ids: Tensor
    edges: list[int]  # document i is ids[edges[i] : edges[i + 1]]


class RowSampler(Sampler):
    def __init__(self, tokens: Tokens, context: int, seed: int) -> None:
        super().__init__(seed)
        self.tokens, self.length = tokens, context + 1

    def draw(self, size: int) -> Batch:
        rows = torch.stack([self.row() for _ in range(size)])
        return rows[:, :-1], rows[:, 1:]

    def row(self) -> Tensor:
        raise NotImplementedError


class WindowSampler(RowSampler):
    """Each row starts at a random offset."""

    def row(self) -> Tensor:
        offsets = len(self.tokens.ids) - self.length + 1
        start = int(torch.randint(offsets, (), generator=self.generator))
        return self.tokens.ids[start : start + self.length].long()


class BestFitSampler(RowSampler):
    """Each row takes the longest waiting documents that fit; if none does, the shortest is cut."""

    def __init__(self, tokens: Tokens, context: int, seed: int) -> None:
        super().__init__(tokens, context, seed)
        self.pool: list[tuple[int, int]] = []  # (length, start), in order

    def row(self) -> Tensor:
        ids, edges = self.tokens
        documents = len(edges) - 1
        pieces, room = [], self.length
        while room:
            for i in self.take(min(POOL_SIZE, documents) - len(self.pool), documents).tolist():
                insort(self.pool, (edges[i + 1] - edges[i], edges[i]))
            fitting = bisect_left(self.pool, (room + 1, 0))
            length, start = self.pool.pop(max(0, fitting - 1))
            pieces.append(ids[start : start + min(length, room)].long())
            room -= len(pieces[-1])
        return torch.cat(pieces)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pool": list(self.pool)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.pool = list(state["pool"])
