"""The rules for containers and instances. An instance is seen through `__reduce__`, as pickle sees it."""

import contextlib
import copyreg
import enum
import functools
import gc
import os
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from parmap.introspect.definitions import by_name
from parmap.introspect.findings import Edge, render, type_name
from parmap.introspect.origins import Origin, find_by_name, origin_of
from parmap.introspect.plain import ATOMS, encode_in_slices, is_plain
from parmap.introspect.resources import describe, is_closed, standard_stream
from parmap.introspect.visit import Rule, Visit

# Below this length, checking a container in bulk costs more than visiting its items.
_BULK = 12
_MANY = 200
# Library classes that only hold what the user put in them.
HOLDERS = frozenset({"builtins", "collections", "types", "argparse", "functools", "itertools", "array"})
# Their `__reduce__` copies or converts data, and the result holds no resource and none of the user's code.
COSTLY_PACKAGES = frozenset({"pandas", "polars", "scipy", "PIL", "sentencepiece", "spacy", "tiktoken", "datasets"})
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")


def container_rule(visit: Visit, container: Any) -> Sequence[Edge]:
    """The rule for exact lists, tuples, dicts and sets."""
    visit.note(type(container).__name__, len(container))
    return _contents(visit, container)


def _contents(visit: Visit, container: Any) -> Sequence[Edge]:
    is_set = isinstance(container, set | frozenset)
    if visit.sample is None and (is_set or len(container) >= _BULK) and is_plain(container):
        if visit.digest:
            for data in encode_in_slices(container):
                visit.note_bytes(data)
            if visit.owned and not visit.guessed:
                visit.findings.texts.append((container, visit.trail))
        return ()
    if visit.sample is None and not is_set and len(container) >= _MANY and (records := _as_records(container)):
        return records
    if isinstance(container, dict):
        return _items(list(islice(container.items(), visit.sample)))
    if is_set:
        members = sorted(container, key=visit.sort_key) if visit.digest else islice(container, visit.sample)
        return [("a member", None, member) for member in members]
    return [("[{}]", index, item) for index, item in enumerate(islice(container, visit.sample))]


def _as_records(container: Any) -> list[Edge] | None:
    """Turn many instances of one simple class, such as a dataclass, into plain data without a Python loop."""
    values = container.values() if isinstance(container, dict) else container
    kind, *others = set(map(type, values))
    if others or any("_parmap_fingerprint_" in vars(base) for base in type.mro(kind)):
        return None
    if _picklers(kind) or kind in copyreg.dispatch_table:
        return None
    if issubclass(kind, tuple) and not kind.__dictoffset__ and kind.__iter__ is tuple.__iter__:
        states: list[Any] = list(map(tuple, values))
    elif _is_bare(kind):
        states = list(map(object.__getstate__, values))
    else:
        return None
    keys = list(container) if isinstance(container, dict) else None
    if not (is_plain(states) and is_plain(keys)):
        return None
    return [("", "records", kind), ("", None, keys), ("", None, states)]


def _is_bare(kind: type) -> bool:
    """Tell whether a class keeps all its state in attributes: each of its bases is the user's and is Python code."""
    bases = type.mro(kind)[:-1]
    is_python = all("__dict__" in vars(base) or "__slots__" in vars(base) or base.__base__ in bases for base in bases)
    return is_python and all(origin_of(base.__module__) is Origin.USER for base in bases)


def _items(items: Iterable[tuple[Any, Any]]) -> list[Edge]:
    edges: list[Edge] = []
    for key, value in items:
        if type(key) in ATOMS:
            edges.append(("[{!r}]", key, value))
        else:
            edges += [("a key", None, key), ("a value", None, value)]
    return edges


def collection_rule(visit: Visit, collection: Any) -> Sequence[Edge]:
    """The rule for subclasses of the built-in containers, whose `__reduce__` may hide attributes or reorder a set."""
    kind = type(collection)
    base: Any = next(base for base in (OrderedDict, dict, list, set, frozenset, deque) if issubclass(kind, base))
    # The base's own methods are used, since a subclass's may compute, or count the access.
    if issubclass(base, dict):
        copy: Any = dict(islice(base.items(collection), visit.sample))
    else:
        copy = (frozenset if base in (set, frozenset) else list)(islice(base.__iter__(collection), visit.sample))
    visit.note("collection", len(copy), collection.maxlen if base is deque else None)
    edges = [("", None, kind), *_contents(visit, copy)]
    if issubclass(kind, defaultdict):
        edges.append((".{}", "default_factory", collection.default_factory))
    return edges + _state(object.__getstate__(collection))


