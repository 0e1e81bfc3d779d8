"""Dividing a list of tensors' work, so that no call needs much memory or mixes unlike things."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def in_buckets(items: Iterable[T], size: Callable[[T], int], limit: int) -> list[list[T]]:
    """Runs of `items` whose sizes add up to `limit` at most. A larger item goes alone."""
    buckets: list[list[T]] = []
    room = 0
    for item in items:
        needed = size(item)
        if not buckets or needed > room:
            buckets.append([])
            room = limit
        buckets[-1].append(item)
        room -= needed
    return buckets


def grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """The items that share a key, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
