"""Warnings that point at the user's line, however deep in parmap they arise."""

import inspect
import warnings
from contextvars import ContextVar

_NOT_THE_USERS = ("parmap", "contextlib", "functools")

listener: ContextVar[list[str]] = ContextVar("listener")
"""Where set, it gets the text of each warning too. `warnings.catch_warnings` cannot tell threads apart."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Python shows a warning once for each line, so one that named a line of ours would not show for a second map."""
    if category is UserWarning:
        listener.get([]).append(message)
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