def instance_rule(visit: Visit, instance: Any, *, ignored: Iterable[str] = ()) -> Sequence[Edge]:
    kind: Any = type(instance)
    if is_process_wide(instance):
        visit.note("process-wide", standard_stream(instance))
        return ()
    is_users = visit.origin(kind.__module__) is Origin.USER
    if is_users or kind.__module__ not in HOLDERS:
        visit.owned = is_users
    if not visit.digest and _is_costly(visit, kind):
        return [("", None, kind)]
    try:
        reducer = copyreg.dispatch_table.get(kind)
        reduced: Any = reducer(instance) if reducer else kind.__reduce_ex__(instance, 5)
        if isinstance(reduced, str):
            return _singleton(visit, instance, reduced)
        build, arguments, state, items, pairs, setter = reduced + (None,) * (6 - len(reduced))
        edges: list[Edge] = [("", None, kind), ("", None, build), ("", None, setter)]
        edges += [("", index, argument) for index, argument in enumerate(arguments)]
        if items is not None:
            edges.append(("", "items", list(items)))
        if pairs is not None:
            edges.append(("", "pairs", list(pairs)))
    except Exception as error:
        return _opaque(visit, instance, error)
    return edges + _state(state, {*ignored, *(() if is_users else _lazy_attributes(kind))})


def _state(state: Any, ignored: Iterable[str] = ()) -> list[Edge]:
    """Name the entries of a state as attributes, where it has the usual form."""
    if state is None:
        return []
    parts = state if type(state) is tuple and len(state) == 2 else (state,)
    if not all(part is None or (type(part) is dict and set(map(type, part)) <= {str}) for part in parts):
        return [("", "state", state)]
    return [(".{}", name, value) for part in parts if part for name, value in part.items() if name not in ignored]


def is_process_wide(value: object) -> bool:
    """Tell whether this is a standard stream or the environment."""
    return bool(standard_stream(value)) if hasattr(type(value), "write") else value is os.environ


@functools.lru_cache(maxsize=1024)
def _lazy_attributes(kind: type) -> list[str]:
    bases = type.mro(kind)
    names = [name for base in bases for name, entry in vars(base).items() if type(entry) is functools.cached_property]
    # The cookie jar of an HTTP session, and its policy, note the time of each request.
    return [*names, "_now"] if any(base.__module__ == "http.cookiejar" for base in bases) else names


def _is_costly(visit: Visit, kind: type) -> bool:
    """Tell whether a library would serialize this object's data just to show its state."""
    for base, compiled in _picklers(kind):
        module = str(base.__module__)
        if visit.origin(module) is Origin.INSTALLED and (compiled or module.partition(".")[0] in COSTLY_PACKAGES):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _picklers(kind: type) -> list[tuple[type, bool]]:
    return [
        (base, not isinstance(vars(base)[name], FunctionType))
        for base in type.mro(kind)[:-1]
        for name in _PICKLING_METHODS
        if name in vars(base)
    ]


def _singleton(visit: Visit, instance: Any, name: str) -> Sequence[Edge]:
    """Pickle would send only the name. That is enough for a library's object, but says nothing of the user's."""
    module = getattr(instance, "__module__", None)
    if find_by_name(module, name) is not instance:
        homes = (home for home in sorted(sys.modules) if find_by_name(home, name) is instance)
        module = next((home for home in homes if origin_of(home) is not Origin.USER), module)
    visit.note("singleton", str(module), name)
    is_found = find_by_name(module, name) is instance
    if visit.origin(module if is_found else type(instance).__module__) is Origin.USER:
        return [("", None, type(instance)), *_state(object.__getstate__(instance))]
    return () if is_found else _opaque(visit, instance, LookupError(f"no library holds it under the name {name!r}"))


def _opaque(visit: Visit, instance: object, error: Exception) -> Sequence[Edge]:
    kind = type(instance)
    visit.cannot_hash(f"a {type_name(kind)} does not show its state ({error})")
    if str(kind.__module__).startswith("multiprocess"):
        return ()  # Queues and shared values are made to be inherited, pipes and all.
    # It may still hold a resource, as a `csv.writer` holds its file.
    with contextlib.suppress(Exception):
        return _state(vars(instance))
    # Compiled code may keep a list with slots that hold nothing. Python crashes on those, and the collector skips them.
    held = gc.get_referents(instance)
    items = gc.get_referents(*(value for value in held if type(value) in (list, tuple)))
    held += [item for item in items if type(item) not in ATOMS]
    left_out = type, ModuleType, FrameType, list, tuple
    return [("", None, value) for value in held if not issubclass(type(value), left_out)]


def resource_rule(visit: Visit, resource: Any) -> Sequence[Edge]:
    if stream := standard_stream(resource):
        visit.note("process-wide", stream)
    elif is_closed(resource):
        visit.note(describe(resource))
    else:
        visit.cannot_hash(f"it is {describe(resource)}")
        if not visit.guessed:
            visit.findings.resources.append(f"{render(visit.trail)} is {describe(resource)}")
    return ()


