"""What a walk reports, and how it names things."""

import functools
from dataclasses import dataclass, field
from types import CodeType, MethodType
from typing import Any, NamedTuple, TypeAlias

# One step from an object to a part of it: a template for the step's name, the key that fills it, and the part.
Edge: TypeAlias = tuple[str, Any, Any]
# The steps from a root, linked backwards. They are formatted only for a message.
Trail: TypeAlias = "tuple[Trail, str, Any] | None"

_STEPS_SHOWN = 6  # At each end of a long path.


class Global(NamedTuple):
    """A name in a module."""

    module: str
    name: str


class Blind(NamedTuple):
    """An object that the digest of a part leaves out."""

    cause: str
    is_held_by_user: bool
    """False for the inner state of a library's object, whose other attributes do count."""


@dataclass
class Findings:
    """The result of a walk."""

    digest: str | None = None
    """Changes when anything that was reached changes. None unless asked for, or if something cannot be hashed."""
    parts: dict[str, str] = field(default_factory=dict)
    """The digest of each function, class, global and package, by a readable name."""
    unhashable: list[str] = field(default_factory=list)
    """The path to each object that cannot be hashed, with the cause."""
    blind: dict[str, Blind] = field(default_factory=dict)
    """The parts that hold such an object, by name."""
    resources: list[str] = field(default_factory=list)
    """The path to each open file, socket and connection."""
    packages: set[str] = field(default_factory=set)
    """The top-level names of the installed packages that were reached, apart from the standard library."""
    names: set[str] = field(default_factory=set)
    """Every global and attribute that the user's code names."""
    compiled: set[str] = field(default_factory=set)
    """The names of the compiled functions that were reached, which the code may know by others."""
    rebound: set[str] = field(default_factory=set)
    """The globals and captured variables that the user's code assigns to."""
    globals: dict[Global, None] = field(default_factory=dict)
    """The names reached in modules that a worker would import for itself, in the order of the walk."""
    modules: dict[str, None] = field(default_factory=dict)
    """The user's modules that were reached, apart from `__main__`."""
    is_partial: bool = False
    """Whether a function imports a module of the user's that was not imported yet, and so was not visited."""
    classes: list[type] = field(default_factory=list)
    """The user's classes that were reached."""
    open_namespaces: list[dict[str, Any]] = field(default_factory=list)
    """The globals of the functions that may read any of them, through `globals()` or `eval`."""
    code: list[CodeType] = field(default_factory=list)
    """The code of the user's functions."""
    texts: list[tuple[Any, Trail]] = field(default_factory=list)
    """The user's strings and paths, and the large containers of plain data, which may hold more."""
    caches: list[Any] = field(default_factory=list)
    """The user's functions that have an `lru_cache`."""


def function_name(fn: object) -> str:
    """Return a short name for any callable."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if isinstance(fn, MethodType):
        owner = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
        return f"{owner.__name__}.{function_name(fn.__func__)}"
    try:
        name = getattr(fn, "__name__", None)
    except Exception:
        name = None
    return name if isinstance(name, str) else type(fn).__name__


def type_name(kind: type) -> str:
    """Return a class's name as a user would write it."""
    module = kind.__module__
    return kind.__qualname__ if module in ("builtins", "__main__") else f"{module}.{kind.__qualname__}"


def render(trail: Trail) -> str:
    """Format a path, such as `clean → closure 'db' → .conn`."""
    steps = []
    while trail is not None:
        trail, template, key = trail
        if template:
            steps.append((template, key))
    steps.reverse()
    if len(steps) > 2 * _STEPS_SHOWN:
        steps[_STEPS_SHOWN:-_STEPS_SHOWN] = [("...", None)]
    return " → ".join(template.format(key)[:80] for template, key in steps)
