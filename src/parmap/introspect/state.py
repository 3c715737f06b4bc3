"""Tells whether a function is known to have left all that it reaches as it was.

If each task ends with the state that the first began with, any task could have been the first. Then saved rows can be
resumed from, and the rows do not depend on the number of workers. So each doubt counts as a change.

    snapshots.py   what could change, and how to read it
    effects.py     what the code may change, from each function's flow.py
"""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from operator import is_
from time import perf_counter, thread_time
from typing import Any

from parmap.introspect.effects import names_of
from parmap.introspect.findings import render
from parmap.introspect.origins import Origin, namespace_of, origin_of
from parmap.introspect.plain import ATOMS, CONTAINERS, encode, is_plain
from parmap.introspect.snapshots import StateFinder, Watched

# Comparing may take this long, and this share of the time since. Past that the watch gives up.
_FREE_SECONDS, _SHARE_OF_TIME = 0.25, 0.03
_UNBOUND = object()

UNCHECKED = "perhaps something that the failed call put back"
"""The rows of this one task cannot be resumed from. Those of earlier tasks can."""
SHARED = ", which all threads share"
"""Ends an answer where the workers are threads."""
_DOUBT, _GENERATOR = "perhaps ", "the random generator "


def is_doubt(state: str | None) -> bool:
    """Tell whether an answer of `StateWatch.changed` only says that a change cannot be ruled out."""
    return state is not None and state.startswith(_DOUBT)


