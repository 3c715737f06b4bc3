"""The state of one walk, and what the rules for each kind of object may do with it."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from types import FunctionType
from typing import Any, TypeAlias

import xxhash

from parmap.introspect.findings import Blind, Edge, Findings, Trail, render
from parmap.introspect.origins import Origin, file_digest, is_importable, locate, origin_in, origin_of, version_of
from parmap.introspect.plain import encode

# A rule notes what it can of an object, and returns the edges to the rest.
Rule: TypeAlias = Callable[["Visit", Any], Sequence[Edge]]


@dataclass(slots=True)
class Part:
    """A function, class, global or root. Each has a digest of its own, so that a change can be named."""

    name: str
    trail: Trail
    edges: Callable[[], Sequence[Edge]]
    guessed: bool


class Visit:
    """One walk under way."""

    def __init__(self, *, digest: bool, imports: bool = False, sample: int | None = None) -> None:
        self.digest = digest
        self.imports = imports or digest
        """Whether to import a module of the user's that a function imports in its body."""
        self.has_imported = False
        self.sample = sample
        """If set, only so many items of a container are visited."""
        self.findings = Findings()
        self.hasher = xxhash.xxh3_128()
        self.trail: Trail = None
        """The path to the object in hand."""
        self.owned = True
        """Whether the object in hand is the user's, and not the inner state of a library's object."""
        self.holder = "", True
        """The name of the part in hand, and whether what holds the object in hand is the user's."""
        self.guessed = False
        """Whether the part in hand is reached only if `eval` or `globals()` happens to name it."""
        self.pending: deque[Part] = deque()
        self.last: deque[Callable[[], None]] = deque()
        """What must wait until all that is certainly reached is known."""
        self._parts: dict[Hashable, str] = {}
        self._name_counts: dict[str, int] = {}
        self._origins: dict[object, Origin] = {}
        self._alive: list[object] = []

    def note(self, *facts: object) -> None:
        """Add plain values to the digest of the part in hand."""
        if self.digest:
            self.hasher.update(encode(facts))

    def note_bytes(self, data: Any) -> None:
        """Add a contiguous buffer."""
        if self.digest:
            self.note(xxhash.xxh3_128_digest(data))

    def refer(self, key: Hashable, holder: object, name: str, edges: Callable[[], Sequence[Edge]]) -> str:
        """Note a reference to a part, and queue the part if it is new. `key` may hold the id of `holder`."""
        known = self._parts.get(key)
        if known is None:
            count = self._name_counts[name] = self._name_counts.get(name, 0) + 1
            known = self._parts[key] = name if count == 1 else f"{name} #{count}"
            self._alive.append(holder)
            self.pending.append(Part(known, self.trail, edges, self.guessed))
        self.note("part", known)
        return known

    def origin(self, module_name: Any) -> Origin:
        """Tell whose a module is, and count it as reached."""
        if not isinstance(module_name, str):
            return Origin.USER
        origin = self._origins.get(module_name)
        if origin is None:
            origin = self._origins[module_name] = origin_of(module_name)
            top = module_name.partition(".")[0]
            if origin is Origin.INSTALLED and top not in self.findings.packages:
                self.findings.packages.add(top)
                if self.digest:
                    self.findings.parts[f"package {top}"] = xxhash.xxh3_128_hexdigest(version_of(module_name).encode())
            elif origin is Origin.USER and is_importable(module_name):
                self.findings.modules[module_name] = None
                file = locate(module_name)
                if self.digest and file and file.endswith(tuple(EXTENSION_SUFFIXES)):
                    self.findings.parts[f"compiled module {module_name}"] = file_digest(file)
        return origin

    def origin_in(self, namespace: dict[str, Any]) -> Origin:
        """The same for a module in hand, which need not be the one that its name would import."""
        by_name = self.origin(namespace.get("__name__"))
        return Origin.USER if origin_in(namespace) is Origin.USER else by_name

    def cannot_hash(self, cause: str) -> None:
        """Report the object in hand."""
        self.note("unhashable")
        if self.digest:
            self.findings.unhashable.append(f"{render(self.trail)}: {cause}")
            part, is_held_by_user = self.holder
            if not self.guessed and (is_held_by_user or part not in self.findings.blind):
                self.findings.blind[part] = Blind(cause, is_held_by_user)

    def found_function(self, fn: FunctionType) -> None:
        """Take note of a function of the user's."""

    def found_namespace(self, namespace: dict[str, Any]) -> None:
        """Take note of a module of the user's, any of whose globals may be used."""

    def found_variable(self, holder: object, name: str, template: str) -> None:
        """Take note of a global or a cell that the user's code could assign to."""

    def sort_key(self, value: object) -> bytes:
        """Return a key that puts the members of a set in the same order in every process."""
        raise NotImplementedError
