"""Warnings that point at the user's line, however deep in parmap they arise."""

import inspect
import warnings

_NOT_THE_USERS = ("parmap", "contextlib", "functools")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Python shows a warning once for each line, so one that named a line of ours would not show for a second map."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
