"""The user's modules in a worker that did not fork: checked against the parent's, corrected, or replaced."""

import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from types import ModuleType
from typing import Any

from parmap.errors import SerializationError
from parmap.introspect.findings import Blind, Global
from parmap.introspect.origins import namespace_of
from parmap.introspect.walker import digest_globals

_COMPARED = ("global ", "function ", "class ", "captured value ")

_displaced: dict[str, ModuleType | None] = {}
"""For each replica in `sys.modules`, what was there before."""
_left_unset: set[str] = set()
"""The globals that were None here and in the parent. A model that a warm worker has since put there may stay."""


class ModulesDiffer(SerializationError):
    """A worker's copies of the user's modules are not the parent's."""

    def __init__(self, message: str, missing: Iterable[str] = (), differing: Iterable[Global] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)
        self.differing = tuple(differing)


@dataclass(frozen=True)
class Expectation:
    """What the parent's modules hold."""

    modules: tuple[str, ...]
    names: tuple[Global, ...]
    digests: Mapping[str, str]
    unset: frozenset[str]
    blind: Mapping[str, Blind]
    """What the digests leave out, so that a worker cannot tell whether its own is the same."""

    @classmethod
    def of(cls, modules: Iterable[str], names: Iterable[Global], assigned: Collection[Global]) -> "Expectation":
        """`assigned` are the globals whose values travel."""
        names = tuple(names)
        findings, named = digest_globals(names)
        return cls(
            modules=tuple(dict.fromkeys([*modules, *(name.module for name in names)])),
            names=names,
            digests={part: digest for part, digest in findings.parts.items() if part.startswith(_COMPARED)},
            blind={
                part: blind
                for part, blind in findings.blind.items()
                if part.startswith(_COMPARED) and named.get(part) not in assigned
            },
            unset=frozenset(
                part for part, (module, name) in named.items() if namespace_of(sys.modules[module]).get(name, 0) is None
            ),
        )

    def import_modules(self) -> None:
        """Import the modules in the worker, or say which cannot be."""
        absent = [name for name in self.modules if name not in sys.modules]
        if absent:
            invalidate_caches()  # A warm worker may have listed a folder before the module was written.
        causes = {}
        for name in absent:
            try:
                import_module(name)
            except (Exception, SystemExit) as error:
                causes[name] = f"{type(error).__name__}: {error}"
        if causes:
            listed = ", ".join(f"{name} ({cause})" for name, cause in causes.items())
            raise ModulesDiffer(f"a worker cannot import {listed}", missing=causes)

    def check(self) -> None:
        """Compare the worker's modules with the parent's, or say what differs."""
        kept = self.unset & _left_unset
        findings, named = digest_globals(self.names)
        if differing := [
            part for part, digest in self.digests.items() if findings.parts.get(part) != digest and part not in kept
        ]:
            listed = ", ".join(differing[:3]) + (f" and {len(differing) - 3} more" if len(differing) > 3 else "")
            raise ModulesDiffer(
                f"a worker's own import does not match this process in {listed}",
                differing=[named[part] for part in differing if part in named],
            )
        if unsure := [part for part, blind in self.blind.items() if blind.is_held_by_user]:
            raise ModulesDiffer(
                f"a worker cannot tell whether its own import gives the same {', '.join(unsure[:3])} as this process",
                differing=[named[part] for part in unsure if part in named],
            )
        _left_unset.update(self.unset)


class Namespace:
    """Stands in a pickle for the globals of a replica."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self.name,)


def module(name: str) -> ModuleType:
    """Return the replica of a module that travels by value. It is in `sys.modules`, for imports inside functions."""
    if name not in _displaced:
        _displaced[name] = sys.modules.get(name)
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]


def forget_replicas() -> None:
    """Undo the replicas of a warm worker's previous job."""
    while _displaced:
        name, original = _displaced.popitem()
        if original is None:
            sys.modules.pop(name, None)
        else:
            sys.modules[name] = original


def assign(values: Mapping[Global, object]) -> None:
    """Set globals to the parent's values."""
    for (module_name, name), value in values.items():
        namespace_of(sys.modules[module_name])[name] = value
        _left_unset.discard(f"global {module_name}.{name}")


def _namespace(name: str) -> dict[str, Any]:
    return vars(module(name))
