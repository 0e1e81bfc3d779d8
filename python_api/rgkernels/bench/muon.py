"""Our Muon against its peers on one workload: time, memory and accuracy."""

from collections.abc import Sequence
from typing import Any

import torch

from rgkernels.bench.contestants import Contestant, Entry, eager, ours
from rgkernels.bench.machine import fastest_products, matmul_rate
from rgkernels.bench.peers import TORCH
from rgkernels.bench.race import MIN_ROUNDS, Race
from rgkernels.bench.workloads import Data, Shape, gram_operations, plain_operations

# The share of a workload's time that goes to timed rounds. The rest is for first steps and errors.
_TIMED = 0.65


def against_peers(
    shapes: Sequence[Shape], data: Data, peers: Sequence[Contestant], seconds: float, trim: bool
) -> dict[str, Any]:
    """Take about `seconds`. With `trim`, leave out the peers that would take longer."""
    left_out = _too_slow(shapes, data.device, peers, _TIMED * seconds) if trim else {}
    field = [ours("Muon"), *(peer for peer in peers if peer.name not in left_out)]
    race = Race(field, shapes, data).run(_TIMED * seconds)
    results = race.results()
    fastest = min(results.keys() - {race.ours}, key=lambda n: results[n]["ratio"], default=None)
    # torch's float32 form stands in where its bfloat16 one did not run.
    baseline = next((name for name in (TORCH, "torch-f32") if name in results), None)
    detailed = [contestant for contestant in field if contestant.name in (race.ours, baseline)]
    for contestant, error in zip(detailed, polar_errors(detailed, shapes, data), strict=True):
        results[contestant.name]["error"] = error
        results[contestant.name]["peak_extra_mb"] = race.peak_extra_mb(contestant.name)
    mine = results.pop(race.ours)
    rate = gram_operations(shapes) / (mine["median_ms"] / 1e3)
    return {
        "ours": mine,
        "peers": results,
        "baseline": baseline,
        "fastest_peer": fastest,
        "speed_up": results[fastest]["ratio"] if fastest else None,
        "matmul_share": rate / matmul_rate(data.device, fastest_products(data.device)),
        "failed": race.failures,
        "left_out": left_out,
    }


def polar_errors(
    contestants: Sequence[Contestant], shapes: Sequence[Shape], data: Data
) -> list[float]:
    """Each one's worst relative distance from a float64 step, over one matrix of each shape."""
    _, gradients = data.draw(list(dict.fromkeys(shape[-2:] for shape in shapes)))

    def moves(contestant: Contestant, dtype: torch.dtype) -> list[torch.Tensor]:
        weights = [torch.zeros_like(gradient, dtype=dtype) for gradient in gradients]
        Entry(contestant, weights, [gradient.to(dtype, copy=True) for gradient in gradients]).step()
        return weights

    exact = moves(eager("Muon", torch.float64), torch.float64)
    return [
        max(float((move - e).norm() / e.norm()) for move, e in zip(result, exact, strict=True))
        for result in (moves(contestant, data.dtype) for contestant in contestants)
    ]


def _too_slow(
    shapes: Sequence[Shape], device: torch.device, peers: Sequence[Contestant], seconds: float
) -> dict[str, float]:
    """The peers that do not fit in `seconds`, with their estimated seconds a step.

    Emulated bfloat16 can take minutes a step. The peer that promises most always runs.
    """
    estimates = {p.name: plain_operations(shapes) / matmul_rate(device, p.products) for p in peers}
    left_out = {}
    for place, name in enumerate(sorted(estimates, key=estimates.__getitem__)):
        seconds -= MIN_ROUNDS * estimates[name]
        if place and seconds < 0:
            left_out[name] = estimates[name]
    return left_out
