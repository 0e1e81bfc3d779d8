"""The polar step of a family, on the engine that was chosen for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rgkernels.backends import library
from rgkernels.backends.cuda import runtime, triton_engine
from rgkernels.backends.cuda.engine_rule import Policy
from rgkernels.backends.cuda.families import Family, padded
from rgkernels.backends.cuda.workspace import Placement, Workspace
from rgkernels.backends.fallback.polar import narrowed, stacked, without_autocast
from rgkernels.backends.float16 import UNIT, iterate_in_range
from rgkernels.core.plans import Plan


def iterate_workspace(workspace: Workspace) -> None:
    for family, piles in workspace.placement.families.items():
        stacks, spares = ([workspace.stack(pile, half) for pile in piles] for half in (0, 1))
        owed = [workspace.owed[pile.first : pile.first + pile.batch] for pile in piles]
        iterate(family, stacks, spares, owed, workspace.placement.policy)


def iterate(
    family: Family,
    stacks: Sequence[Tensor],
    spares: Sequence[Tensor],
    owed: Sequence[Tensor],
    policy: Policy,
) -> Sequence[Tensor]:
    """Take every step on padded stacks. The results are the `stacks` or the `spares`."""

    def take(plan: Plan) -> Sequence[Tensor]:
        nonlocal stacks, spares
        if family.is_whole:
            triton_engine.iterate_whole(stacks[0], plan)
        elif policy.table and (tile := family.choice.tile):
            tiling = policy.table.tilings[tile]
            stacks, spares = triton_engine.iterate(stacks, spares, plan, tile, tiling)
        else:
            stacks, spares = library.iterate(stacks, spares, plan, UNIT)
        return stacks

    with runtime.current(stacks[0].device), without_autocast(stacks[0].device):
        return iterate_in_range(take, family.plan, owed)


def polar_without_module(
    sources: Sequence[Tensor], targets: Sequence[Tensor], placement: Placement
) -> None:
    """A placement's polar step, a shape at a time, with torch to fill and to read the stacks."""
    for stack, outputs in stacked(sources, targets):
        batch, rows, cols = stack.shape
        family = placement.of_shape[rows, cols]
        wide, owed = narrowed(stack.float(), placement.policy.iteration)
        x = wide.new_zeros((batch, *padded((rows, cols), family.choice)), dtype=torch.float16)
        x[:, :rows, :cols] = wide
        (result,) = iterate(family, [x], [torch.empty_like(x)], [owed], placement.policy)
        torch.mul(result[:, :rows, :cols], owed.view(-1, 1, 1) / UNIT, out=wide)
        torch._foreach_copy_(outputs, wide.split([len(output) for output in outputs]))
