"""Two Newton-Schulz steps in four matrix products, not five.

Together they multiply X by a polynomial p of degree 12 in R = X X^T, and such a polynomial can be
had in four products (Sastre, 2018; Bader, Blanes and Casas, 2019):

    T = R R + m R
    B = k T R + (T, R, 1)
    U = B B + (B, T, R, 1),  V = B B + (B, T, R, 1)
    p = U V + (T, 1)

where each bracket is a weighted sum.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rgkernels.core.iteration import Iteration, Triple

Polynomial = np.ndarray  # highest power first
Weights = tuple[float, ...]

# The rounding error grows with how far the products exceed p: 2.5 times, for the default schedule.
_MAX_CANCELLATION = 4

_R, _ONE = np.array([1.0, 0.0]), np.array([1.0])


class Pair(NamedTuple):
    """The numbers of each formula above, in the order of its terms."""

    t: float
    b: Weights
    u: Weights
    v: Weights
    p: Weights


def largest_term(pair: Pair, r: np.ndarray) -> float:
    """The largest eigenvalue of T, B, U or V in magnitude, where R has the eigenvalues `r`."""
    t, one = r * (r + pair.t), np.ones_like(r)
    b = np.dot(pair.b, [t * r, t, r, one])
    u, v = (b * b + np.dot(weights, [b, t, r, one]) for weights in (pair.u, pair.v))
    return float(np.abs([t, b, u, v]).max())


@lru_cache(maxsize=64)
def pairs_of(iteration: Iteration) -> list[Pair | None]:
    """For each step, the numbers that take it and the next; None where none are accurate."""
    steps = iteration.steps
    pairs: list[Pair | None] = [None] * len(steps)
    x = np.linspace(0, 1 / iteration.margin, 200)
    with np.errstate(all="ignore"):  # whatever overflows or has no root ends as NaN, and is refused
        for i in range(len(steps) - 1):
            pairs[i] = _pair(steps[i], steps[i + 1], float(np.max(x * x)))
            x = np.linspace(0, np.max(np.abs(x * np.polyval(steps[i][::-1], x * x))), len(x))
    return pairs


def _pair(first: Triple, second: Triple, top: float) -> Pair | None:
    """`top` bounds R's eigenvalues."""
    h = np.array(first[::-1])
    next_r = np.convolve(np.convolve(h, h), _R)
    a, b, c = second
    p = np.convolve(h, np.polyadd(np.convolve(np.polyadd(c * next_r, b * _ONE), next_r), a * _ONE))

    # p = s^2 - d^2 + a quadratic. The constant of s is free: this one balances d's top two terms.
    s, rest = _square_root(p)
    s[-1] += abs(rest[0]) / (2 * s[0] * top)
    d, rest = _square_root((np.convolve(s, s) - p)[-7:])
    quadratic = -rest
    t = np.array([1, quadratic[1] / quadratic[0], 0])
    cubic, below = _square_root(s)

    grid = np.linspace(0, top, 17)
    u, v, b_size, t_size = (
        np.ptp(np.polyval(term, grid)) for term in (np.polyadd(s, d), np.polysub(s, d), cubic, t)
    )
    products = u * v + b_size**2 + (abs(cubic[0]) * top + abs(quadratic[0])) * t_size
    if not products <= _MAX_CANCELLATION * np.abs(np.polyval(p, grid)).max():
        return None
    return Pair(
        float(t[1]),
        _weights(cubic, [np.convolve(t, _R), t, _R, _ONE]),
        _weights(np.polyadd(below, d), [cubic, t, _R, _ONE]),
        _weights(np.polysub(below, d), [cubic, t, _R, _ONE]),
        (float(quadratic[0]), float(quadratic[2])),
    )


def _square_root(p: Polynomial) -> tuple[Polynomial, Polynomial]:
    """The s of half p's degree for which p - s^2 has a lower one still, and that difference."""
    s = np.zeros(len(p) // 2 + 1)
    s[0] = np.sqrt(p[0])
    for k in range(1, len(s)):
        s[k] = (p[k] - s[1:k] @ s[k - 1 : 0 : -1]) / (2 * s[0])
    return s, (p - np.convolve(s, s))[len(s) :]


def _weights(p: Polynomial, basis: list[Polynomial]) -> Weights:
    """p as a sum of `basis`, whose degrees fall by one from p's to zero."""
    weights = []
    for term in basis:
        weights.append(float(p[0] / term[0]))
        p = (p - weights[-1] * term)[1:]
    return tuple(weights)
