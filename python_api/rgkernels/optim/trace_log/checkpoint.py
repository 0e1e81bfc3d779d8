"""The wrapper's part of a checkpoint: one JSON string in the base's first group.

`torch.distributed.checkpoint` drops other top-level keys, and cannot load keys that come and go.
When it flattens, it restores only the keys that the live groups have, so the first reserves it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from torch.optim.optimizer import StateDict

from rgkernels.core.correction import check_rank
from rgkernels.optim.trace_log.records import Matrix
from rgkernels.optim.trace_log.supports import Support, WeightSupports
from rgkernels.optim.trace_log.weights import HeldWeights, Weight

_KEY = "trace_log_rg"
_VERSION = 2

Group = dict[str, Any]


@dataclass
class Clocks:
    step: int = 0  # steps taken
    was_due: bool = False
    watched_before: int | None = None  # the step that the last analysis came before


class OwnState(NamedTuple):
    clocks: Clocks
    supports: dict[str, WeightSupports]
    corrected: set[Matrix]


def reserve_key(groups: Sequence[Group]) -> None:
    """Put the empty key in the first of the live `groups`, and in no other."""
    for group in groups[1:]:
        group.pop(_KEY, None)
    groups[0][_KEY] = ""


def with_own_state(saved: StateDict, own: OwnState, weights: Mapping[str, Weight]) -> StateDict:
    """The base's checkpoint `saved`, with the wrapper's state added."""
    entries = [
        {
            "name": key,
            "place": weight.place,
            "matrices": [
                {"index": index, **support._asdict(), "corrected": (key, index) in own.corrected}
                for index, support in own.supports[key].items()
            ],
        }
        for key, weight in weights.items()
        if key in own.supports
    ]
    text = json.dumps({"version": _VERSION, "clocks": asdict(own.clocks), "weights": entries})
    first, *others = saved["param_groups"]
    return {**saved, "param_groups": [{**first, _KEY: text}, *others]}


def split(saved: StateDict) -> tuple[StateDict, dict[str, Any] | None]:
    """The base's checkpoint, and the wrapper's part in today's version, if there is one."""
    groups = [dict(group) for group in saved["param_groups"]]
    texts = [text for group in groups if (text := group.pop(_KEY, ""))]
    own = json.loads(texts[0]) if texts else None
    if own and own["version"] > _VERSION:
        raise ValueError("This checkpoint is from a later rgkernels: upgrade to load it.")
    if own and own["version"] == 1:
        own = _from_version_1(own, groups)
    return {**saved, "param_groups": groups}, own


def _from_version_1(own: dict[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """It had one rank for each parameter, by place. The groups may have the names."""
    names = [name for g in groups for name in g.get("param_names") or [None] * len(g["params"])]
    entries = [
        {
            "name": dict(enumerate(names)).get(int(place)),
            "place": int(place),
            "matrices": [{"index": (), **support, "corrected": int(place) in own["corrected"]}],
        }
        for place, support in own["supports"].items()
    ]
    return {"clocks": own["clocks"], "weights": entries}


def resolved(own: dict[str, Any], weights: HeldWeights) -> OwnState:
    """The wrapper's part, for the weights of a base that has loaded its own.

    They are matched by name. A model with other names takes them by place, as torch does its state.
    """
    named = weights.by_name()
    placed = {weight.place: weight for weight in weights.current().values()}
    by_name = all(entry["name"] in named for entry in own["weights"])
    state = OwnState(Clocks(**own["clocks"]), {}, set())
    for entry in own["weights"]:
        weight = named[entry["name"]] if by_name else placed.get(entry["place"])
        if weight is None:
            raise ValueError(
                f"The checkpoint has a layer at parameter {entry['place']}, which is not the "
                "model's: load a checkpoint of this model with these groups."
            )
        state.supports[weight.key] = supports = {}
        for matrix in entry["matrices"]:
            index = tuple(matrix["index"])
            supports[index] = Support(matrix["rank"], matrix["source"], matrix["reason"])
            _check_fit(weight, index, matrix["rank"])
            if matrix["corrected"]:
                state.corrected.add((weight.key, index))
    return state


def _check_fit(weight: Weight, index: tuple[int, ...], rank: int | None) -> None:
    shape = weight.param.shape
    if index and (len(index) + 2 > len(shape) or any(map(int.__ge__, index, shape))):
        raise ValueError(
            f"The checkpoint has a matrix {list(index)} in {weight.name!r}, whose shape is "
            f"{tuple(shape)}: load a checkpoint of this model."
        )
    if rank is not None:
        check_rank(rank, shape[len(index) :], f"Loaded {weight.name!r}")
