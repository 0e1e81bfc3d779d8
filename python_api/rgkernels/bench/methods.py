"""What `rgkernels bench --method` can time, each beside its baselines and our Muon."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rgkernels import optim
from rgkernels.bench.contestants import Contestant, eager, ours
from rgkernels.bench.machine import fastest_products
from rgkernels.bench.race import Race
from rgkernels.bench.svd_baseline import trace_log_contestants
from rgkernels.bench.workloads import Data, Shape

OPTIMIZERS = tuple(optim.METHODS)


def _beside_eager(method: str, device: torch.device) -> list[Contestant]:
    field = [ours(method), eager(method, fastest_products(device))]
    if method == "SignSGD":
        field.append(Contestant("fused AdamW", partial(torch.optim.AdamW, fused=True), True))
    return field


# For each name, its contestants on a device: ours first, then its baselines.
METHODS: dict[str, Callable[[torch.device], list[Contestant]]] = {
    **{method: partial(_beside_eager, method) for method in OPTIMIZERS},
    "trace-log": trace_log_contestants,
}


def against_baselines(
    method: str, shapes: Sequence[Shape], data: Data, seconds: float
) -> dict[str, Any]:
    """Time `method` for about `seconds`."""
    field = METHODS[method](data.device)
    muon = ours("Muon")
    if field[0].name != muon.name:
        field.append(muon)
    race = Race(field, shapes, data).run(seconds)
    results = race.results()
    times_muon = 1 / results[muon.name]["ratio"] if muon.name in results else None
    mine = results.pop(race.ours) | {"peak_extra_mb": race.peak_extra_mb(race.ours)}
    results.pop(muon.name, None)
    return {
        "method": method,
        "ours": mine,
        "baselines": results,
        "times_muon": times_muon,
        "failed": race.failures,
    }
