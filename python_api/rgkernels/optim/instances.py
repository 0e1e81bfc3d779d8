"""Finding the objects that act on an optimizer, and of which torch tells it nothing."""

import gc
from typing import TypeVar

T = TypeVar("T")


def live_instances(kind: type[T]) -> list[T]:
    """This walks the whole heap, in tens of milliseconds, so it is for rare events only."""
    return [thing for thing in gc.get_objects() if kind in type(thing).__mro__]
