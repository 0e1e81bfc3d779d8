"""The model's weights that the base optimizer holds, followed through changes to its groups."""

from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from rgkernels.models.reading import Reading
from rgkernels.spectral.layers import Index, Model, matrix_indices, parameters_of, reusable


class Weight(NamedTuple):
    """A parameter, as the base holds it now."""

    param: Tensor
    names: tuple[str, ...]  # as the model gave them
    reading: Reading
    place: int  # among the parameters of all groups, as torch numbers them in a checkpoint
    indices: list[Index]  # of its matrices; none if its layout is unknown

    @property
    def key(self) -> str:
        """What stays the same when it is regrouped, sharded or wrapped."""
        return self.reading.name

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_frozen(self) -> bool:
        return not self.param.requires_grad and self.param.grad is None


class HeldWeights:
    """A load may regroup the base's parameters, and a framework may replace them by DTensors."""

    def __init__(self, base: Optimizer, model: Model) -> None:
        self._base, self._model = base, reusable(model)
        self._listed: list[tuple[Tensor, int | None]] = []  # each place's parameter and batch_dims
        self._weights: dict[str, Weight] = {}
        if not self.current():
            raise ValueError(
                "The base optimizer holds none of the model's parameters: pass the model that it "
                "was built from."
            )

    def current(self) -> dict[str, Weight]:
        """By key, in the base's order. The model is read again only if the groups have changed."""
        listed = [
            (param, group.get("batch_dims") if group.get("use_muon", True) else None)
            for group in self._base.param_groups
            for param in group["params"]
        ]
        if len(listed) != len(self._listed) or any(
            now[0] is not then[0] or now[1] != then[1]
            for now, then in zip(listed, self._listed, strict=True)
        ):
            self._weights, self._listed = self._found(listed), listed
        return self._weights

    def by_name(self) -> dict[str, Weight]:
        """Under each name of a tied weight, with and without the wrappers' parts."""
        weights = self.current().values()
        plain = {name: weight for weight in weights for name in weight.reading.names}
        return plain | {name: weight for weight in weights for name in weight.names}

    def _found(self, listed: list[tuple[Tensor, int | None]]) -> dict[str, Weight]:
        # Weights that were known come first, since FSDP swaps the model's for a while.
        known = {one.tensor: (one.names, one.reading) for one in parameters_of(self._model)}
        known |= {old.param: (old.names, old.reading) for old in self._weights.values()}
        held = {param for param, _ in listed}
        gone = {old.place: old for old in self._weights.values() if old.param not in held}
        weights: dict[str, Weight] = {}
        for place, (param, batch_dims) in enumerate(listed):
            if param in known:
                names, reading = known[param]
            elif place in gone and gone[place].reading.shape == param.shape:
                # Named parameters are a snapshot, which knows nothing of their replacements.
                names, reading = gone[place].names, gone[place].reading
            else:
                continue
            weight = Weight(param, names, reading, place, matrix_indices(reading, batch_dims))
            weights.setdefault(weight.key, weight)
        return weights
