"""The Newton-Schulz iteration on a workspace, as launches of the Triton kernels."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.schedule import UNIT, Run, growth, runs
from rgkernels.backends.cuda.tiles import TILINGS, WHOLE_TILES
from rgkernels.backends.cuda.workspace import Family, Pile, Workspace
from rgkernels.core.iteration import Iteration, Triple

_STEPS_A_LAUNCH = 5


class Stack(NamedTuple):
    """Padded float16 matrices, room for as many, and their levels."""

    x: Tensor
    spare: Tensor
    levels: Tensor


class _Symmetric(NamedTuple):
    rest: Tensor
    diagonal: Tensor


def iterate_workspace(workspace: Workspace) -> None:
    def stack(pile: Pile) -> Stack:
        return Stack(*workspace.halves(pile), workspace.levels[pile.first :])

    for family, piles in workspace.plan.families.items():
        iterate(family, [stack(pile) for pile in piles], workspace.iteration)


def iterate(family: Family, stacks: Sequence[Stack], iteration: Iteration) -> list[Tensor]:
    """Take every step. Returns the result of each stack, which is its `x` or its `spare`."""
    device = stacks[0].x.device
    with runtime.current(device):
        if family.whole:
            for stack in stacks:
                _iterate_whole(stack, family.tile, iteration)
        else:
            stacks = _iterate_in_tiles(family, stacks, iteration, device)
    return [stack.x for stack in stacks]


def _factored(step: Triple) -> Triple:
    """A step's aI + bR + cR^2 as a'I + c'R (R + b'I), on matrices in which 1 is UNIT."""
    a, b, c = step
    c = c if abs(c) > 1e-12 else 1e-12  # a cubic step, to far below rounding
    return a * UNIT, b / c * UNIT, c / UNIT


def _iterate_whole(stack: Stack, tile: int, iteration: Iteration) -> None:
    steps = iteration.steps
    for done in range(0, len(steps), _STEPS_A_LAUNCH):
        run = steps[done : done + _STEPS_A_LAUNCH]
        coefficients = (*chain(*map(_factored, run)), *[0.0] * 3 * (_STEPS_A_LAUNCH - len(run)))
        runtime.triton_kernels().all_steps[(len(stack.x),)](
            *(stack.x, stack.levels, len(run), coefficients, growth(steps[:done]), UNIT),
            STEPS=_STEPS_A_LAUNCH,
            TILE=tile,
            num_warps=WHOLE_TILES[tile],
            maxnreg=255 if tile <= 64 else None,  # or ptxas spills there, to fit one more block
        )


def _iterate_in_tiles(
    family: Family, stacks: Sequence[Stack], iteration: Iteration, device: torch.device
) -> Sequence[Stack]:
    """Gram Newton-Schulz (Dao AI Lab, 2026). A run of one step is the plain iteration."""
    products = _Products(family, sum(len(stack.x) for stack in stacks), device)
    r, z = products.empty(), products.empty()
    q, p = (z, z) if family.square else (products.empty(), products.empty())
    done: Run = ()
    for run in runs(iteration, family.square):
        products.gram(stacks, growth(done), r)
        for number, step in enumerate(run):
            factor = z if number else q
            products.symmetric(r, r, factor, _factored(step))
            if number:
                products.symmetric(q, z, p)
                q, p = p, q
            if number + 1 < len(run):
                products.symmetric(r, factor, p)
                products.symmetric(factor, p, r)
        products.multiply(stacks, growth(done), 1 / growth(run), q)
        stacks = [Stack(spare, x, levels) for x, spare, levels in stacks]
        done += run
    return stacks


class _Products:
    """The products of a family, whose `batch` Gram matrices are those of its stacks in turn."""

    def __init__(self, family: Family, batch: int, device: torch.device) -> None:
        self.side, self.tile, self.batch, self.device = family.side, family.tile, batch, device
        across = family.side // family.tile
        self.symmetric_tiles = across * (across + 1) // 2
        self.kernels = runtime.triton_kernels()
        depth, warps, stages = TILINGS[runtime.capability(device)[0]][family.tile]
        self.options: dict[str, Any] = {
            "TILE": family.tile,
            "DEPTH": depth,
            "num_warps": warps,
            "num_stages": stages,
        }

    def empty(self) -> _Symmetric:
        shape = (self.batch, self.side)
        return _Symmetric(
            torch.empty(*shape, self.side, dtype=torch.float16, device=self.device),
            torch.empty(shape, dtype=torch.float32, device=self.device),
        )

    def gram(self, stacks: Sequence[Stack], grown: float, r: _Symmetric) -> None:
        first = 0
        for x, _, levels in stacks:
            batch, rows, cols = x.shape
            self.kernels.gram[(batch * self.symmetric_tiles,)](
                x, levels, *r, first, rows, cols, grown, 1 / UNIT, TALL=rows > cols, **self.options
            )
            first += batch

    def symmetric(
        self, a: _Symmetric, b: _Symmetric, c: _Symmetric, terms: Triple = (0.0, 0.0, 1 / UNIT)
    ) -> None:
        """C = alpha A (B + beta I) + delta I, with `terms` (delta, beta, alpha): by default A B."""
        self.kernels.symmetric_product[(self.batch * self.symmetric_tiles,)](
            *a, *b, *c, self.side, *reversed(terms), **self.options
        )

    def multiply(self, stacks: Sequence[Stack], grown: float, shrink: float, q: _Symmetric) -> None:
        first = 0
        for x, spare, levels in stacks:
            batch, rows, cols = x.shape
            self.kernels.multiply[(x.numel() // self.tile**2,)](
                *(x, levels, *q, spare, first, rows, cols, grown, shrink, 1 / UNIT),
                TALL=rows > cols,
                **self.options,
            )
            first += batch
