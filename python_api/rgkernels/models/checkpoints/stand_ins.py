"""Harmless stand-ins for the classes that a checkpoint names beside its weights.

With them `torch.load(weights_only=True)` reads past a run's settings and logs, and imports and
calls none of what the file asks for.
"""

import pickletools
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any


class _Ignored:
    def __init__(self, *args: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...


# torch fills only containers of exactly these types.
class _Mapping:
    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


class _Sequence:
    def __new__(cls, *args: Any) -> Any:
        return []


_FILLED_BY = {"SETITEM": _Mapping, "SETITEMS": _Mapping, "APPEND": _Sequence, "APPENDS": _Sequence}


def stand_ins(names: Iterable[str], pickled: bytes) -> list[Any]:
    """The argument of `torch.serialization.safe_globals` that replaces each of these `names`."""
    containers = _containers(pickled)
    return [(containers.get(name, _Ignored), name) for name in names]


def _containers(pickled: bytes) -> dict[str, type]:
    """The stand-in of each class whose instances get items, such as a defaultdict or a deque.

    This follows the pickle's stack, with each object known only by the name of its maker.
    """
    containers: dict[str, type] = {}
    stack: list[Any] = []
    memo: dict[Any, Any] = {}
    marks = []
    for op, argument, _ in pickletools.genops(pickled):
        if op.name == "MARK":
            marks.append(len(stack))
        elif op.name == "GLOBAL":
            stack.append(str(argument).replace(" ", "."))
        elif op.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif op.name.endswith("GET"):
            stack.append(memo.get(argument))
        else:
            if pickletools.markobject in op.stack_before:
                start = marks.pop() - op.stack_before.index(pickletools.markobject)
            else:
                start = len(stack) - len(op.stack_before)
            is_made = op.name in ("REDUCE", "NEWOBJ", "BUILD", *_FILLED_BY)
            maker = stack[start] if is_made else None
            if maker and op.name in _FILLED_BY:
                containers[maker] = _FILLED_BY[op.name]
            stack[start:] = [maker] * len(op.stack_after)
    return containers
