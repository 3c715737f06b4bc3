"""What a map leaves in a Ray worker's process, and whether another map may run there.

    the user's modules, and packages in pure Python    forgotten, so that the next map imports them afresh
    the standard library and the packages in _KEPT     kept, if they are as their import left them
    anything else that changed                         residue: the process is not used again

A new process costs only time, so each doubt counts as residue.
"""

import contextlib
import csv
import gc
import locale
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
import typing
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from parmap.execution.guards.cpus import current_mask
from parmap.execution.guards.libraries import loaded_libraries
from parmap.execution.serialization import replicas
from parmap.execution.serialization.picklers import CACHED_FUNCTION
from parmap.introspect.origins import Origin, namespace_of, origin_of

# What parmap's own work in a worker imports. Native code cannot be imported a second time.
_KEPT = frozenset({"PIL", "cloudpickle", "numpy", "parmap", "pyarrow", "ray", "xxhash"})
# The first two run the worker, so their globals change all the time. Each Cython module adds its types to the third.
_UNWATCHED = ("parmap.", "ray.", "_cython_")
# The globals and class attributes that ordinary use changes. So does any with "cache" in its name.
_BOOKKEEPING = {
    "": {"__annotations__", "__slotnames__", "__warningregistry__", "__builtins__", "dispatch_table"},
    "PIL.Image": {"DECODERS", "ENCODERS", "EXTENSION", "ID", "MIME", "OPEN", "SAVE", "SAVE_ALL", "_initialized"},
    "_frozen_importlib_external": {"_epoch"},
    "asyncio.events": {"_event_loop_policy"},
    "concurrent.futures": {"ProcessPoolExecutor", "ThreadPoolExecutor"},
    "sys": {"modules"},
    "tempfile": {"_name_sequence"},
    "threading": {"_threading_atexits"},
    "typing": {"_overload_registry"},
}
_CONTAINERS = set(map(id, (dict, list, set, defaultdict, OrderedDict)))  # A class need not be hashable.
_MOST_GROWTH = 512 << 20
_MISSING = object()


class Baseline:
    """This process before its first map."""

    def __init__(self) -> None:
        self._modules: dict[str, object] = {}
        self._watched: list[_Watched] = []
        self._foreign: list[str] = []
        """The user's modules that are not ours to forget: Ray can make an actor of a process that has run tasks."""
        self._caches = [typing.clear_overloads, *getattr(typing, "_cleanups", ())]
        self._importing = threading.local()
        self._path, self._folder, self._filters = list(sys.path), os.getcwd(), list(warnings.filters)
        tempfile.gettempdir()  # Its first call sets a global.
        self._settings = _settings()
        self._memory = _own_memory()
        self._watch_imports()  # It sets a global, so it comes before the globals are noted.
        self._keep(set(sys.modules))
        gc.freeze()

    def restore(self) -> str | None:
        """Undo what can be undone. Return the name of some residue, or None if the process is as good as new."""
        strangers = {name: module for name, module in list(sys.modules.items()) if name not in self._modules}
        if native := [name for name, module in strangers.items() if _is_native(module)]:
            return f"the native module {native[0]}"
        names = {"__main__", *strangers}
        del strangers
        replicas.forget_jobs()
        for name in names - {"__main__"}:
            sys.modules.pop(name, None)
        sys.path[:] = self._path
        os.chdir(self._folder)
        warnings.resetwarnings()
        warnings.filters.extend(self._filters)  # type: ignore[attr-defined]
        for clear in self._caches:
            clear()
        gc.collect()
        residue = next(self._residue(names), None)
        # Only what the next map makes is then collected and searched.
        gc.freeze()
        return residue

    def _residue(self, forgotten: set[str]) -> Iterator[str]:
        yield from (f"the module {name}, imported before the map" for name in self._foreign)
        yield from (name for name, value in _settings().items() if value != self._settings[name])
        if _own_memory() > self._memory + _MOST_GROWTH:
            yield "memory"
        for name, module in self._modules.items():
            if sys.modules.get(name) is not module:
                yield f"the module {name}"
        yield from filter(None, map(_Watched.change, self._watched))
        # A library that still holds the user's code, as a registry does, would run it or refuse its next import.
        for value in gc.get_objects():
            if (home := _home(value)) in forgotten:
                yield f"code from {home}"

    def _keep(self, names: set[str]) -> None:
        self._foreign += filter(_is_the_users, names)
        for name in names:
            module = self._modules[name] = sys.modules.get(name)
            if name.startswith("parmap."):
                self._caches += _caches(namespace_of(module))
            if not f"{name}.".startswith(_UNWATCHED):
                self._watched += _watch(name, namespace_of(module))

    def _watch_imports(self) -> None:
        """Take a library's state right after its import, before the user's next line can change a setting of it.

        If Python stops calling this private function, the library counts as a stranger, which is safe.
        """
        machinery: Any = sys.modules["importlib._bootstrap"]
        find_and_load = machinery._find_and_load

        def watching(name: str, *args: object) -> object:
            if name in sys.modules or getattr(self._importing, "library", False) or not _is_kept(name):
                return find_and_load(name, *args)
            before, self._importing.library = set(sys.modules), True
            try:
                return find_and_load(name, *args)
            finally:
                self._importing.library = False
                self._keep(sys.modules.keys() - before)

        machinery._find_and_load = watching


