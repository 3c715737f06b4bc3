"""Starting a `Process` of multiprocessing, multiprocess or loky without their side effects.

`Process.start` refuses a daemonic parent, makes the interpreter wait for the child at exit, and lets any thread reap
it. Spawn and forkserver also import `__main__` again, and fix the global start method. Avoiding all that leans on
private names of these libraries, so every such use is in this module.
"""

import io
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any

if sys.platform == "win32":
    from parmap.system.windows_processes import WINAPI_FOR_WORKERS

Fork = Callable[[bytes, list[int]], Any]
"""Has another process fork and call `run_forked`. It returns a `Popen`, or None if that process is gone."""

_handed_over: list[int] = []


def start(process: Any, library: str, method: str, fork: Fork | None = None) -> None:
    """Start a process object. `library` is "multiprocessing" or its fork, "multiprocess"."""
    # The user's function may start processes of its own.
    process._config["daemon"] = False
    popen = _popen_class(library, method, os.getpid())
    with _fork_warning_silenced():
        process._popen = (fork and fork(*_pickled(process, library))) or popen(process)
    process._sentinel = process._popen.sentinel
    del process._target, process._args, process._kwargs


def run_forked(data: bytes, descriptors: list[int], parent_sentinel: int) -> int:
    """In the new process, run the process object as its library would, and return the exit code."""
    _handed_over[:] = descriptors
    code: int = pickle.loads(data)._bootstrap(parent_sentinel=parent_sentinel)
    return code


class _HandedOver:
    """Stands for a descriptor in a pickled process object."""

    def __init__(self, index: int) -> None:
        self.index = index

    def detach(self) -> int:
        return _handed_over[self.index]


def _pickled(process: Any, library: str) -> tuple[bytes, list[int]]:
    descriptors: list[int] = []

    def duplicate_for_child(descriptor: int) -> int:
        descriptors.append(descriptor)
        return len(descriptors) - 1

    file, context = io.BytesIO(), import_module(f"{library}.context")
    context.set_spawning_popen(SimpleNamespace(duplicate_for_child=duplicate_for_child, DupFd=_HandedOver))
    try:
        import_module(f"{library}.reduction").dump(process, file)
    finally:
        context.set_spawning_popen(None)
    return file.getvalue(), descriptors


def warning_filters() -> Any:
    """Return the list of filters that is in force. Without the GIL, `catch_warnings` has one of its own."""
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


@contextmanager
def _fork_warning_silenced() -> Iterator[None]:
    """Python 3.12 warns of any fork beside threads. The guards know these threads, or have warned themselves.

    `catch_warnings` would drop filters that another thread adds meanwhile, and repeat warnings already shown.
    """
    filters = warning_filters()
    entry = ("ignore", re.compile("This process .* is multi-threaded"), DeprecationWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)


def prepare(library: str, method: str) -> None:
    """Start the library's resource trackers now. Started later, they would unblock SIGINT for the new worker."""
    if sys.platform == "win32":
        return
    if method != "fork":
        import_module(f"{library}.resource_tracker").ensure_running()
    if method == "loky":
        import_module("loky.backend.resource_tracker").ensure_running()


def release(process: Any) -> None:
    """Close the descriptors of a process that has ended, without waiting for the garbage collector."""
    if hasattr(process._popen, "close"):
        process._popen.close()


def run_exit_handlers(library: str) -> None:
    """In a worker, end the daemonic processes and pools that the user's function started."""
    for name in {library, "multiprocessing"}:
        if (util := sys.modules.get(f"{name}.util")) is not None and (name == library or util._finalizer_registry):
            util._exit_function()


@cache
def _popen_class(library: str, method: str, owner: int) -> Any:
    """`owner` is part of the key because a forked child cannot use its parent's fork server."""
    system = "win32" if sys.platform == "win32" else "posix"
    modules = {"loky": f"loky.backend.popen_loky_{system}", "spawn": f"{library}.popen_spawn_{system}"}
    base = import_module(modules.get(method, f"{library}.popen_{method}")).Popen
    if method in ("fork", "loky") and sys.platform != "win32":
        return base
    spawn, process = import_module(f"{library}.spawn"), import_module(f"{library}.process")

    def preparation_data(name: str, *_: object) -> dict[str, Any]:
        path = [entry or process.ORIGINAL_DIR for entry in sys.path]
        return {"name": name, "authkey": process.current_process().authkey, "sys_path": path, "sys_argv": sys.argv}

    names = {"spawn": SimpleNamespace(**{**vars(spawn), "get_preparation_data": preparation_data})}
    if sys.platform == "win32":
        return _with_globals(base, "__init__", {**names, "_winapi": WINAPI_FOR_WORKERS})
    if method == "forkserver":
        module = import_module(f"{library}.forkserver")
        server = module.ForkServer()
        server.set_forkserver_preload([])
        names["forkserver"] = SimpleNamespace(
            **{**vars(module), "connect_to_new_process": server.connect_to_new_process}
        )
    return _with_globals(base, "_launch", names)


def _with_globals(base: type, method: str, names: dict[str, Any]) -> type:
    """Run the library's own code with other globals. Patching its modules would affect other threads."""
    function = getattr(base, method)
    return type("Popen", (base,), {method: FunctionType(function.__code__, {**function.__globals__, **names})})
