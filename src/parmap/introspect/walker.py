"""The one walk over all that a function depends on.

    roots ──▶ a queue of parts (a function, a class, a global) ──▶ each part's values, depth first ──▶ its digest
                    ▲                                                        │
                    └──────────────── rules.py: a rule for each class ◀──────┘

Both loops keep their own stacks, so no depth of data or of calls overflows Python's.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from parmap.introspect.definitions import describe_function, quoted_names, read_global
from parmap.introspect.effects import Effects, names_of
from parmap.introspect.findings import Edge, Findings, Global, Trail, function_name, type_name
from parmap.introspect.origins import namespace_of
from parmap.introspect.plain import ATOMS, CONTAINERS, encode, is_plain
from parmap.introspect.rules import rule_for
from parmap.introspect.visit import Part, Visit

_SORT_KEY_STEPS = 64
# A `__reduce__` that returns a new object of its own kind each time would never end.
_MAX_DEPTH = 1_000_000
_INSPECTING = frozenset(
    {
        *("__annotations__", "__doc__", "signature", "from_callable", "get_type_hints", "get_annotations"),
        *("getfullargspec", "getdoc", "getsource", "getsourcelines", "render_doc"),
    }
)
# Packages that may be given a function, and only call it.
_NEVER_INSPECT = frozenset(
    {"parmap", "numpy", "scipy", "pandas", "pyarrow", "torch", "PIL", "regex", "tqdm", "tenacity"}
)


def walk(roots: Mapping[str, object], *, digest: bool = False, imports: bool = False) -> Findings:
    """Visit all that the roots depend on, without calling or changing any of it.

    With `digest` or `imports`, a module of the user's that a function imports in its body is imported.
    """
    while True:
        walker = Walker(digest=digest, imports=imports)
        findings = walker.run(roots)
        # An import may fill a registry that was visited before it.
        if not walker.has_imported:
            return findings


def digest_globals(names: Iterable[Global]) -> tuple[Findings, dict[str, Global]]:
    """Hash globals of imported modules. Return the findings, and which of their parts are those globals."""
    walker = Walker(digest=True)
    named = {
        read_global(walker, namespace_of(sys.modules[module]), name, ()): Global(module, name) for module, name in names
    }
    return walker.run({}), named


def reached(roots: Mapping[str, object]) -> dict[int, tuple[object, Trail]]:
    """Return each object that the roots reach, with the path to it, by its id."""
    walker = Walker(digest=False)
    walker.run(roots)
    return {key: (value, trail) for key, (value, trail, _, _) in walker.seen.items()}


class Walker(Visit):
    """The loops of a walk."""

    def __init__(self, *, digest: bool, imports: bool = False, sample: int | None = None) -> None:
        super().__init__(digest=digest, imports=imports, sample=sample)
        # Holding each object keeps a temporary's id from being given to another.
        self.seen: dict[int, tuple[object, Trail, str, int]] = {}
        self.functions: dict[int, FunctionType] = {}
        """The user's functions, by id."""
        self._function_paths: list[tuple[Any, Trail, bool]] = []
        self._described: set[int] = set()

    def reach(self, value: object) -> None:
        """Take note of a path to an object, even if it was visited before."""
        if type(value) is FunctionType:
            self._function_paths.append((value, self.trail, self.owned))

    def found_function(self, fn: FunctionType) -> None:
        self.functions[id(fn)] = fn
        if not self.guessed:
            self.findings.code.append(fn.__code__)

    def run(self, roots: Mapping[str, object]) -> Findings:
        for name, root in roots.items():
            self._add_root(name, root)
        while self.pending or self.last or (self.digest and self._add_descriptions()):
            if self.pending:
                self._visit_part(self.pending.popleft())
            else:
                self.last.popleft()()
        findings = self.findings
        if self.digest:
            findings.parts["Python"] = xxhash.xxh3_128_hexdigest(encode((sys.implementation.name, *sys.version_info)))
            if not findings.unhashable:
                findings.digest = xxhash.xxh3_128_hexdigest(encode(sorted(findings.parts.items())))
        return findings

    def _add_descriptions(self) -> bool:
        """Count the annotations of each function that something may look into, such as the maker of a JSON schema.

        Those of a function that is only called cannot change a row, so they stay out of the key.
        """
        names = self.findings.names | {fn.__name__ for fn, _, _ in self._function_paths}
        inspects = not names.isdisjoint(_INSPECTING)
        if not (inspects or self.findings.packages - _NEVER_INSPECT):
            return False
        effects = Effects([fn.__code__ for fn in self.functions.values()], (), ())
        for fn, trail, owned in self._function_paths:
            if id(fn) in self.functions and id(fn) not in self._described:
                description = describe_function(fn, with_source=not names.isdisjoint(("getsource", "getsourcelines")))
                if description and (self._is_given_away(trail, effects, inspects) if owned else self._is_held(trail)):
                    self._describe(fn, trail, fn.__globals__, description)
        for cls in self.findings.classes if "get_type_hints" in names else ():
            namespace = namespace_of(sys.modules.get(cls.__module__))
            if id(cls) not in self._described and quoted_names(vars(cls).get("__annotations__"), namespace):
                self._describe(cls, None, namespace, {"__annotations__": cls.__annotations__})
        return bool(self.pending)

    def _is_given_away(self, trail: Trail, effects: Effects, inspects: bool) -> bool:
        given = effects.given_away
        if inspects and ("*" in given or "getmembers" in self.findings.names):
            return True
        while trail is not None:
            names = names_of(trail)
            if any(name in given for name in names):
                return True
            # Whoever has a container has its items, and `inspect` finds the methods of an object.
            if names and not (trail[1] == ".{}" and (inspects or trail[2] in ("__func__", "__wrapped__"))):
                return False
            trail = trail[0]
        return False

    def _is_held(self, trail: Trail) -> bool:
        """Tell whether what holds a function belongs to a package that may look into it."""
        holders = {id(path): value for value, path, _, _ in self.seen.values()}
        while trail is not None and id(trail := trail[0]) in holders:
            holder = holders[id(trail)]
            if type(holder) not in CONTAINERS:
                home = holder.__globals__.get("__name__") if type(holder) is FunctionType else type(holder).__module__
                return str(home).partition(".")[0] in self.findings.packages - _NEVER_INSPECT
        return False

    def _describe(self, definition: Any, trail: Trail, namespace: dict[str, Any], description: dict[str, Any]) -> None:
        def edges() -> Sequence[Edge]:
            for name in quoted_names(description.get("__annotations__"), namespace):
                read_global(self, namespace, name, [()])
            return [(".{}", name, value) for name, value in description.items()]

        self._described.add(id(definition))
        self.trail = trail
        self.refer(("annotations", id(definition)), definition, f"annotations of {definition.__qualname__}", edges)

    def _add_root(self, name: str, root: object) -> None:
        label = function_name(root) if name == "function" and root is not None else name
        self.refer(("root", name), root, name, lambda: [("{}", _Shown(label), root)])

    def _visit_part(self, part: Part) -> None:
        self.hasher = hasher = xxhash.xxh3_128()
        self.trail, self.owned, self.guessed = part.trail, True, part.guessed
        self.holder = part.name, True
        digest, seen, count = self.digest, self.seen, 0
        try:
            edges = part.edges()
        except Exception as error:
            self.cannot_hash(f"reading the {part.name} raised {type(error).__name__}: {error}")
            edges = ()
        stack = [(iter(edges), part.trail, self.owned)]
        while stack:
            remaining, trail, owned = stack[-1]
            for template, key, value in remaining:
                kind = type(value)
                if digest:
                    hasher.update(encode((template, key if type(key) in ATOMS else None)))
                if digest and owned and (kind is str or issubclass(kind, PurePath)) and not part.guessed:
                    self.findings.texts.append((value, (trail, template, key)))
                if kind in ATOMS:
                    if digest:
                        hasher.update(encode(value))
                    continue
                self.trail, self.owned = (trail, template, key), owned
                self.reach(value)
                known = seen.get(id(value))
                if known is None:
                    count += 1
                    seen[id(value)] = (value, self.trail, part.name, count)
                elif not _counts_by_value(value):
                    self.note("again", known[2], known[3])
                    continue
                self.holder = part.name, owned
                edges = self._apply_rule(value, len(stack))
                if edges:
                    self.note(len(edges))
                    stack.append((iter(edges), self.trail, self.owned))
                    break
            else:
                stack.pop()
        if digest:
            self.findings.parts[part.name] = hasher.hexdigest()

    def _apply_rule(self, value: object, depth: int) -> Sequence[Edge]:
        kind: type = type(value)
        try:
            if depth > _MAX_DEPTH:
                raise RecursionError("its state has no end")
            return rule_for(kind)(self, value)
        except Exception as error:
            self.cannot_hash(f"reading a {type_name(kind)} raised {type(error).__name__}: {error}")
            return ()

    def sort_key(self, value: object) -> bytes:
        # A bounded look at the member. The member is then visited in full, so a tie can cost a hit but not fake one.
        glance = _Glance(digest=True)
        pending = [value]
        for _ in range(_SORT_KEY_STEPS):
            if not pending:
                break
            item = pending.pop()
            if is_plain(item):
                glance.note(item)
            elif issubclass(type(item), type | FunctionType | ModuleType):
                glance.note(str(getattr(item, "__module__", "")), getattr(item, "__qualname__", function_name(item)))
            elif type(item) in (set, frozenset):
                glance.note(len(item))  # type: ignore[arg-type]
            else:
                pending += [child for _, _, child in reversed(glance._apply_rule(item, 0))]
        return glance.hasher.digest()


class _Glance(Walker):
    """Hashes the first few values of an object, and looks up no versions."""

    def origin(self, module_name: Any) -> Any:
        return None

    def sort_key(self, value: object) -> bytes:
        return b""


class _Shown(str):
    """A step's name that is shown in paths and left out of the digest, as only exact strings are hashed."""


def _counts_by_value(value: Any) -> bool:
    """Tell whether to visit an object again, because it is cheap and Python may or may not share it."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return len(value) < 12 and set(map(type, value)) <= ATOMS
    return issubclass(kind, type)