def method_rule(visit: Visit, method: Any) -> Sequence[Edge]:
    """The rule for bound methods and compiled functions."""
    owner, name = method.__self__, str(getattr(method, "__name__", ""))
    module = getattr(method, "__module__", None)
    # pybind11 binds its functions to a record of its own.
    is_free = owner is None or isinstance(owner, ModuleType) or type(owner).__name__.startswith(("PyCapsule", "pybind"))
    if is_free and not hasattr(method, "__func__"):
        module = module or getattr(owner, "__name__", None)
        visit.origin(module)
        visit.findings.compiled.add(name)
        visit.note("compiled function", str(module), name, str(method.__qualname__))
        return ()
    home = type(owner).__module__
    if visit.origin(home) is not Origin.USER and find_by_name(home, name) is method:
        # Such as `random.choice`, a method of the module's hidden generator, whose state is no input of a map.
        visit.note("named", home, name)
        return ()
    visit.note("method", name)
    return [(".{}", "__func__", getattr(method, "__func__", None)), (".{}", "__self__", owner)]


def descriptor_rule(visit: Visit, descriptor: Any) -> Sequence[Edge]:
    visit.note("descriptor", descriptor.__name__)
    return [("", None, descriptor.__objclass__)]


def cached_function_rule(visit: Visit, wrapper: Any) -> Sequence[Edge]:
    if by_name(visit, wrapper):
        return ()
    visit.findings.caches.append(wrapper)
    visit.note("lru_cache", wrapper.cache_parameters()["typed"])
    return [("", None, wrapper.__wrapped__)]


def enum_rule(visit: Visit, member: enum.Enum) -> Sequence[Edge]:
    visit.note("member", str(member._name_))
    own = [(".{}", name, value) for name, value in vars(member).items() if name[0] != "_" or name[-1] != "_"]
    return [("", None, type(member)), (".{}", "value", member._value_), *own]


def partial_rule(visit: Visit, partial: Any) -> Sequence[Edge]:
    return [
        ("", None, type(partial)),
        ("", None, partial.func),
        *(("argument {}", index, value) for index, value in enumerate(partial.args)),
        *(("argument {!r}", name, value) for name, value in partial.keywords.items()),
        *((".{}", name, value) for name, value in vars(partial).items()),
    ]


def buffer_rule(visit: Visit, buffer: Any) -> Sequence[Edge]:
    if visit.digest:
        with memoryview(buffer) as view:
            visit.note(type(buffer).__name__, view.format, view.shape)
            visit.note_bytes(view if view.c_contiguous else view.tobytes())
    return ()


def stateless_rule(visit: Visit, value: object) -> Sequence[Edge]:
    """The rule for what has no bearing on a result: locks, loggers and progress bars."""
    visit.note("stateless", type_name(type(value)))
    return ()


def fingerprint_rule(visit: Visit, value: Any) -> Sequence[Edge]:
    visit.origin("parmap")
    if visit.digest:
        fingerprint = value._parmap_fingerprint_()
        if fingerprint is None:
            visit.cannot_hash(f"this {type(value).__name__} has no fingerprint")
        visit.note("fingerprint", fingerprint)
    return ()


def attributes_rule(*names: str) -> Rule:
    """Make the rule for a class that pickle refuses, and that these attributes describe."""

    def rule(visit: Visit, value: Any) -> Sequence[Edge]:
        own = [(".{}", name, entry) for name, entry in getattr(value, "__dict__", {}).items() if name != "lock"]
        if type(value) in (staticmethod, classmethod):
            own = []  # Copies of the function's own name and module.
        return [("", None, type(value)), *(("", name, getattr(value, name)) for name in names), *own]

    return rule


def ignoring_rule(*names: str) -> Rule:
    """Make the rule for a library's class with attributes that fill as it is used."""
    return functools.partial(instance_rule, ignored=names)


def view_rule(convert: Any) -> Rule:
    """Make the rule for a view or a weak container, which counts by what `convert` gets out of it."""

    def rule(visit: Visit, value: Any) -> Sequence[Edge]:
        return [("", None, type(value)), ("", None, convert(value))]

    return rule


def cell_rule(visit: Visit, cell: Any) -> Sequence[Edge]:
    with contextlib.suppress(ValueError):
        return [("", "cell", cell.cell_contents)]
    return ()


def context_variable_rule(visit: Visit, variable: Any) -> Sequence[Edge]:
    with contextlib.suppress(LookupError):
        return [("", "value", variable.get())]
    return ()


def dict_rule(visit: Visit, mapping: Any) -> Sequence[Edge]:
    """The rule for dicts, of which `sys.modules` is not entered: it would bring in the whole process."""
    return stateless_rule(visit, mapping) if mapping is sys.modules else container_rule(visit, mapping)
