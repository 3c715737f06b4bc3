"""What a state remembers of a function.

It is far less than the cache's key. A function that counts its calls, logs to a new folder or runs on a newer NumPy
is the same step of the same plan, and a training run must not lose its position over it.

A `Signature` is made when a step is built, from the function alone. Pickles, cache keys and states of version 1 hold
it, so it must not change. `summarize` adds what the walk reaches from there.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import xxhash

from parmap.files.urls import released_name
from parmap.introspect.bytecode import blocks, instructions
from parmap.introspect.effects import Effects, names_of
from parmap.introspect.origins import Origin
from parmap.introspect.walker import Walker

PYTHON = sys.implementation.cache_tag
"""Digests of code can be compared only under the same kind of bytecode."""
_PLACE = {"__name__", "__file__"}
_ITEMS_VISITED = 256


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
        read = {step.argument for block in blocks(code) for step in instructions(block) if step.name == "LOAD_GLOBAL"}
        names = sorted(read - _PLACE)
        values += map(getattr(function, "__globals__", {}).get, names)
    plain = [form for form in map(plain_form, values) if form is not None]
    return Signature(str(name), digest(list(_parts(code)) if isinstance(code, CodeType) else None), digest(plain))


def summarize(roots: Mapping[str, object]) -> dict[str, Any]:
    """Return the user's functions that the roots reach, as names by digest, and their settings, as digests by name."""
    walker = _SettingsWalker(digest=False, imports=True, sample=_ITEMS_VISITED)
    names = walker.run(roots).names | {"forward"} | {getattr(root, "__name__", "") for root in roots.values()}
    effects = Effects([fn.__code__ for fn in walker.functions.values()], (), ())
    changing = effects.assigned | effects.loaded_once.keys()
    functions, settings = {}, defaultdict(list)
    for fn in walker.functions.values():
        code = fn.__code__
        form = digest([code.co_name, *_parts(code)])
        is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
        if is_method and code.co_name not in names and not code.co_name.startswith(("__", "<")):
            # No code of the user's calls it. A library may, which is worth a warning and no more.
            settings[code.co_qualname].append(form)
        elif not code.co_filename.startswith("<attrs"):  # Generated, and differently by each release.
            functions[form] = code.co_qualname
    for template, name, value in walker.variables:
        plain = plain_form(value)
        if plain is not None and name not in _PLACE and changing.isdisjoint(names_of((None, template, name))):
            settings[name].append(digest(plain))
    return {"functions": functions, "settings": {name: digest(sorted(forms)) for name, forms in settings.items()}}


class _SettingsWalker(Walker):
    """Lists the globals, cells and defaults of the user's functions, and the attributes of the user's objects."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.variables: list[tuple[str, str, object]] = []

    def found_variable(self, holder: Any, name: str, template: str) -> None:
        with suppress(KeyError, ValueError):
            if self.owned and not self.guessed:
                self.variables.append((template, name, holder[name] if type(holder) is dict else holder.cell_contents))

    def found_function(self, fn: FunctionType) -> None:
        if not self.guessed:
            super().found_function(fn)
            defaults = (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
            self.variables += [("", f"defaults of {fn.__code__.co_name}", value) for value in defaults]

    def reach(self, value: Any) -> None:
        if id(value) in self.seen or self.guessed:
            return
        if type(value) is partial:
            self.variables += [("", "arguments", it) for it in (*value.args, *value.keywords.values())]
        elif self.origin((value if isinstance(value, type) else type(value)).__module__) is Origin.USER:
            with suppress(TypeError):
                self.variables += [(".{}", name, it) for name, it in vars(value).items() if not name.startswith("__")]


def plain_form(value: Any) -> object:
    """Return what can be compared between processes, or None. Lists and dicts are left out: functions fill them."""
    if type(value) in (bool, int, float, bytes):
        return value
    if type(value) is str or isinstance(value, PurePath):
        return released_name(str(value))
    if type(value) is range:
        return value.start, value.stop, value.step
    return [plain_form(item) for item in value] if type(value) is tuple else None


def _parts(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def digest(plain: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(plain).encode())[:10]
