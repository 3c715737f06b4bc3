"""The rules for functions, classes and modules: the user's are entered, and a library's count by name."""

import builtins
import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from parmap.introspect.bytecode import Chains, Import, Uses, code_digest, uses_of
from parmap.introspect.findings import Edge, Global, Trail
from parmap.introspect.origins import Origin, find_by_name, is_importable, locate, namespace_of
from parmap.introspect.plain import is_plain
from parmap.introspect.visit import Visit
from parmap.released_names import stored_name

_WHOLE: Chains = {(): None}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Entries of a class that tell where it stands, that fill with use, or that are derived from its other entries.
CLASS_NOISE = frozenset(
    {
        *("__dict__", "__weakref__", "__module__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
        *("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
        *("_value2member_map_", "_hashable_values_", "_unhashable_values_", "_unhashable_values_map_"),
        *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__", "__signature__"),
        *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
    }
)
_MODULE_NOISE = frozenset(
    {
        *("__builtins__", "__cached__", "__doc__", "__file__", "__loader__", "__name__", "__package__", "__path__"),
        *("__spec__", "__warningregistry__", "__annotations__", "__annotate__", "__conditional_annotations__"),
    }
)
_NOTEBOOK_NOISE = frozenset({"In", "Out", "exit", "quit", "get_ipython", "open", "__builtin__", "__session__"})


def function_rule(visit: Visit, fn: FunctionType) -> Sequence[Edge]:
    if by_name(visit, fn):
        return ()
    # `functools.wraps` copies `__module__`, so only the globals tell whose code this is.
    home = fn.__globals__.get("__name__")
    if visit.origin(home) is Origin.USER or namespace_of(sys.modules.get(home or "")) is not fn.__globals__:
        visit.refer(id(fn), fn, f"function {_dotted(home, fn.__code__.co_qualname)}", lambda: _function(visit, fn))
        return ()
    visit.note("made by a library", home, fn.__code__.co_qualname)
    visit.owned = False
    if is_single_dispatch(fn):
        return [(".{}", "registry", dict(vars(fn)["registry"]))]  # Its closure is a cache.
    return [*_defaults(fn), *(("closure {!r}", name, _content(cell)) for name, cell in _cells(fn)), *_attributes(fn)]


def is_single_dispatch(fn: FunctionType) -> bool:
    """Tell whether `functools.singledispatch` made this function."""
    return fn.__globals__ is vars(functools) and fn.__code__.co_qualname.startswith("singledispatch.")


def class_rule(visit: Visit, cls: type) -> Sequence[Edge]:
    if not by_name(visit, cls):
        if cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE:
            visit.refer(id(cls), cls, f"class {_dotted(cls.__module__, cls.__qualname__)}", lambda: _class(visit, cls))
        else:
            visit.note("compiled class", str(cls.__module__), cls.__qualname__)
    return ()


def module_rule(visit: Visit, module: ModuleType) -> Sequence[Edge]:
    """A module that is passed around whole may have any of its globals read."""
    namespace = namespace_of(module)
    name = str(namespace.get("__name__"))
    visit.note("module", name)
    if visit.origin_in(namespace) is Origin.USER:
        visit.refer(id(module), module, f"module {name}", lambda: _all_globals(visit, namespace))
    return ()


def code_rule(visit: Visit, code: CodeType) -> Sequence[Edge]:
    if visit.digest:
        visit.note(code_digest(code))
    return ()


def by_name(visit: Visit, definition: Any) -> bool:
    """Note a library's function or class by its name, and return True. For the user's, record where it is found."""
    module, name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", None)
    origin = visit.origin(module)
    if find_by_name(module, name) is not definition:
        return False
    if origin is Origin.USER:
        if is_importable(module):
            visit.findings.globals[Global(str(module), str(name).partition(".")[0])] = None
        return False
    if isinstance(definition, FunctionType) and visit.origin(definition.__globals__.get("__name__")) is Origin.USER:
        # The user's wrapper, put in the place of a library's function. Generated code has no file and is the library's.
        home = definition.__globals__.get("__name__")
        if namespace_of(sys.modules.get(home or "")) is definition.__globals__:
            return False
    visit.note("named", *stored_name(str(module), str(name)))
    return True


def read_global(visit: Visit, namespace: dict[str, Any], name: str, chains: Iterable[tuple[str, ...]]) -> str:
    """Follow a global of the user's, used in these ways. Return the name of its part."""
    module = namespace.get("__name__")

    def edges() -> Sequence[Edge]:
        visit.found_variable(namespace, name, "global {!r}")
        if name not in namespace:
            visit.note("unbound")
            return ()
        if is_importable(module) and namespace_of(sys.modules[str(module)]) is namespace and name not in _MODULE_NOISE:
            visit.findings.globals[Global(str(module), name)] = None
        return _unless_module(visit, "global {!r}", name, namespace[name])

    part = visit.refer((id(namespace), name), namespace, f"global {_dotted(module, name)}", edges)
    _follow(visit, "global {!r}", name, namespace.get(name), chains)
    return part


def _function(visit: Visit, fn: FunctionType) -> Sequence[Edge]:
    uses = uses_of(fn.__code__)
    visit.findings.names |= uses.names
    visit.findings.rebound |= uses.rebound
    visit.note(str(fn.__name__))
    code_rule(visit, fn.__code__)
    for name, chains in uses.globals.items():
        if name in fn.__globals__:
            read_global(visit, fn.__globals__, name, chains)
        elif name in vars(builtins) and _is_users(visit, vars(builtins)[name]):
            read_global(visit, vars(builtins), name, chains)
        elif name not in vars(builtins):
            visit.found_variable(fn.__globals__, name, "global {!r}")
    for name, cell in _cells(fn):
        if name != "__classdict__":
            _read_cell(visit, fn, name, cell, uses.variables.get(name, {}))
    for statement in uses.imports:
        chains = uses.variables.get(statement.variable, {}) if statement.variable else _WHOLE
        _import(visit, statement, fn.__globals__.get("__package__"), chains)
    _lookups_by_string(visit, fn, uses)
    visit.found_function(fn)
    return [*_defaults(fn), *_attributes(fn)]


def describe_function(fn: FunctionType, *, with_source: bool) -> dict[str, Any]:
    """Return what introspection can see of a function, and its code does not hold."""
    found: dict[str, Any] = {"__doc__": None if fn.__doc__ in fn.__code__.co_consts else fn.__doc__}
    try:
        found["__annotations__"] = fn.__annotations__
    except Exception:  # From Python 3.14 on they are computed now, and may name what only a type checker imports.
        found["__annotate__"] = getattr(fn, "__annotate__", None)
    if with_source:
        with contextlib.suppress(OSError):
            found["source"] = inspect.getsource(fn)
    return {name: value for name, value in found.items() if value}


def quoted_names(annotations: object, namespace: dict[str, Any]) -> list[str]:
    """Return the globals that annotations name in strings, as in `"Point"` and `list["Point"]`."""
    quoted = re.findall(r"'[^']*'|\"[^\"]*\"", repr([*annotations.values()])) if type(annotations) is dict else []
    return [name for name in dict.fromkeys(re.findall(r"\w+", " ".join(quoted))) if name in namespace]


def _read_cell(visit: Visit, fn: FunctionType, name: str, cell: CellType, chains: Chains) -> None:
    def edges() -> Sequence[Edge]:
        visit.found_variable(cell, name, "closure {!r}")
        return _unless_module(visit, "closure {!r}", name, _content(cell))

    visit.refer(id(cell), cell, f"captured value {name} of {fn.__name__}", edges)
    _follow(visit, "closure {!r}", name, _content(cell), chains)


def _unless_module(visit: Visit, template: str, name: str, value: object) -> Sequence[Edge]:
    """A variable that holds a module counts by the module's name: `_follow` adds what is used of it."""
    if not issubclass(type(value), ModuleType):
        return [(template, name, value)]
    visit.note("module", str(namespace_of(value).get("__name__")))
    return ()


def _follow(visit: Visit, template: str, key: str, module: Any, chains: Iterable[tuple[str, ...]]) -> None:
    """If a variable holds a module, visit the attributes that are read from it."""
    if not issubclass(type(module), ModuleType):
        return
    namespace = namespace_of(module)
    origin = visit.origin_in(namespace)
    if module is sys and any(chain in (("path", "insert"), ("path", "append")) for chain in chains):
        # The path serves only to find modules, and the record of use notes which were found.
        chains = [chain for chain in chains if chain[:1] != ("path",)]
    before = visit.trail
    visit.trail = (before, template, key)
    for chain in chains:
        if origin is not Origin.USER:
            _library_attribute(visit, namespace, chain)
            continue
        if chain and chain[0] not in namespace and "__getattr__" in namespace:
            read_global(visit, namespace, "__getattr__", _WHOLE)
            visit.findings.is_partial |= not visit.imports
            if visit.imports:
                # What a lazy module hands out is known only by asking it, as the function is about to.
                with contextlib.suppress(Exception):
                    read_global(visit, {"__name__": key, chain[0]: getattr(module, chain[0])}, chain[0], [chain[1:]])
        if chain and (chain[0] in namespace or not chain[0].startswith("__")):
            read_global(visit, namespace, chain[0], [chain[1:]])
        else:
            module_rule(visit, module)
    visit.trail = before


def _library_attribute(visit: Visit, namespace: dict[str, Any], chain: tuple[str, ...]) -> None:
    """A library's global counts if the user may have set it: it is plain data, or the user's own code."""
    for name in chain:
        value = namespace.get(name)
        if not issubclass(type(value), ModuleType):
            if value is not None and (is_plain(value) or _is_users(visit, value)):
                _library_global(visit, namespace, name)
            return
        namespace = namespace_of(value)


def _library_global(visit: Visit, namespace: dict[str, Any], name: str) -> None:
    module = str(namespace.get("__name__"))

    def edges() -> Sequence[Edge]:
        visit.owned = False
        visit.found_variable(namespace, name, ".{}")
        if module != "sys" and is_importable(module):
            visit.findings.globals[Global(module, name)] = None
        return [(".{}", name, namespace[name])]

    visit.refer((id(namespace), name), namespace, f"global {module}.{name}", edges)


def _is_users(visit: Visit, value: object) -> bool:
    if not isinstance(value, FunctionType):
        return False
    home = value.__globals__.get("__name__")
    return (home == "__main__" or is_importable(home)) and visit.origin_in(value.__globals__) is Origin.USER


def _import(visit: Visit, statement: Import, package: str | None, chains: Chains) -> None:
    try:
        name = resolve_name("." * statement.level + statement.module, package)
    except ImportError:
        return
    if visit.origin(name) is not Origin.USER:
        return
    module = _load(visit, name)
    if module is None:
        return
    if statement.member is not None:
        if statement.member not in namespace_of(module) and "__path__" in namespace_of(module):
            _load(visit, f"{name}.{statement.member}")
        chains = {(statement.member, *chain): None for chain in chains or _WHOLE}
    elif statement.binds_top:
        module = sys.modules.get(name.partition(".")[0])
    _follow(visit, "import {}", name, module, chains)


def _load(visit: Visit, name: str) -> object:
    """Return a module of the user's that a function imports."""
    if name not in sys.modules and locate(name) is not None:
        if not visit.imports:
            visit.findings.is_partial = True
            return None
        try:
            importlib.import_module(name)
            visit.has_imported |= name in sys.modules
        except (Exception, SystemExit) as error:
            if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
                visit.cannot_hash(f"importing {name} raised {type(error).__name__}: {error}")
    visit.note("import", name, name in sys.modules)
    if is_importable(name):
        visit.findings.modules[name] = None
    return sys.modules.get(name)


def _lookups_by_string(visit: Visit, fn: FunctionType, uses: Uses) -> None:
    """Follow what the function may find by a string: environment variables, modules and its own globals."""
    if not uses.names.isdisjoint(("environ", "getenv")):
        for name in _strings(fn, uses):
            if name.isidentifier() and name in os.environ:
                _environment_variable(visit, name)
    if not uses.names.isdisjoint(("import_module", "__import__")) or {"sys", "modules"} <= uses.names:
        for name in _strings(fn, uses):
            if all(word.isidentifier() for word in name.lstrip(".").split(".")):
                level = len(name) - len(name.lstrip("."))
                _import(
                    visit, Import(name[level:], level, None, False, None), fn.__globals__.get("__package__"), _WHOLE
                )
    if any(name in uses.globals and name not in fn.__globals__ for name in ("globals", "eval", "exec")):
        namespace, trail = fn.__globals__, visit.trail
        if not any(namespace is known for known in visit.findings.open_namespaces):
            visit.findings.open_namespaces.append(namespace)

            def guess() -> None:
                visit.trail, visit.guessed = (trail, "{}", "globals()"), True
                name = f"globals of {namespace.get('__name__')}"
                visit.refer(("globals", id(namespace)), namespace, name, lambda: _all_globals(visit, namespace))

            visit.last.append(guess)


def _environment_variable(visit: Visit, name: str) -> None:
    visit.refer(("environ", name), None, f"environment variable {name}", lambda: [("", None, os.environ.get(name))])


def _strings(fn: FunctionType, uses: Uses) -> list[str]:
    """Return the strings that a function has in hand: its constants, and its globals, cells and defaults."""
    values = [
        *(fn.__globals__.get(name) for name in uses.globals),
        *(_content(cell) for _, cell in _cells(fn)),
        *(value for _, _, value in _defaults(fn)),
    ]
    return [*uses.strings, *(value for value in values if type(value) is str)]


def own_globals(namespace: dict[str, Any]) -> list[str]:
    """Return the names in a module that its own code defined."""
    names = [name for name in list(namespace) if isinstance(name, str) and name not in _MODULE_NOISE]
    if "get_ipython" in namespace and "In" in namespace:
        history = ("", "i", "ii", "iii", "ih", "oh", "dh")
        names = [
            name
            for name in names
            if name not in _NOTEBOOK_NOISE and not (name[0] == "_" and name.strip("_0123456789") in history)
        ]
    return sorted(names)


def _all_globals(visit: Visit, namespace: dict[str, Any]) -> Sequence[Edge]:
    visit.found_namespace(namespace)
    for name in own_globals(namespace):
        read_global(visit, namespace, name, _WHOLE)
    return ()


def _class(visit: Visit, cls: type) -> Sequence[Edge]:
    visit.findings.classes.append(cls)
    visit.last.append(functools.partial(_subclasses, visit, cls, visit.trail))
    entries = {name: value for name, value in vars(cls).items() if name not in CLASS_NOISE}
    if "__dataclass_fields__" in entries and str(entries.get("__doc__")).startswith(cls.__name__ + "("):
        del entries["__doc__"]  # Generated, with the addresses of the defaults.
    if "__attrs_attrs__" in entries:
        entries.pop("__hash__", None)  # Generated, with a constant that follows the hash seed.
    if "__annotations__" in vars(cls) or sys.version_info >= (3, 14):
        with contextlib.suppress(Exception):
            if cls.__annotations__:
                entries["__annotations__"] = cls.__annotations__
    return [
        ("metaclass", None, type(cls)),
        *(("base class {}", base.__name__, base) for base in cls.__bases__),
        *((".{}", name, value) for name, value in entries.items()),
    ]


def _subclasses(visit: Visit, cls: type, trail: Trail) -> None:
    """Code that finds its plug-ins through `__subclasses__()` reaches classes that it never names."""
    if "__subclasses__" in visit.findings.names:
        visit.trail = trail
        subclasses: list[type] = type.__subclasses__(cls)
        edges = [("subclass {}", subclass.__name__, subclass) for subclass in subclasses]
        visit.refer(("subclasses", id(cls)), cls, f"subclasses of {cls.__qualname__}", lambda: edges)


def _defaults(fn: FunctionType) -> list[Edge]:
    code = fn.__code__
    positional = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False)
    return [("default {!r}", name, value) for name, value in (*positional, *(fn.__kwdefaults__ or {}).items())]


def _attributes(fn: FunctionType) -> list[Edge]:
    return [(".{}", name, value) for name, value in vars(fn).items()]


def _cells(fn: FunctionType) -> Iterable[tuple[str, CellType]]:
    return zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return NotImplemented


def _dotted(module: object, name: str) -> str:
    return name if module in ("__main__", None) else f"{module}.{name}"
