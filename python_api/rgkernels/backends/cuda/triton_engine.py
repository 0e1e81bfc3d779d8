"""The Triton engine: a plan as launches of the kernels, on padded float16 stacks."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgkernels.backends.cuda import runtime
from rgkernels.backends.cuda.families import WHOLE_TILES, gram_pieces
from rgkernels.backends.float16 import UNIT
from rgkernels.core.iteration import Triple
from rgkernels.core.pairs import Pair
from rgkernels.core.plans import Plan, steps_of
from rgkernels.core.tables import Tiling

_STEPS_A_LAUNCH = 5
# With the registers of fewer, a tile of 128 has no room for its addends.
_TWIN_WARPS = 8
# Triton 3.9 warns unless it is told, and plans to stop fusing by default.
_FUSED = {"enable_fp_fusion": True}


class _Symmetric(NamedTuple):
    rest: Tensor
    diagonal: Tensor


def iterate_whole(stack: Tensor, plan: Plan) -> None:
    """Take plain steps in place, on matrices of one tile."""
    steps, tile = steps_of(*plan), stack.shape[1]
    for done in range(0, len(steps), _STEPS_A_LAUNCH):
        some = steps[done : done + _STEPS_A_LAUNCH]
        coefficients = (*chain(*map(_factored, some)), *[0.0] * 3 * (_STEPS_A_LAUNCH - len(some)))
        runtime.triton_kernels().all_steps[(len(stack),)](
            *(stack, len(some), coefficients, UNIT),
            STEPS=_STEPS_A_LAUNCH,
            TILE=tile,
            num_warps=WHOLE_TILES[tile],
            maxnreg=_max_registers(tile),
            **_FUSED,
        )


def _max_registers(tile: int) -> int | None:
    """Left to itself, ptxas spills on a small tile, to fit one more block."""
    return 255 if tile <= 64 else None


def _factored(step: Triple) -> Triple:
    """A step's aI + bR + cR^2 as a'I + c'R (R + b'I), on matrices in which 1 is UNIT."""
    a, b, c = step
    return a * UNIT, b / _nonzero(c) * UNIT, _nonzero(c) / UNIT


def _nonzero(c: float) -> float:
    """The kernels factor c out. For a cubic step, this one is far below rounding."""
    return c if abs(c) > 1e-12 else 1e-12


def iterate(
    stacks: Sequence[Tensor], spares: Sequence[Tensor], plan: Plan, tile: int, tiling: Tiling
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """As `library.iterate`, in tiles."""
    products = _Products(stacks, tile, tiling)
    for run in plan:
        r, q = products.gram(stacks), None
        for number, (steps, pair) in enumerate(run, 1):
            h = products.pair(r, pair) if pair else products.step(r, steps[0])
            q = h if q is None else products.symmetric(q, h)
            if number < len(run):
                r = products.symmetric(h, products.symmetric(r, h))
        assert q is not None
        products.multiply(stacks, q, spares)
        stacks, spares = spares, stacks
    return stacks, spares


class _Products:
    """The products of a family, whose Gram matrices are those of its stacks in turn."""

    def __init__(self, stacks: Sequence[Tensor], tile: int, tiling: Tiling) -> None:
        self.side, self.tile = min(stacks[0].shape[1:]), tile
        self.batch, self.device = sum(map(len, stacks)), stacks[0].device
        across = self.side // tile
        self.symmetric_tiles = across * (across + 1) // 2
        self.kernels = runtime.triton_kernels()
        self.options: dict[str, Any] = {
            "TILE": tile,
            "DEPTH": tiling.depth,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
            "maxnreg": _max_registers(tile),
            **_FUSED,
        }

    def gram(self, stacks: Sequence[Tensor]) -> _Symmetric:
        r, first = self._empty(), 0
        for x in stacks:
            batch, rows, cols = x.shape
            (pieces, length), blocks = gram_pieces((rows, cols)), batch * self.symmetric_tiles
            options = {"TALL": rows > cols, **self.options}
            if pieces == 1:
                self.kernels.gram[(blocks,)](x, *r, first, rows, cols, 1 / UNIT, **options)
            else:
                parts = x.new_empty((blocks, pieces, self.tile**2), dtype=torch.float32)
                self.kernels.gram_parts[blocks, pieces](x, parts, rows, cols, length, **options)
                self.kernels.store_gram[(blocks,)](
                    parts.sum(1),
                    *r,
                    first,
                    self.side,
                    1 / UNIT,
                    TILE=self.tile,
                    num_warps=8,
                    **_FUSED,
                )
            first += batch
        return r

    def step(self, r: _Symmetric, step: Triple) -> _Symmetric:
        a, b, c = step
        return self.symmetric(r, r, _nonzero(c), of_a=b, constant=a)

    def pair(self, r: _Symmetric, pair: Pair) -> _Symmetric:
        """rgkernels/core/pairs.py has the formulas."""
        t = self.symmetric(r, r, of_a=pair.t)
        scale, of_t, of_r, constant = pair.b
        b = self.symmetric(t, r, scale, of_t, of_r, constant)
        twins = self._empty(2)
        weights = [(*terms[:3], terms[3] * UNIT) for terms in (pair.u, pair.v)]
        warps = max(self.options["num_warps"], _TWIN_WARPS * self.tile // 128)
        self.kernels.twin_squares[(self.batch * self.symmetric_tiles,)](
            *(*b, *t, *r, *twins, self.side, 1 / UNIT, *weights),
            **self.options | {"num_warps": warps},
        )
        u, v = map(_Symmetric, twins.rest.chunk(2), twins.diagonal.chunk(2))
        return self.symmetric(u, v, constant=pair.p[1], addend=(pair.p[0], t))

    def symmetric(
        self,
        a: _Symmetric,
        b: _Symmetric,
        scale: float = 1.0,
        of_a: float = 0.0,
        of_b: float = 0.0,
        constant: float = 0.0,
        addend: tuple[float, _Symmetric] | None = None,
    ) -> _Symmetric:
        """scale A B + of_a A + of_b B + constant I, and a multiple of a third matrix."""
        c, alpha = self._empty(), scale / UNIT
        weight, third = addend or (0.0, a)
        self.kernels.symmetric_product[(self.batch * self.symmetric_tiles,)](
            *(*a, *b, *third, *c, self.side, alpha),
            (of_a / alpha, of_b / alpha, weight / alpha, constant * UNIT),
            THIRD=addend is not None,
            **self.options,
        )
        return c

    def multiply(self, stacks: Sequence[Tensor], q: _Symmetric, spares: Sequence[Tensor]) -> None:
        first = 0
        for x, y in zip(stacks, spares, strict=True):
            batch, rows, cols = x.shape
            self.kernels.multiply[(x.numel() // self.tile**2,)](
                x, *q, y, first, rows, cols, 1 / UNIT, TALL=rows > cols, **self.options
            )
            first += batch

    def _empty(self, stacks: int = 1) -> _Symmetric:
        shape = (stacks * self.batch, self.side)
        return _Symmetric(
            torch.empty(*shape, self.side, dtype=torch.float16, device=self.device),
            torch.empty(shape, dtype=torch.float32, device=self.device),
        )