def is_draw(state: str) -> bool:
    """Tell whether an answer of `StateWatch.changed` is about a random generator."""
    return state.startswith(_GENERATOR)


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
    if state.endswith(SHARED):
        return (
            f"T{state_reason(state)[1:]}, in an order that differs from run to run. If the result depends on it (a set "
            "of rows already seen, a counter, a buffer), it may be wrong: run without workers (num_proc=None), or give "
            "each thread its own in setup=."
        )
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
    """Watches all that the roots reach. Make it after `setup` and before the first call.

    The roots "fn_kwargs" and "setup" are dicts of keywords. Something that is loaded at its first use is no change,
    and is watched from then on. `global_generators` says that the calls draw on from where the script left them.
    """

    def __init__(self, roots: Mapping[str, object], *, global_generators: bool = False) -> None:
        self._roots, self._global_generators = dict(roots), global_generators
        self._modules = set(sys.modules)
        self._change: str | None = None
        self._doubt: str | None = None
        self._began, self._spent = perf_counter(), 0.0
        self.loads = 0
        """How many things were loaded at their first use, not counting what an `lru_cache` holds."""
        self._find()

    def changed(self, *, failed: bool = False) -> str | None:
        """Return None if nothing has changed at any check so far. Else return a text for `state_reason`.

        `failed` says that the last call raised and that its row is not part of the result.
        """
        if self._change is None:
            self._compare()
        if state := self._change or self._doubt:
            return state
        return UNCHECKED if failed and any(map(self._may_change, self._watched)) else None

    def _find(self) -> None:
        self._finder = StateFinder(self._roots)
        if self._global_generators:
            self._finder.watch_global_generators()
        self._watched = []
        for watched in self._finder.watched:
            watched.before = _read(watched)
            if watched.before is not None:
                self._watched.append(watched)
            elif watched.role == "iterator" and self._finder.written.get(id(watched.value)):
                self._change = self._change or render(watched.trail)
            else:
                self._suspect(f"{render(watched.trail)}, which is too large to compare or does not show its state")

    def _suspect(self, text: str) -> None:
        self._doubt = self._doubt or _DOUBT + text

    def _compare(self) -> None:
        changes, has_loaded, costs = [], self._has_imported(), {}
        began = thread_time()
        for watched in self._watched:
            start = perf_counter()
            now = _read(watched)
            for name in _differences(watched.before, now):
                trail = watched.trail if name is None else (watched.trail, watched.template, name)
                if watched.role == "cache" or self._is_loading(watched, name, now):
                    has_loaded = True
                    self.loads += watched.role != "cache"
                elif watched.role == "generator":
                    changes.append(_GENERATOR + render(trail))
                elif watched.is_users and self._finder.is_named(trail) and not _could_be_loading(watched, name, now):
                    changes.append(render(trail))
                else:
                    self._suspect(render(trail))
            costs[watched] = perf_counter() - start
        self._spent += thread_time() - began
        # One text stands for all, so it is the one with the most to tell.
        changes.sort(key=lambda text: (state_warning(text) is None, not text.startswith(_GENERATOR)))
        self._change = next(iter(changes), None)
        if costs and self._spent > _FREE_SECONDS + _SHARE_OF_TIME * (perf_counter() - self._began):
            slowest = sorted(costs, key=costs.__getitem__, reverse=True)
            self._suspect(f"{render(slowest[0].trail)}, which takes too long to compare")
            self._watched = slowest[len(slowest) // 2 + 1 :]
        elif has_loaded and not changes:
            self._adopt()

    def _has_imported(self) -> bool:
        """Add the modules of the user's that the calls have imported to the roots."""
        if len(sys.modules) == len(self._modules):
            return False
        before, self._modules = self._modules, set(sys.modules)
        # `multiprocessing` registers the script under a second name.
        new = {name: sys.modules.get(name) for name in sorted(self._modules - before - {"__mp_main__"})}
        with_file = (name for name, module in new.items() if namespace_of(module).get("__file__"))
        own = {f"module {name}": new[name] for name in with_file if origin_of(name) is Origin.USER}
        self._roots |= own
        return bool(own)

    def _adopt(self) -> None:
        """Watch what was just loaded. Calls have had it already, so only their code can tell what they did to it."""
        # The old finder keeps its objects alive, so that no id is used twice.
        old = self._finder
        known = {(id(watched.value), watched.key) for watched in old.watched}
        self._find()
        for watched in self._watched:
            is_new = (id(watched.value), watched.key) not in known
            # Merely reading a `defaultdict` fills it, and a function can give each new key another value.
            fills_itself = isinstance(watched.value, defaultdict) and type(watched.value.default_factory) is not type
            fills_itself &= watched.is_users
            if (is_new or watched.role == "cache") and (fills_itself or self._is_written(watched)):
                trail = (watched.trail, watched.template, watched.key) if watched.key else watched.trail
                self._suspect(f"{render(trail)}, which an earlier call made")

    def _is_loading(self, watched: Watched, name: str | None, now: Any) -> bool:
        """Tell whether this change is the one that a lazy load makes."""
        if name is None:
            if watched.role != "contents" or not isinstance(watched.value, dict | list | set):
                return False
            if self._finder.written.get(id(watched.value), 0) & 1:
                return False
            names, new = names_of(watched.trail), watched.value
            # A dict of loaded things gains keys. Any other container is filled only once.
            keeps_all = now is not None and {*map(id, watched.before)} <= {*map(id, now)}
            if watched.before and not (isinstance(new, dict) and keeps_all) and not _fills_gaps(watched.before, now):
                return False
        else:
            old, new = watched.before.get(name, _UNBOUND), now.get(name)
            if old is _UNBOUND and _is_cached_property(watched.value, name):
                return True
            if not (old is _UNBOUND or old is True or (type(old) in ATOMS | CONTAINERS and not old)):
                return False
            names = names_of((None, watched.template, name))
        loaded = self._finder.effects.loaded_once
        # A number or a flag could be used as it was before the load. With a model or a table, that would raise.
        return any(it in loaded and not (loaded[it] and type(new) in ATOMS) for it in names)

    def _is_written(self, watched: Watched) -> bool:
        finder = self._finder
        if watched.role == "cache":
            return f"{getattr(watched.value, '__name__', '')}()" in finder.effects.written
        if watched.role == "variables":
            names = (it for name in watched.before for it in names_of((None, watched.template, name)))
            if not finder.effects.assigned.isdisjoint(names):
                return True
            if watched.is_users:
                return False
        if watched.role in ("generator", "iterator") and watched.is_users:
            return True
        if origin_of(type(watched.value).__module__) is Origin.STANDARD and not isinstance(watched.value, Collection):
            # A parser, a queue or a buffer is no model: to call it is to change it.
            return watched.role != "counter" and watched.is_users and bool(finder.exposed.get(id(watched.value)))
        return bool(finder.written.get(id(watched.value), 0) & (1 if type(watched.value) in CONTAINERS else -1))

    def _may_change(self, watched: Watched) -> bool:
        """Tell whether a call could change something and a later one change it back."""
        if watched.role == "variables" or not watched.is_users:
            return self._is_written(watched) or "*" in self._finder.effects.exposed
        levels = self._finder.exposed.get(id(watched.value), 0)
        if type(watched.value) in CONTAINERS:
            return bool(levels & 1 or (levels and watched.is_deep))
        return watched.role not in ("cache", "generator", "counter") and bool(levels)


def _read(watched: Watched) -> Any:
    try:
        return watched.read()
    except Exception:
        return None


def _differences(before: Any, now: Any) -> Iterator[str | None]:
    """Yield the name of each variable that differs, or None once if the contents do."""
    if type(before) is dict and now is not None:
        yield from (name for name in before | now if not _same(before.get(name, _UNBOUND), now.get(name, _UNBOUND)))
    elif now is None or len(now) != len(before) or not (all(map(is_, now, before)) or all(map(_same, now, before))):
        yield None


def _same(now: object, before: object) -> bool:
    return now is before or (type(now) is type(before) and type(now) in ATOMS and encode(now) == encode(before))


def _fills_gaps(before: list[Any], now: list[Any] | None) -> bool:
    """Tell whether only items that were None have changed, as in `state = {"model": None}`."""
    return (
        now is not None
        and len(now) == len(before)
        and all(a is None or a is b for a, b in zip(before, now, strict=True))
    )


def _is_cached_property(holder: object, name: str) -> bool:
    return type(inspect.getattr_static(type(holder), name, None)) is functools.cached_property


def _could_be_loading(watched: Watched, name: str | None, now: Any) -> bool:
    """A variable that was None and holds an object is likely a model, though we cannot prove it: it gets no warning."""
    return name is not None and watched.before.get(name) is None and not is_plain(now.get(name))
