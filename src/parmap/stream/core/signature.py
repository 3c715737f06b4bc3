"""What a state remembers of a function.

It is far less than the cache's key. A function that counts its calls, logs to a new folder or runs on a newer NumPy
is the same step of the same plan, and a training run must not lose its position over it.
"""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import CodeType
from typing import Any

import xxhash

from parmap.files.urls import released_name

PYTHON = sys.implementation.cache_tag
"""Digests of code can be compared only under the same kind of bytecode."""


@dataclass(frozen=True)
class Signature:
    name: str
    code: str
    values: str
    """A digest of the plain values among its keywords, defaults, closure and the globals that it names."""


def sign(function: Any, keywords: Mapping[str, Any]) -> Signature:
    values = [value for _, value in sorted(keywords.items())]
    while isinstance(function, partial):
        values += [*function.args, *(value for _, value in sorted(function.keywords.items()))]
        function = function.func
    # A decorator's code, such as torch.no_grad's, would hide the user's and change with the library's version.
    function = inspect.unwrap(function) if inspect.isroutine(function) else function
    name = getattr(function, "__name__", None) or type(function).__name__
    code = getattr(function, "__code__", None)
    values += getattr(function, "__defaults__", None) or ()
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    if isinstance(code, CodeType):
        values += [value for _, value in sorted((getattr(function, "__kwdefaults__", None) or {}).items())]
        names = sorted(set(_globals_read(code)) - {"__name__", "__file__"})
        values += map(getattr(function, "__globals__", {}).get, names)
    plain = [form for form in map(plain_form, values) if form is not None]
    return Signature(str(name), digest(list(_parts(code)) if isinstance(code, CodeType) else None), digest(plain))


def plain_form(value: Any) -> object:
    """Return what can be compared between processes, or None. Lists and dicts are left out: functions fill them."""
    if type(value) in (bool, int, float, bytes):
        return value
    if type(value) is str or isinstance(value, PurePath):
        return released_name(str(value))
    if type(value) is range:
        return value.start, value.stop, value.step
    return [plain_form(item) for item in value] if type(value) is tuple else None


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _parts(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def digest(plain: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(plain).encode())[:10]
