"""An optimizer in print: a few lines for each group, with repeated blocks folded."""

import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from rgkernels.core.buckets import grouped
from rgkernels.distributed.dtensor import local
from rgkernels.ops.dispatch import backend_for
from rgkernels.optim.hyperparameters import Group, names_of

_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_NOT_HYPERPARAMETERS = ("params", "param_names", "method", "name", "use_muon")
_WIDTH = 100


def summary(title: str, groups: Sequence[Group], state_of: Callable[[Group, Tensor], int]) -> str:
    state_bytes = [sum(state_of(group, param) for param in group["params"]) for group in groups]
    params = [param for group in groups for param in group["params"]]
    lines = [f"{title} ({_size(params, sum(state_bytes))}; {_backends(params)}"]
    for number, (group, size) in enumerate(zip(groups, state_bytes, strict=True)):
        name = f" ({group['name']})" if "name" in group else ""
        kind = group["method"] if group["use_muon"] else "AdamW"
        lines.append(f"Group {number}{name}: {kind}, {_size(group['params'], size)}")
        keys = [f"{k}={_short(v)}" for k, v in group.items() if k not in _NOT_HYPERPARAMETERS]
        lines += textwrap.wrap(" ".join(keys), _WIDTH, initial_indent="  ", subsequent_indent="  ")
        rows = list(_folded(group))
        width = max((len(label) for label, _ in rows), default=0)
        lines += [f"    {label:{width}}  {shape}".rstrip() for label, shape in rows]
    return "\n".join([*lines, ")"])


def _size(params: Sequence[Tensor], state_bytes: int) -> str:
    values = sum(param.numel() for param in params)
    return f"{values:,} values in {len(params)} tensors, {state_bytes:,} bytes of state"


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value).replace(", ", ",")


def _backends(params: Sequence[Tensor]) -> str:
    found = []
    for first, *_ in grouped(map(local, params), lambda param: param.device):
        try:
            with warnings.catch_warnings(record=True):  # the first step's warning stays its own
                found.append(f"back end {backend_for(first)} on {first.device}")
        except (RuntimeError, ValueError):
            found.append(f"no back end on {first.device}")
    return ", ".join(found)


def _folded(group: Group) -> Iterator[tuple[str, str]]:
    """A row for the parameters whose names differ only in their blocks' numbers."""
    names = names_of(group) or [""] * len(group["params"])
    members = [(str(name), param) for name, param in zip(names, group["params"], strict=True)]

    def kind(member: tuple[str, Tensor]) -> object:
        name, param = member
        return _BLOCK_NUMBER.sub("*", name) or param.shape, param.requires_grad

    for alike in grouped(members, kind):
        param, count = alike[0][1], len(alike)
        shapes = list(dict.fromkeys(tuple(param.shape) for _, param in alike))
        text = str(shapes[0]) if len(shapes) == 1 else f"{shapes[0]} to {shapes[-1]}"
        notes = f" x {count}" * (count > 1) + ", frozen" * (not param.requires_grad)
        columns = zip(*(name.split(".") for name, _ in alike), strict=True)
        yield ".".join(words[0] if len(set(words)) == 1 else "*" for words in columns), text + notes
