"""The names that routing gives its groups."""

from collections.abc import Collection
from itertools import chain, count

# A generated name is told from a user's equal one by identity. A subclass of str would not do:
# Lightning and ZeroRedundancyOptimizer save groups as they are, and `torch.load` would refuse it.
_GENERATED: dict[str, str] = {}


def generated(name: str) -> str:
    return _GENERATED.setdefault(name, "".join(list(name)))  # a copy, which no literal is


def is_generated(name: object) -> bool:
    return isinstance(name, str) and _GENERATED.get(name) is name


def distinct_name(name: str, taken: Collection[str]) -> str:
    """`name`, with a number if it is taken."""
    numbered = (f"{name}_{number}" for number in count(2))
    free = next(choice for choice in chain([name], numbered) if choice not in taken)
    return generated(free) if is_generated(name) else free
