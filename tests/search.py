"""A seeded hill-climb for the matrix on which an engine comes nearest to breaking the contract."""

import math
import random
from typing import NamedTuple

import torch

from tests.accuracy import largest_singular_value, plain_iteration, relative_error


def _random(size, rank, generator):
    return torch.linalg.qr(torch.randn(size, rank, generator=generator, dtype=torch.float64)).Q


def _sparse(size, rank, generator):
    return torch.eye(size, rank, dtype=torch.float64)


def _paired(size, rank, generator):
    """Rows a + b and a - b, side by side, of halves a and b."""
    a, b = _sparse(size, rank, generator)[: size // 2 * 2].chunk(2)
    rows = torch.stack([a + b, a - b], 1).flatten(0, 1) / math.sqrt(2)
    return torch.nn.functional.pad(rows, (0, 0, 0, size % 2))


def _duplicated(size, rank, generator):
    """Each direction is constant on a block of lines."""
    return torch.nn.functional.one_hot(torch.arange(size) * rank // size, rank).double()


def _periodic(size, rank, generator):
    return _random(rank, rank, generator).repeat(-(-size // rank), 1)[:size]


def _signs(size, rank, generator):
    return torch.randn(size, rank, generator=generator, dtype=torch.float64).sign()


BASES = (_random, _sparse, _paired, _duplicated, _periodic, _signs)


class Recipe(NamedTuple):
    """Groups of equal singular values, between two bases."""

    counts: tuple[float, ...]  # each group's share of the rank, as a logarithm
    levels: tuple[float, ...]  # each group's value, as a logarithm
    rank: float  # over the shorter side, as a logarithm
    left: int
    right: int
    seed: int

    def matrix(self, rows, cols):
        generator = torch.Generator().manual_seed(self.seed)
        rank = max(1, round(min(rows, cols) * math.exp(min(self.rank, 0))))
        ends = torch.tensor(self.counts).softmax(0).cumsum(0) * rank
        group = torch.bucketize(torch.arange(rank), ends[:-1], right=True)
        left, right = (
            torch.nn.functional.normalize(BASES[kind](size, rank, generator), dim=0)
            for kind, size in ((self.left, rows), (self.right, cols))
        )
        return (left * torch.tensor(self.levels).exp()[group] @ right.T).float()

    def is_degenerate(self):
        """The tighter bound holds whatever the spectrum, given random rows and some rank."""
        return self.left != 0 or self.rank < math.log(1 / 4)

    def mutated(self, rng):
        size = rng.choice([0.01, 0.1, 0.5])

        def nudged(values):
            return tuple(v + rng.gauss(0, size) * (rng.random() < 0.5) for v in values)

        return self._replace(
            counts=nudged(self.counts),
            levels=nudged(self.levels),
            rank=nudged([self.rank])[0],
            seed=rng.randrange(2**31) if rng.random() < 0.2 else self.seed,
        )


def random_recipe(rng):
    return Recipe(
        tuple(sorted(rng.uniform(-5, 0) for _ in range(4))),
        (0.0, *sorted((rng.uniform(-8, 0) for _ in range(3)), reverse=True)),
        rng.choice([0.0, 0.0, rng.uniform(-6, 0)]),
        rng.randrange(len(BASES)),
        rng.choice([0, rng.randrange(len(BASES))]),
        rng.randrange(2**31),
    )


def badness(result, matrix, schedule, degenerate):
    """The overshoot and the error, each as a share of what the contract allows."""
    if not result.isfinite().all():
        return math.inf, math.inf
    largest = float(torch.linalg.matrix_norm(result.double(), 2))
    overshoot = (largest / largest_singular_value(schedule, 5) - 1) / 0.05
    exact = plain_iteration(matrix, torch.float64, schedule)
    rival = relative_error(plain_iteration(matrix, torch.bfloat16, schedule), exact)
    return overshoot, relative_error(result, exact) / max(0.1 if degenerate else 0.02, rival)


def worst_case(polar, shape, schedule, seed, starts, climbs):
    """The largest `badness` that was found, and its recipe. Up to 1 the contract holds.

    The worst of `starts` random recipes for the overshoot, and the worst for the error, are each
    changed `climbs` times.
    """
    rng = random.Random(seed)

    def judged(recipe):
        matrix = recipe.matrix(*shape)
        return badness(polar(matrix), matrix, schedule, recipe.is_degenerate()), recipe

    tried = [judged(random_recipe(rng)) for _ in range(starts)]
    found = []
    for aim in (0, 1):
        best = max(tried, key=lambda case: case[0][aim])
        for _ in range(climbs):
            best = max(best, judged(best[1].mutated(rng)), key=lambda case: case[0][aim])
        found.append((best[0][aim], best[1]))
    return found
