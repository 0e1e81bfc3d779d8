"""What every back end provides. Each is a package with these functions.

A call's tensors are checked, not empty, and on one device. Back ends run under `torch.no_grad`.
A *stack* is a (batch, rows, cols) view whose last stride is 1.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rgkernels.core.adamw import AdamWSettings, AdamWSlot
from rgkernels.core.correction import Correction, Layer
from rgkernels.core.iteration import Iteration
from rgkernels.core.operands import Settings, Slot
from rgkernels.core.plans import Plan, plan_text


class Engine(NamedTuple):
    """What takes a matrix's polar step, and how."""

    name: str
    plan: Plan
    tile: int | None = None

    def __str__(self) -> str:
        tiles = f" in tiles of {self.tile}" if self.tile else ""
        return f"{self.name}{tiles} ({plan_text(self.plan)})" if self.plan else self.name


class Backend(Protocol):
    ENGINES: tuple[str, ...]  # those that can be asked for

    def unavailable(self, device: torch.device) -> str | None:
        """Why this back end cannot run on `device`, or None if it can."""

    def describe(self, device: torch.device, to_the_bit: bool) -> str:
        """What its choice of engines depends on, and perhaps all that the last bit does."""

    def engines(self, stacks: Sequence[Tensor], iteration: Iteration) -> list[Engine]:
        """The engine of each stack, if they were one call's. It reads none of their entries."""

    def prepare(self, slots: Sequence[Slot], settings: Settings) -> None:
        """Advance the momentum, and write before(M) to each slot's `direction`."""

    def polar(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], iteration: Iteration
    ) -> None:
        """Write polar of each stack to its target, which has its dtype and may be itself."""

    def apply(self, slots: Sequence[Slot], settings: Settings) -> None:
        """Decay and move each parameter along after(`direction`), which may be overwritten."""

    def step(self, slots: Sequence[Slot], settings: Settings) -> None:
        """Prepare, polar and apply, in a bounded workspace. The slots have no `direction`."""

    def adamw_step(self, slots: Sequence[AdamWSlot], settings: AdamWSettings) -> None:
        """AdamW on dense 16-bit parameters, rounded stochastically. The step is counted already."""

    def ef21_update(self, estimators: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """E <- E + mean|Y - E| sign(Y - E) for each matrix of each stack. E is 32 or 64 bits."""

    def pack_signs(
        self,
        sources: Sequence[Tensor],
        bits: Sequence[Tensor],
        scales: Sequence[Tensor],
        keys: Sequence[int],
    ) -> None:
        """Write each flat source's signs to `bits` and its mean magnitude to its 0-D scale.

        Entry i is bit i % 8 of byte i // 8, set for plus; spare bits are clear. A zero takes the
        top bit of `random_bits(key, i)`. A scale has its source's compute dtype.
        """

    def unpack_signs(
        self, bits: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> None:
        """Write +-scale to each flat target."""

    def vote_signs(
        self,
        ballots: Sequence[Tensor],
        scales: Sequence[Tensor],
        bits: Sequence[Tensor],
        keys: Sequence[int],
    ) -> None:
        """Write the majority of each (voters, bytes) block of packed signs to its `bits`.

        Each voter has a scale, and abstains if that is 0. A tie is broken as `pack_signs` does a
        zero. Blocks and scales may have any stride from voter to voter.
        """

    def add_signs(
        self, ballots: Sequence[Tensor], scales: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> None:
        """Add the voters' mean of +-scale to each flat target, which has the scales' dtype."""

    def trace_log_normals(self, layers: Sequence[Layer], rule: Correction) -> None:
        """Write each layer's `normal`, and the geometry of its `record`. It has no `param`."""

    def trace_log_project(self, layers: Sequence[Layer], rule: Correction) -> None:
        """Complete each `record`, and add its factor times the `normal` to the `param`."""

    def trace_log_correct(self, layers: Sequence[Layer], rule: Correction) -> None:
        """Normals and projection, in a bounded workspace. The layers have no `normal`."""
