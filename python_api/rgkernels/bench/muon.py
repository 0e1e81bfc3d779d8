"""Our Muon against its peers on one workload: time, memory and accuracy."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from rgkernels.bench.contestants import HYPERPARAMETERS, Contestant, Entry, five_steps, ours
from rgkernels.bench.engines import engines_of
from rgkernels.bench.machine import fastest_products, matmul_rate
from rgkernels.bench.peers import STAND_INS, TORCH, peers
from rgkernels.bench.plain import muon_gain, newton_schulz
from rgkernels.bench.race import MIN_ROUNDS, Race
from rgkernels.bench.workloads import (
    Data,
    Shape,
    exact_device,
    gram_operations,
    library_operations,
    plain_operations,
)
from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients

# The share of a workload's time that goes to timed rounds. The rest is for first steps and errors.
_TIMED = 0.65


def default_peers(
    device: torch.device, compile: bool, coefficients: Coefficients = DEFAULT_COEFFICIENTS
) -> list[Contestant]:
    """Where bfloat16 is clearly faster, the same step in float32 cannot be the fastest peer."""
    rates = [matmul_rate(device, dtype) for dtype in (torch.bfloat16, torch.float32)]
    beaten = STAND_INS if rates[0] > 1.5 * rates[1] else ()
    found = peers(device, compile, coefficients)
    return [peer for name, peer in found.items() if name not in beaten]


def against_peers(
    shapes: Sequence[Shape],
    data: Data,
    rivals: Sequence[Contestant],
    seconds: float,
    trim: bool,
    coefficients: Coefficients = DEFAULT_COEFFICIENTS,
) -> dict[str, Any]:
    """Take about `seconds`. With `trim`, leave out the peers that would take longer."""
    left_out = _too_slow(shapes, data.device, rivals, _TIMED * seconds) if trim else {}
    field = [ours("Muon", coefficients), *(peer for peer in rivals if peer.name not in left_out)]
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
        "engines": engines_of(shapes, data, coefficients),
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

    def errors(contestant: Contestant) -> Iterator[float]:
        moves = [torch.zeros_like(gradient) for gradient in gradients]
        Entry(contestant, moves, [gradient.clone() for gradient in gradients]).step()
        for move, expected in zip(moves, exact_moves(contestant.coefficients), strict=True):
            yield float((move.to(expected.device) - expected).norm() / expected.norm())

    @cache
    def exact_moves(coefficients: Coefficients) -> list[torch.Tensor]:
        steps, margin = five_steps(coefficients)[:2]
        return [
            newton_schulz(gradient.to(exact_device(data.device)), torch.float64, steps, margin)
            * (-HYPERPARAMETERS["lr"] * muon_gain(*gradient.shape))
            for gradient in gradients
        ]

    return [max(errors(contestant)) for contestant in contestants]


def _too_slow(
    shapes: Sequence[Shape], device: torch.device, rivals: Sequence[Contestant], seconds: float
) -> dict[str, float]:
    """The peers that do not fit in `seconds`, with their estimated seconds a step.

    Emulated bfloat16 can take minutes a step. The peer that promises most always runs.
    """
    estimates = {
        peer.name: (library_operations if peer.gram_form else plain_operations)(shapes)
        / matmul_rate(device, peer.products)
        for peer in rivals
    }
    left_out = {}
    for place, name in enumerate(sorted(estimates, key=estimates.__getitem__)):
        seconds -= MIN_ROUNDS * estimates[name]
        if place and seconds < 0:
            left_out[name] = estimates[name]
    return left_out
