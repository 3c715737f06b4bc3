"""Checks on the arguments of public functions."""

import operator
from collections.abc import Mapping
from typing import Any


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
