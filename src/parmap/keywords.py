"""Checks on the arguments of public functions."""

import operator
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

Paths: TypeAlias = str | os.PathLike[str] | Collection[str | os.PathLike[str]] | None


def accept_defaults(where: str, given: Mapping[str, object], defaults: Mapping[str, object]) -> None:
    """Let the keywords that HF has and parmap lacks pass at their defaults. Name the first other one."""
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"{where}() got an unexpected keyword argument {name!r}")
        default = defaults[name]
        if value is not default and not (type(value) is type(default) and value == default):
            raise NotImplementedError(
                f"{where}() does not support {name}={value!r}. parmap accepts this keyword only at its default, "
                f"{default!r}. To use it, call Hugging Face datasets; .to_hf() converts a dataset."
            )


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def as_paths(depends_on: Paths) -> tuple[str, ...]:
    """Check `depends_on`. A misspelt path would never change, so each must exist."""
    if depends_on is None:
        return ()
    # The first of several splits would use up an iterator, and the others would depend on nothing.
    is_list = isinstance(depends_on, Collection) and not isinstance(depends_on, str | bytes)
    paths = set()
    for path in depends_on if is_list else [depends_on]:  # type: ignore[union-attr]
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"depends_on must be a path or a list of paths, but it holds {path!r}.")
        paths.add(expanded := os.path.expanduser(os.fsdecode(path)))
        if "://" in expanded:  # It may hold a password, so it is not shown.
            raise FileNotFoundError("depends_on takes local files and folders, but it holds a URL.")
        if not os.path.exists(expanded):
            raise FileNotFoundError(
                f"depends_on names {expanded!r}, which does not exist. It takes files and folders, not patterns."
            )
    return tuple(sorted(paths))
