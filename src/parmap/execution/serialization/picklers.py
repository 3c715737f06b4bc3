"""pickle, cloudpickle and dill, each made to refuse what it would otherwise carry with another meaning."""

import functools
import io
import operator
import os
import pickle
import sys
import threading
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from parmap.execution.serialization import identity, replicas
from parmap.execution.serialization.imports import home_of
from parmap.introspect.definitions import is_single_dispatch
from parmap.introspect.findings import Global
from parmap.introspect.origins import find_by_name, is_importable, namespace_of
from parmap.introspect.plain import CONTAINERS, is_plain
from parmap.introspect.resources import describe, resource_kind, standard_stream

SERIALIZERS = ("pickle", "cloudpickle", "dill")

CACHED_FUNCTION: type = type(functools.cache(len))
_LARGE = 1_000
_LOCKS: dict[type, str] = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_registry_lock = threading.RLock()


class Refused(pickle.PicklingError):
    """The serializer would carry this object, but the copy would not mean the same."""


@dataclass
class Packing:
    """How one object is to be serialized, and how far that got."""

    by_value: tuple[str, ...] = ()
    """The user's modules whose functions and classes travel as code."""
    by_name: Mapping[int, Global] = field(default_factory=dict)
    """By id, the objects of which the worker has its own, in its copy of a module."""
    open_namespaces: tuple[tuple[dict[str, Any], dict[str, Any]], ...] = ()
    """Globals that functions read by a string, each with the dict that stands for them in the bytes."""
    is_job: bool = False
    recent: deque[object] = field(default_factory=lambda: deque(maxlen=200))
    """The objects last begun. After a failure, the culprit is the last of them."""
    modules: dict[str, None] = field(default_factory=dict)
    """For a job, the modules that its objects come from."""


def dump(serializer: str, value: object, file: Any, packing: Packing) -> None:
    """Write a pickle that `pickle.loads` reads, whichever serializer made it."""
    pickler = _pickler_class(serializer)(file, pickle.HIGHEST_PROTOCOL)
    pickler.packing = packing
    if serializer == "pickle":
        pickler.dump(value)
        return
    import cloudpickle

    pickler.code_pickler = code_pickler = cloudpickle.Pickler(io.BytesIO())
    # cloudpickle gives the functions of one module one dict of globals, and looks it up here.
    for namespace, stand_in in packing.open_namespaces:
        code_pickler.globals_ref[id(namespace)] = stand_in
    for name in packing.by_value:
        code_pickler.globals_ref[id(namespace_of(sys.modules[name]))] = replicas.Namespace(name)
    with _registered_by_value(packing.by_value):
        pickler.dump(value)


@contextmanager
def _registered_by_value(names: tuple[str, ...]) -> Iterator[None]:
    if not names:
        yield
        return
    import cloudpickle

    with _registry_lock:
        added = [sys.modules[name] for name in names if name not in cloudpickle.list_registry_pickle_by_value()]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


class _Plain(pickle.Pickler):
    packing: Packing

    def reducer_override(self, value: Any) -> Any:
        reduced = _reduce_for_all(value, self.packing)
        if reduced is not NotImplemented or not issubclass(type(value), (type, FunctionType, CACHED_FUNCTION)):
            return reduced
        if value.__module__ == "__main__":
            if not self.packing.is_job and identity.shares_main(value):
                return NotImplemented
            raise Refused("it is defined in __main__, which a worker does not import")
        if "<" in getattr(value, "__qualname__", ""):
            raise Refused("it is a lambda or is defined in a function, so a worker cannot import it")
        return NotImplemented


@functools.cache
def _pickler_class(serializer: str) -> Any:
    """Make a pickler's class at first use: importing dill takes a tenth of a second."""
    if serializer == "pickle":
        return _Plain
    base = import_module(serializer).Pickler

    def reducer_override(self: Any, value: Any) -> Any:
        reduced = _reduce_for_all(value, self.packing)
        if reduced is NotImplemented:
            reduced = _reduce_code(value, self.packing, self.code_pickler, serializer)
        return reduced

    members: dict[str, object] = {"reducer_override": reducer_override}
    if serializer == "dill":
        # dill takes any dict with a "__name__" for a module's globals, and imports that name: maybe the user's script.
        members["dispatch"] = ChainMap({dict: pickle._Pickler.save_dict}, base.dispatch)  # type: ignore[attr-defined]
    return type("Pickler", (base,), members)


