"""Noticing that a function changed a container that it captured."""

import array
import contextlib
import itertools
from collections import deque
from collections.abc import Mapping
from operator import is_
from types import CellType, MappingProxyType
from typing import Any

from parmap.introspect.findings import Trail, render
from parmap.introspect.plain import ATOMS
from parmap.introspect.walker import Walker

# Reading all of a large container would cost time after each chunk, and would copy its pages in a forked worker.
_ITEMS_VISITED = 64
_ITEMS_COMPARED = 2_000
_ITEMS_IN_ALL = 20_000
_BYTES_COMPARED = 1 << 16
_MAX_WATCHED = 2_000


UNCHECKED = "perhaps something that the failed call put back"
"""The rows of this one task cannot be resumed from. Those of earlier tasks can."""
_DOUBT, _GENERATOR = "perhaps ", "the random generator "


def state_reason(state: str) -> str:
    """Turn an answer of `StateWatch.changed` into a clause."""
    if state.startswith(_DOUBT):
        return f"the function may change {state.removeprefix(_DOUBT)}"
    return f"the function {'draws from' if state.startswith(_GENERATOR) else 'changes'} {state}"


def state_warning(state: str) -> str | None:
    """Return what a run with several workers should say of an answer of `StateWatch.changed`, if anything."""
    # Whoever asks for a setup in each worker knows that each has its own.
    if state.startswith(_DOUBT) or state.removeprefix(_GENERATOR).startswith("setup"):
        return None
    if state.startswith(_GENERATOR):
        return (
            f"The function draws from {state}, but each worker has its own copy of it, so the workers draw the same "
            "numbers. Use the global generators with seed=, or make one for each row, such as "
            "np.random.default_rng([0, index]) under with_indices=True."
        )
    return (
        f"The function changes {state}, but each worker has its own copy of it. If the result depends on it (a set of "
        "rows already seen, a counter), the result is wrong: run without workers (num_proc=None)."
    )


class StateWatch:
    """Watches the user's own containers and counters among all that the roots reach.

    It sees any change of a container's length, and a changed item among the first 2,000. The inner state of a
    library's object is not watched, nor is a variable that starts as None, which is how a model is loaded lazily.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        finder = _Finder()
        finder.run(roots)
        self._containers: list[tuple[object, int, list[Any], Trail]] = []
        budget = _ITEMS_IN_ALL
        names = finder.findings.names
        for container, trail in finder.containers:
            if not _is_named(trail, names):
                continue
            limit = max(min(_ITEMS_COMPARED, budget), 4)
            with contextlib.suppress(Exception):
                before = _snapshot(container, limit)
                budget -= len(before)
                self._containers.append((container, limit, before, trail))
        self._variables = [variable for variable in finder.variables if _is_named(variable[3], names)]

    def changed(self, *, failed: bool = False) -> str | None:
        """Return the path to something that has changed since the watch was made, or None."""
        for container, limit, before, trail in self._containers:
            now = _snapshot(container, limit)
            if len(now) != len(before) or not (all(map(is_, now, before)) or all(map(_same, now, before))):
                return render(trail)
        for holder, name, value, trail in self._variables:
            if not _same(_read(holder, name), value):
                return render(trail)
        return None


class _Finder(Walker):
    def __init__(self) -> None:
        super().__init__(digest=False, sample=_ITEMS_VISITED)
        self.containers: list[tuple[object, Trail]] = []
        self.variables: list[tuple[object, str, object, Trail]] = []

    def found_mutable(self, value: object) -> None:
        if self.owned and not self.guessed and len(self.containers) < _MAX_WATCHED:
            self.containers.append((value, self.trail))

    def found_variable(self, holder: object, name: str, template: str) -> None:
        value = _read(holder, name)
        # A flag, or a variable that starts as None, usually guards work that each worker does once.
        if type(value) in (int, float) and not self.guessed and len(self.variables) < _MAX_WATCHED:
            self.variables.append((holder, name, value, (self.trail, template, name)))


def _is_named(trail: Trail, names: set[str]) -> bool:
    """Rule out an attribute that the user's code never names: it belongs to a base class from a library."""
    while trail is not None and trail[1] in ("", "[{}]", "[{!r}]"):
        trail = trail[0]
    return trail is None or trail[1] != ".{}" or trail[2] in names or trail[2] == "__self__"


def _read(holder: Any, name: str) -> object:
    try:
        if type(holder) in (dict, MappingProxyType):
            return holder[name]
        return holder.cell_contents if type(holder) is CellType else object.__getattribute__(holder, name)
    except Exception:
        return None


def _snapshot(container: Any, limit: int) -> list[Any]:
    kind = type(container)
    if issubclass(kind, dict):
        keys, values = itertools.islice(dict.keys(container), limit), itertools.islice(dict.values(container), limit)
        return [dict.__len__(container), *keys, *values]
    base: Any
    for base in (list, set, deque):
        if issubclass(kind, base):
            return [base.__len__(container), *itertools.islice(base.__iter__(container), limit)]
    if issubclass(kind, bytearray | array.array):
        return [len(container), bytes(container[:_BYTES_COMPARED])]
    if kind is itertools.count:
        return [repr(container)]
    if hasattr(kind, "__next__"):
        return [container.__length_hint__()]
    return [container.flat[:limit].tobytes()]


def _same(now: object, before: object) -> bool:
    return now is before or (type(now) is type(before) and type(now) in ATOMS and now == before)
