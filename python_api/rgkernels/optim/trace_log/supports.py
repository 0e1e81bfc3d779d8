"""Which layers the wrapper corrects, and at which rank."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from rgkernels.core.correction import check_rank
from rgkernels.distributed.gather import map_gathered
from rgkernels.optim.trace_log.records import Support
from rgkernels.spectral.analysis import ALL_ZEROS, Spectrum, spectra_of
from rgkernels.spectral.layers import NO_LAYERS, Model, layer_weights, named_tensors, reusable

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MANUAL, WATCHED = "manual", "weightwatcher_midpoint"


class Supports:
    """Each layer's `Support`, by the parameter's place in the optimizer.

    That is how torch keys a checkpoint's state, so ranks too load into a model with other names.
    """

    def __init__(self, base: Optimizer, model: Model, ridge: float) -> None:
        self.by_index: dict[int, Support] = {}
        self.names: dict[int, str] = {}
        self._indices: dict[str, int] = {}  # under each of a tied parameter's names
        self._layers: set[int] = set()
        self._base, self._model = base, reusable(model)
        self._ridge = ridge
        self._find_names()
        if not self.names:
            raise ValueError(
                "The base optimizer holds none of the model's parameters: pass the model that it "
                "was built from."
            )

    def params(self) -> list[Tensor]:
        return [param for group in self._base.param_groups for param in group["params"]]

    def ranks(self) -> dict[str, int]:
        return {self.names[i]: support.rank for i, support in self.items() if support.rank}

    def items(self) -> list[tuple[int, Support]]:
        return sorted(self.by_index.items())

    def layers(self) -> list[int]:
        """The layers that WeightWatcher covers."""
        self._find_names()
        if not self._layers:
            raise ValueError(
                f"TraceLogRG has nothing to analyze: among the base optimizer's parameters, "
                f"{NO_LAYERS}. Pass watch_every_steps=None, and name matrices in set_supports()."
            )
        return sorted(self._layers)

    def set_ranks(self, ranks: Mapping[str, int | None]) -> None:
        self._find_names()
        params = self.params()
        chosen = {}
        for name, rank in ranks.items():
            index = self._index_of(name)
            chosen[index] = (
                None if rank is None else check_rank(rank, params[index].shape, repr(name))
            )
        for index, rank in chosen.items():
            if rank is None:
                self.by_index.pop(index, None)
            else:
                self.by_index[index] = Support(rank, MANUAL)

    def analyze(
        self, indices: list[int], process_group: "ProcessGroup | None"
    ) -> dict[str, Spectrum]:
        """Give these layers their midpoint ranks."""
        params = self.params()
        weights = {self.names[index]: params[index] for index in indices}
        spectra = spectra_of(weights, False, self._ridge, process_group)
        for index, (row, _) in zip(indices, spectra.values(), strict=True):
            rank = row.get("midpoint_rank")
            self.by_index[index] = Support(rank, WATCHED, "" if rank else row["status"])
        return spectra

    def analyze_woken(self, process_group: "ProcessGroup | None") -> None:
        """Analyze the layers that were all zeros and no longer are."""
        if asleep := [i for i, support in self.items() if support.reason == ALL_ZEROS]:
            params = self.params()
            awake = map_gathered(
                lambda _, wholes: [bool(weight.any()) for (weight,) in wholes],
                [(params[index].detach(),) for index in asleep],
                process_group=process_group,
            )
            if woken := [index for index, is_awake in zip(asleep, awake, strict=True) if is_awake]:
                self.analyze(woken, process_group)

    def checked(self, saved: dict[int, Support]) -> dict[int, Support]:
        """A checkpoint's supports, if they fit this model."""
        self._find_names()
        params = self.params()
        for index, support in saved.items():
            if index not in self.names:
                raise ValueError(
                    f"The checkpoint has a layer at parameter {index}, which is not the model's: "
                    "load a checkpoint of this model with these groups."
                )
            if support.rank is not None:
                check_rank(support.rank, params[index].shape, f"Loaded {self.names[index]!r}")
        return saved

    def _find_names(self) -> None:
        """Groups may have been added since. Older names stay: FSDP swaps parameters for a while."""
        places = {param: index for index, param in enumerate(self.params())}
        for name, param in named_tensors(self._model).items():
            if (index := places.get(param)) is not None:
                self._indices[name] = index
                self.names.setdefault(index, name)
        self._layers |= {places[w] for w in layer_weights(self._model).values() if w in places}

    def _index_of(self, name: str) -> int:
        prefix = f"{name}." if name else ""
        for candidate in (name, f"{prefix}weight", f"{prefix}in_proj_weight"):
            if candidate in self._indices:
                return self._indices[candidate]
        examples = [self.names[index] for index in sorted(self._layers or self.names)[:3]]
        raise ValueError(
            f"{name!r} names no parameter or layer that the base optimizer holds. "
            f"Names look like {', '.join(map(repr, examples))}."
        )