def _reduce_for_all(value: Any, packing: Packing) -> Any:
    cls: type = type(value)
    packing.recent.append(value)
    if packing.is_job:
        packing.modules[home_of(value)] = None
    if id(value) in packing.by_name:
        return _global, tuple(packing.by_name[id(value)])
    if resource_kind(cls) or hasattr(cls, "flush"):
        if stream := standard_stream(value):
            return _global, ("sys", stream)
        if resource_kind(cls):
            # dill would open the file again and so empty it, and cloudpickle would send a copy that swallows writes.
            raise Refused(f"it is {describe(value)}")
    if issubclass(cls, BaseException):
        return _reduce_exception(value)
    if issubclass(cls, type) and not packing.is_job:
        return identity.reduce_to_token(value)
    if cls is ModuleType and packing.by_value and value.__name__ in packing.by_value:
        return replicas.module, (value.__name__,)
    if value is os.environ:
        return _global, ("os", "environ")
    return NotImplemented


def _reduce_code(value: Any, packing: Packing, code_pickler: Any, serializer: str) -> Any:
    """Reduce functions and classes as cloudpickle does, under dill too.

    dill's own way loses enums and submodules, gives each function separate globals, and makes a new class each time.
    """
    cls = type(value)
    if cls is CACHED_FUNCTION and not _goes_by_name(value, packing):
        if serializer != "dill":
            raise Refused("it is an lru_cache that a worker cannot import")
        return _cached, (value.__wrapped__, value.cache_parameters())
    if cls is FunctionType and is_single_dispatch(value) and not _goes_by_name(value, packing):
        return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register_all
    if cls is functools.cached_property:  # It holds a lock before Python 3.12.
        return cls, (value.func,), {"attrname": value.attrname}
    if cls is CodeType:  # cloudpickle drops the file's name, which log lines, warnings and tracebacks show.
        return _code_in_file, (value.co_filename, *code_pickler.dispatch_table[cls](value))
    if cls is FunctionType:
        return code_pickler.reducer_override(value)
    if issubclass(cls, type):
        reduced = code_pickler.reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        return identity.reduce_with_token(value, reduced, packing.is_job)
    if serializer == "dill" and cls in _LOCKS:
        # dill's copy of a held lock stays held for ever, and even its copy of a free RLock cannot be acquired.
        return _lock, (_LOCKS[cls],)
    if serializer == "dill" and cls in CONTAINERS and len(value) > _LARGE and is_plain(value):
        return pickle.loads, (pickle.dumps(value, pickle.HIGHEST_PROTOCOL),)  # dill is pure Python.
    if serializer == "dill" and cls in (CellType, ModuleType, MappingProxyType):
        return code_pickler.dispatch_table[cls](value)
    return NotImplemented


def _code_in_file(filename: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    return make(*arguments).replace(co_filename=filename)


def _goes_by_name(definition: Any, packing: Packing) -> bool:
    module = getattr(definition, "__module__", None)
    found = find_by_name(module, getattr(definition, "__qualname__", None))
    return found is definition and is_importable(module) and module not in packing.by_value


def _reduce_exception(error: BaseException) -> Any:
    """Rebuild an exception without its own `__init__`, which may not take the `args` that it passed on."""
    cls = type(error)
    methods = (cls.__reduce__, cls.__reduce_ex__)
    if any(isinstance(method, FunctionType) for method in methods):
        return NotImplemented
    if not any(isinstance(method, FunctionType) for method in (cls.__init__, cls.__new__)):
        return NotImplemented
    reduced: Any = error.__reduce__()
    _, arguments, *state = reduced
    return _exception, (cls, arguments), *state


def _exception(cls: type[BaseException], arguments: tuple[object, ...]) -> BaseException:
    built_in: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = built_in.__new__(cls, *arguments)
    try:
        built_in.__init__(error, *arguments)
    except TypeError:
        error.args = arguments
    return error


def _global(module: str, name: str) -> object:
    return operator.attrgetter(name)(import_module(module))


def _lock(name: str) -> object:
    return getattr(threading, name)()


def _cached(fn: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(fn)


def _register_all(dispatcher: Any, registry: dict[type, object]) -> None:
    for cls, implementation in registry.items():
        dispatcher.register(cls, implementation)
