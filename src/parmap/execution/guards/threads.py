"""Which other threads this process has, and whether one could hold a lock that a forked child needs.

A Python thread is known by the modules on its stack, since many are just named `Thread-1`. A native thread is known
by the name that its library gave it; one without a name (OpenBLAS, Arrow, OpenMP, tokenizers) is a pool with a cure.
"""

import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from parmap.system.cpus import thread_ids, thread_name

# Threads that start here touch only their own library's state, which a worker renews or never uses.
_HOUSEKEEPING = (
    "IPython.core.history",
    "_pydev_bundle",
    "_pydevd_bundle",
    "concurrent.futures.process",
    "debugpy",
    "execnet",
    "filelock",
    "ipykernel",
    "ipykernel_launcher",
    "joblib.externals.loky",
    "loky",
    "multiprocess.queues",
    "multiprocess.resource_sharer",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "parmap",
    "pydevd",
    "tqdm._monitor",
)
# Threads that start here run other people's code, so they are harmless only while they have none.
_POOLS = ("concurrent.futures.thread", "multiprocess.pool", "multiprocessing.pool")
_CALLED_BY_PARMAP = frozenset(
    {"cloudpickle", "dill", "filelock", "fsspec", "loky", "multiprocess", "numpy", "pathos", "pyarrow", "tqdm"}
)
_JOINS = {
    ("threading", "join"),
    ("threading", "start"),
    ("threading", "_shutdown"),
    ("concurrent.futures._base", "result"),
    ("concurrent.futures._base", "exception"),
    ("concurrent.futures._base", "wait"),
    ("concurrent.futures._base", "as_completed"),
    ("multiprocessing.pool", "wait"),
}
_RUNTIMES = re.compile(
    rb"(?P<polars>polars-\d|async-executor)|(?P<tokio>tokio-)|(?P<gRPC>grpc|event_engine|default-executo)"
    rb"|(?P<XLA>tf_|pjrt)|(?P<Daft>(?i:daft))"
)
# A thread takes its name as it first runs, which on a busy machine is a while after it appears.
_NAMING_SECONDS = 1.0


class StackFrame(NamedTuple):
    module: str
    function: str


class _NativeThread(NamedTuple):
    runtime: str | None
    found: float
    read: float


_native_threads: dict[int, _NativeThread] = {}


def unknown_python_threads() -> list[str]:
    """Describe each other Python thread that may hold a lock."""
    frames = sys._current_frames()
    # Keeping this function's own frame in one of its locals would make a cycle that holds the whole stack.
    del frames[threading.get_ident()]
    threads = {thread.ident: thread for thread in threading.enumerate()} if frames else {}
    unknown = []
    for ident, frame in frames.items():
        thread, stack = threads.get(ident), list(_calls(frame))
        name = thread.name if thread else str(ident)
        if not is_harmless(name, stack, timer=isinstance(thread, threading.Timer)):
            where = next((call for call in stack if not _is_standard(call.module)), stack[0])
            unknown.append(f"{name!r} (in {where.module}.{where.function})")
    return unknown


def _calls(frame: FrameType | None) -> Iterator[StackFrame]:
    while frame is not None:
        module = getattr(frame.f_globals.get("__spec__"), "name", None) or frame.f_globals.get("__name__")
        yield StackFrame(str(module), frame.f_code.co_name)
        frame = frame.f_back


def is_harmless(name: str, stack: Sequence[StackFrame], *, timer: bool = False) -> bool:
    """Judge a thread by its name and its stack, innermost call first."""
    for call in stack:
        if call in _JOINS:
            return True  # It waits for other threads, most likely for the one that maps.
        if call.module != "threading":
            break
    for module, _ in stack:
        if _within(module, ("parmap",)):
            return True  # It runs a map of its own, and is not in the user's function.
        if "importlib" in module or not (_is_standard(module) or module.partition(".")[0] in _CALLED_BY_PARMAP):
            break
    if name.startswith(("parmap", "fsspecIO")):
        return True
    modules = [module for module, _ in stack if module not in ("threading", "runpy")]
    if not modules:
        return timer
    if _within(modules[-1], _POOLS):
        return all(
            _within(module, (*_POOLS, "multiprocess", "multiprocessing", "queue", "selectors")) for module in modules
        )
    runs_users_code = "IPython.core.interactiveshell" in modules or "parmap.execution.worker.thread_handler" in modules
    return _within(modules[-1], _HOUSEKEEPING) and not runs_users_code


def _within(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def native_runtimes() -> list[str]:
    """Name the runtimes with live threads that cannot be restarted in a forked child."""
    global _native_threads
    now, earlier = time.monotonic(), _native_threads
    _native_threads = threads = {thread: _identify(thread, earlier.get(thread), now) for thread in thread_ids()[1:]}
    runtimes = {thread.runtime for thread in threads.values() if thread.runtime}
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        runtimes = runtimes - {"XLA"} | {"JAX"}
    return sorted(runtimes)


def _identify(thread: int, known: _NativeThread | None, now: float) -> _NativeThread:
    """Read a thread's name, unless it can no longer change: a large machine has hundreds of threads in its pools."""
    if known is not None and known.read - known.found > _NAMING_SECONDS:
        return known
    match = _RUNTIMES.match(thread_name(thread))
    return _NativeThread(match.lastgroup if match else None, known.found if known else now, now)
