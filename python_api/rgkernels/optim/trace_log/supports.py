"""Which matrices the wrapper corrects, and at which rank."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from rgkernels.core.correction import check_rank
from rgkernels.distributed.gather import map_gathered
from rgkernels.optim.trace_log.weights import HeldWeights, Weight
from rgkernels.spectral.analysis import Selection, shared_spectra
from rgkernels.spectral.layers import NO_LAYERS, UNKNOWN_LAYOUT, Index, has_rows, matrix_name
from rgkernels.spectral.table import ALL_ZEROS, Spectrum

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MANUAL, WATCHED = "manual", "weightwatcher_midpoint"
FROZEN = "frozen"


class Support(NamedTuple):
    """What is known of a matrix between two analyses."""

    rank: int | None
    source: str  # a row's `ecs_backend`
    reason: str = ""  # why it has no rank


REMOVED = Support(None, MANUAL)

# One weight's supports. Its indices all have one length, so no two of the matrices overlap.
WeightSupports = dict[Index, Support]


class Supports:
    """Each matrix's `Support`, by the key of its weight."""

    def __init__(self, weights: HeldWeights, ridge: float) -> None:
        self.by_key: dict[str, WeightSupports] = {}
        self._weights, self._ridge = weights, ridge

    def items(self) -> Iterator[tuple[Weight, WeightSupports]]:
        """In the base's order, without the matrices that the user has removed."""
        for key, weight in self._weights.current().items():
            own = sorted(self.by_key.get(key, {}).items())
            if kept := {index: support for index, support in own if support != REMOVED}:
                yield weight, kept

    def ranks(self) -> dict[str, int]:
        return {
            matrix_name(weight.name, index): support.rank
            for weight, own in self.items()
            for index, support in own.items()
            if support.rank
        }

    def layers(self) -> list[Weight]:
        """The weights that WeightWatcher covers."""
        layers = [weight for weight in self._weights.current().values() if has_rows(weight.reading)]
        if not layers:
            raise ValueError(
                f"TraceLogRG has nothing to analyze: among the base optimizer's parameters, "
                f"{NO_LAYERS}. Pass watch_every_steps=None, and name matrices in set_supports()."
            )
        return layers

    def set_ranks(self, ranks: Mapping[str, int | None]) -> None:
        named = self._weights.by_name()
        chosen = []
        for name, rank in ranks.items():
            weight, indices = self._matrices_named(name, named)
            support = REMOVED
            if rank is not None:
                shape = weight.param.shape[len(indices[0]) :]
                support = Support(check_rank(rank, shape, repr(name)), MANUAL)
            chosen.append((weight, dict.fromkeys(indices, support)))
        for weight, supports in chosen:
            self._update(weight, supports)

    def analyze_all(
        self, automatic: bool, process_group: "ProcessGroup | None"
    ) -> dict[str, Spectrum]:
        """Give each matrix its midpoint rank.

        An `automatic` analysis keeps the user's ranks, and waits for a frozen weight to thaw.
        """
        wanted = [(weight, weight.indices) for weight in self.layers()]
        return self._analyze(wanted, automatic, process_group)

    def analyze_new(self, process_group: "ProcessGroup | None") -> dict[str, Spectrum]:
        """Analyze what has joined the base, thawed, or left zero since the last analysis."""
        layers = self.layers()
        woken = self._woken(layers, process_group)
        wanted = []
        for weight in layers:
            own = self.by_key.get(weight.key, {})
            if not own:
                wanted.append((weight, weight.indices))
            elif not weight.is_frozen:
                thawed = [index for index, support in own.items() if support.reason == FROZEN]
                if indices := thawed + woken.get(weight.key, []):
                    wanted.append((weight, indices))
        return self._analyze(wanted, True, process_group) if wanted else {}

    def _analyze(
        self,
        wanted: Sequence[tuple[Weight, Sequence[Index]]],
        automatic: bool,
        process_group: "ProcessGroup | None",
    ) -> dict[str, Spectrum]:
        selections = [
            Selection(weight.name, [], FROZEN)
            if automatic and weight.is_frozen and indices
            else Selection(weight.name, indices, UNKNOWN_LAYOUT)
            for weight, indices in wanted
        ]
        tensors = [weight.param for weight, _ in wanted]
        spectra = shared_spectra(selections, tensors, False, self._ridge, process_group)
        for (weight, indices), selection in zip(wanted, selections, strict=True):
            found = {}
            for index in indices or [()]:
                row, _ = spectra[matrix_name(weight.name, index if selection.indices else ())]
                rank = row.get("midpoint_rank")
                found[index] = Support(rank, WATCHED, "" if rank else row["status"])
            own = self.by_key.get(weight.key, {})
            manual = {index: support for index, support in own.items() if support.source == MANUAL}
            self._update(weight, found)
            if manual and (automatic or not indices):
                self._update(weight, manual)
        return spectra

    def _woken(
        self, layers: list[Weight], process_group: "ProcessGroup | None"
    ) -> dict[str, list[Index]]:
        """The matrices that were all zeros and no longer are."""
        asleep = []
        for weight in layers:
            own = self.by_key.get(weight.key, {})
            if indices := [index for index, support in own.items() if support.reason == ALL_ZEROS]:
                asleep.append((weight, indices))

        def moved(numbers: Sequence[int], wholes: Sequence[Sequence[Tensor]]) -> list[list[Index]]:
            return [
                [index for index in asleep[number][1] if whole[index].any()]
                for number, (whole,) in zip(numbers, wholes, strict=True)
            ]

        tensors = [(weight.param.detach(),) for weight, _ in asleep]
        woken = map_gathered(moved, tensors, process_group=process_group) if asleep else []
        return {weight.key: indices for (weight, _), indices in zip(asleep, woken, strict=True)}

    def _update(self, weight: Weight, supports: WeightSupports) -> None:
        """Supports that divide the weight in another way make room."""
        depth = len(next(iter(supports)))
        own = self.by_key.get(weight.key, {})
        self.by_key[weight.key] = {i: s for i, s in own.items() if len(i) == depth} | supports

    def _matrices_named(self, name: str, named: dict[str, Weight]) -> tuple[Weight, list[Index]]:
        prefix = f"{name}." if name else ""
        for candidate in (name, f"{prefix}weight", f"{prefix}in_proj_weight"):
            if weight := named.get(candidate):
                return weight, weight.indices or [()]
        if weight := named.get(stack := str(name).rpartition("[")[0]):
            for index in weight.indices:
                if matrix_name(stack, index) == name:
                    return weight, [index]
        weights = sorted(self._weights.current().values(), key=lambda w: not has_rows(w.reading))
        examples = [matrix_name(w.name, w.indices[-1] if w.indices else ()) for w in weights[:3]]
        raise ValueError(
            f"{name!r} names no parameter or layer that the base optimizer holds. "
            f"Names look like {', '.join(map(repr, examples))}."
        )
