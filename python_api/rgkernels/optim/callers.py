"""What a framework knows as it builds an optimizer, and does not pass to it."""

import inspect
from typing import Any


def local_of_caller(function: str, variable: str) -> Any:
    """A variable of the innermost running `function` that has it, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function and variable in frame.f_locals:
            return frame.f_locals[variable]
        frame = frame.f_back
    return None