class _Watched:
    """The globals of a module, the attributes of one of its classes, or the items of one of its containers."""

    __slots__ = ("_before", "_live", "_module", "_name")

    def __init__(self, module: str, name: str, live: Any) -> None:
        self._module, self._name, self._live, self._before = module, name, live, live.copy()

    def change(self) -> str | None:
        if self._live == self._before:
            return None
        if self._name:
            return f"{self._module}.{self._name}"
        for name in self._live.keys() | self._before.keys():
            old, new = self._before.get(name, _MISSING), self._live.get(name, _MISSING)
            is_submodule = old is _MISSING and new is sys.modules.get(f"{self._module}.{name}")
            if new is not old and not is_submodule and not _is_bookkeeping(self._module, name):
                return f"{self._module}: {name}"
        self._before = self._live.copy()
        return None


def _watch(module: str, namespace: dict[str, Any]) -> Iterator[_Watched]:
    yield _Watched(module, "", namespace)
    for name, value in list(namespace.items()):
        kind = type(value)
        if id(kind) in _CONTAINERS:
            if not _is_bookkeeping(module, name):
                yield _Watched(module, name, value)
        elif issubclass(kind, type) and _home(value) == module:
            yield _Watched(module, "", vars(value))


def _is_bookkeeping(module: str, name: str) -> bool:
    return name in _BOOKKEEPING[""] or name in _BOOKKEEPING.get(module, ()) or "cache" in name.lower()


def _is_kept(module: str) -> bool:
    top = module.partition(".")[0]
    return top in _KEPT or (top in sys.stdlib_module_names and origin_of(top) is Origin.STANDARD)


def _is_the_users(module: str) -> bool:
    if module.partition(".")[0] in ("__main__", "__mp_main__", "sitecustomize", "usercustomize", *_KEPT):
        return False
    return "__file__" in namespace_of(sys.modules.get(module)) and origin_of(module) is Origin.USER


def _is_native(module: object) -> bool:
    return str(namespace_of(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))


def _home(value: Any) -> str | None:
    """Return the name of the module whose code this is, if it is code."""
    kind = type(value)
    if kind is FunctionType:
        name = value.__globals__.get("__name__")
    elif issubclass(kind, type):
        name = vars(value).get("__module__")
    else:
        name = namespace_of(value).get("__name__") if issubclass(kind, ModuleType) else None
    return name if isinstance(name, str) else None


def _caches(namespace: dict[str, Any]) -> list[Callable[[], None]]:
    """Return what empties each bounded cache of a module. Its keys can be the user's classes or files."""
    functions: list[Any] = [value for value in namespace.values() if type(value) is CACHED_FUNCTION]
    return [function.cache_clear for function in functions if function.cache_parameters()["maxsize"] is not None]


def _settings() -> dict[str, object]:
    """Return the state of this process that no module's globals show."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "the environment": dict(os.environ),
        "a thread": set(sys._current_frames()),
        "a child process": _has_children(),
        "an open file": _open_files(),
        "a GPU": any(library.kind == "cuda" for library in loaded_libraries()),
        "a signal handler": [signal.getsignal(number) for number in range(1, signal.SIGRTMIN)],
        "a timer": [signal.getitimer(timer) for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL)],
        "a limit": [
            resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")
        ],
        "the CPUs": (current_mask(), os.getpriority(os.PRIO_PROCESS, 0)),
        "the user or the umask": [status.get(name) for name in ("Uid", "Gid", "Umask")],
        "the locale": locale.setlocale(locale.LC_ALL),
        "the interpreter": (sys.getrecursionlimit(), sys.get_int_max_str_digits(), sys.gettrace(), sys.getprofile()),
        "the collector": (gc.isenabled(), gc.get_threshold()),
        "csv": (csv.field_size_limit(), csv.list_dialects()),
        "socket": socket.getdefaulttimeout(),
    }


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _open_files() -> set[str]:
    paths = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            paths.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    # Ray opens its sockets and its object store when it first needs them.
    return {path for path in paths if path.startswith("/") and "/plasma" not in path}


def _own_memory() -> int:
    _, resident, shared, *_ = Path("/proc/self/statm").read_text().split()
    return (int(resident) - int(shared)) * resource.getpagesize()
