"""The keywords that a method declares in its `hyperparameters`."""

import inspect
from collections.abc import Callable
from typing import Any

from rgkernels.optim.hyperparameters import Group


def own_defaults(method: type, given: Group) -> Group:
    """The `hyperparameters` that a class and its bases declare, with the values `given`."""
    declared: Group = {}
    for base in reversed(method.__mro__):
        declared |= vars(base).get("hyperparameters", {})
    if unknown := sorted(given.keys() - declared.keys()):
        hint = ": AdamW's are adamw_betas" if unknown[0] == "betas" else ""
        raise TypeError(
            f"{method.__name__} got an unexpected keyword argument {unknown[0]!r}{hint}"
        )
    return declared | given


def show_in_signature(method: Any, constructor: Callable[..., None]) -> None:
    """List a method's own keywords after those of the `constructor` that it inherits, since
    parsers such as LightningCLI's accept no others."""
    inherits = method.__init__ is constructor or hasattr(method.__init__, "__signature__")
    if not inherits or "hyperparameters" not in vars(method):
        return

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        super(method, self).__init__(*args, **keywords)

    *named, _ = inspect.signature(constructor).parameters.values()
    own = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=Any)
        for name, value in own_defaults(method, {}).items()
        if name not in {parameter.name for parameter in named}
    ]
    __init__.__signature__ = inspect.Signature([*named, *own])  # type: ignore[attr-defined]
    __init__.__doc__ = constructor.__doc__
    method.__init__ = __init__
