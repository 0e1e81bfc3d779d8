"""Learning-rate rules: the multiplier lambda of an m x n matrix, m = fan-out and n = fan-in."""

from collections.abc import Callable
from functools import lru_cache
from math import isfinite, log2, sqrt
from typing import Literal, NamedTuple

# "lmo" steps have singular values near 1; "sign" steps have entries of +-1.
Family = Literal["lmo", "sign"]
Multiplier = Callable[[int, int], float]

_FLOAT32_OCTAVES = 126  # on each side of 1


class RateRule(NamedTuple):
    lmo: Multiplier
    sign: Multiplier | None
    assumes: str


def _tall(m: int, n: int) -> float:
    return sqrt(max(1, m / n))


RULES = {
    "unit-gain": RateRule(
        _tall,
        lambda m, n: 1 / sqrt(n),
        "A step's RMS gain should be 1 for every shape; steps do not align with the activations.",
    ),
    "match_rms_adamw": RateRule(
        lambda m, n: 0.2 * sqrt(max(m, n)),
        lambda m, n: 0.2,
        "A step's RMS entry should be AdamW's, about 0.2, so that AdamW's rate carries over.",
    ),
    "spectral_unclamped": RateRule(
        lambda m, n: sqrt(m / n),
        None,
        "A step's RMS-to-RMS operator norm should be 1, for wide matrices too.",
    ),
    "mup": RateRule(_tall, lambda m, n: 1 / n, "Successive sign steps align with the activations."),
    "legacy": RateRule(_tall, lambda m, n: 1.0, "One rate suits the sign steps of every layer."),
    "none": RateRule(lambda m, n: 1.0, lambda m, n: 1.0, "You set each group's rate yourself."),
    "mishra-analysis": RateRule(
        lambda m, n: 1 / sqrt(min(m, n)),
        lambda m, n: 1 / sqrt(m * n),
        "A step's Frobenius norm should be 1.",
    ),
}


@lru_cache(maxsize=64)
def multiplier(adjust_lr_fn: str | None, family: Family) -> Multiplier:
    """The function (m, n) -> lambda that the rule `adjust_lr_fn` gives a family of methods."""
    name = "unit-gain" if adjust_lr_fn is None or adjust_lr_fn == "original" else adjust_lr_fn
    rule = RULES.get(name) or _power_rule(name)
    chosen = rule.lmo if family == "lmo" else rule.sign
    if chosen is None:
        raise ValueError(
            f"adjust_lr_fn={name!r} is not defined for methods that end in a sign: use 'unit-gain'"
        )
    return chosen


def _power_rule(name: str) -> RateRule:
    kind, _, exponents = str(name).partition(":")
    try:
        p, q = map(float, exponents.split(",") if "," in exponents else (exponents, "0"))
    except ValueError:
        kind = ""
    if kind != "power" or not isfinite(p + q):
        raise ValueError(
            f"Adjust learning rate function {name} is not supported: adjust_lr_fn must be None, "
            f"'original', {', '.join(map(repr, RULES))}, 'power:p' or 'power:p,q'"
        )

    def power(m: int, n: int) -> float:
        if abs(p) * log2(n) + abs(q) * log2(m) > _FLOAT32_OCTAVES:
            raise ValueError(
                f"adjust_lr_fn={name!r} scales a {m} x {n} matrix's rate beyond the range of "
                "float32: the usual exponents are from 0 to 1"
            )
        return n**-p * m**-q

    return RateRule(_tall, power, "Sign steps should scale as n^-p m^-q.")
