"""The hooks that see Python code read, write, list and look at files."""

import enum
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from inspect import isbuiltin
from types import FrameType
from typing import Any

from parmap.system.processes import after_fork
from parmap.usage.hooks import Hook, start_auditing
from parmap.usage.kinds import FILE, LISTING, LOOK, NAMED, WRITTEN
from parmap.usage.named import database_path
from parmap.usage.paths import listing_stamp, look_stamp, tree_stamp
from parmap.usage.recorder import (
    Recorder,
    active,
    caller,
    frames,
    has_lru_cache,
    is_users,
    memoize,
    of_this_thread,
    working_folder,
)

# Libraries try any text as a path first, such as a document or a URL with a password.
_PATH = re.compile(r"[^\0\n]{1,4096}")
_TRIPPED = "tripped"
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# They look for code or show it, and the user's code counts by other means.
_READERS_OF_CODE = (
    *("importlib._bootstrap", "_frozen_importlib", "zipimport", "importlib.metadata", "importlib_metadata"),
    *("pkg_resources", "linecache", "inspect", "traceback", "coverage"),
)
_GET_SOURCE = ("getsource", "getsourcelines")
# The parts of parmap that call the user's code, and those that read the user's data when that code asks for it.
_CALLERS = (
    *("execution.worker.calls", "execution.worker.async_calls", "execution.interface.job"),
    *("transform", "table.formatting", "dataset.compute.generating"),
)
_LOADERS = ("loading", "formats", "dataset.io.loading", "files.local", "files.patterns")
# The names by which code asks for more of a file's status than whether it is there.
_FIELDS = {"st_size": {"getsize", "st_size"}, "st_mtime_ns": {"getmtime", "st_mtime", "st_mtime_ns"}}


class _Role(enum.Enum):
    """What a frame on the stack tells of the use of a file."""

    STANDARD = enum.auto()
    LIBRARY = enum.auto()
    LOADER = enum.auto()
    USER = enum.auto()
    CALLER = enum.auto()
    LOGGER = enum.auto()
    IGNORED = enum.auto()


_OWN_ROLES = {
    ("loading.reuse",): _Role.IGNORED,
    _CALLERS: _Role.CALLER,
    _LOADERS: _Role.LOADER,
    ("system", "usage.hooks", "usage.opening", "execution.worker.logs"): _Role.STANDARD,
}
# The threads that are in a hook, which uses files too.
_busy: set[int] = set()
after_fork(_busy.clear)


@functools.lru_cache(maxsize=4096)
def _role(module: str, file: str) -> _Role:
    top, _, rest = module.partition(".")
    if top == "parmap":
        roles = (role for parts, role in _OWN_ROLES.items() if rest.startswith(parts))
        return next(roles, _Role.IGNORED)
    if is_users(file):
        return _Role.USER
    if module.startswith(_READERS_OF_CODE):
        return _Role.IGNORED
    if module == "logging.handlers":
        return _Role.LOGGER
    return _Role.STANDARD if top in sys.stdlib_module_names else _Role.LIBRARY


def _user_of(frame: FrameType | None) -> tuple[_Role, bool, bool]:
    """Tell who uses a file, whether that is part of the running call alone, and whether an `lru_cache` keeps it."""
    user, is_for_user, is_shared, is_cached = None, False, False, False
    while frame is not None:
        code, namespace = frame.f_code, frame.f_globals
        role = _role(module := str(namespace.get("__name__")), code.co_filename)
        if module in ("inspect", "linecache") and any(it.f_code.co_name in _GET_SOURCE for it in frames(frame)):
            role = _Role.LIBRARY  # Here the text itself is wanted. Once it is cached, the file is only looked at.
        elif module == "linecache" and _is_asked_by_user(frame):
            role = _Role.LIBRARY
        if role is _Role.CALLER:
            return user or _Role.USER, not (is_shared or is_cached), is_cached
        if role is _Role.IGNORED and code.co_name != "get_data":  # `pkgutil.get_data` goes through the loader.
            if not is_for_user:
                return role, False, False
            is_shared = True
        elif role is _Role.STANDARD:
            is_shared |= module == "asyncio.events"  # A task of its own runs under the mark of any call.
        elif role is not _Role.IGNORED:
            user, is_for_user = user or role, is_for_user or role is not _Role.LIBRARY
            is_cached = is_cached or has_lru_cache(code, namespace)
        frame = frame.f_back
    return user or _Role.USER, False, is_cached


def _is_asked_by_user(frame: FrameType) -> bool:
    """Tracebacks use `linecache` for code, and scripts use it to get at the lines of a data file."""
    return next((is_users(it.f_code.co_filename) for it in frames(frame) if it.f_globals is not frame.f_globals), False)


def _use(kind: str, path: object, *, only_file: bool = False) -> None:
    """Call this straight from a hook, so that the frame that uses the path is three up."""
    if (thread := threading.get_ident()) not in _busy and isinstance(path, str | bytes | os.PathLike):
        try:
            _busy.add(thread)
            is_path = _PATH.fullmatch(name := os.fsdecode(path)) and "://" not in name
            if is_path and (recorders := of_this_thread()) and not (only_file and os.path.isdir(name)):
                _note(kind, name, caller(3), recorders)
        finally:
            _busy.discard(thread)


def _note(kind: str, path: str, frame: FrameType, recorders: list[Recorder]) -> None:
    """The path keeps the form that the code gave it, so that a copy of the project checks its own files."""
    first, thread = recorders[0], threading.get_ident()
    if first.current_folder is None:
        first.current_folder = working_folder()
    if first.current_folder != first.folder:
        path = os.path.join(first.current_folder, path)
    recorders = [it for it in recorders if (kind, path) not in it.known and (WRITTEN, path) not in it.known]
    if kind == WRITTEN:
        # To the job, what a thread with other work writes is a change like any other.
        recorders = [it for it in recorders if it.thread == thread or thread not in it.strangers]
    if not recorders:
        return
    user, is_of_call, is_cached = _user_of(frame)
    if user is _Role.IGNORED:
        return
    if first.places.ignores(path):
        first.know(kind, path)
        return
    if kind == _TRIPPED:
        start_auditing()
        return
    if kind == LOOK and user is _Role.LOGGER:
        kind = WRITTEN  # A handler that rotates its file looks at it for each message.
    elif kind == LOOK and user is not _Role.USER and not os.path.isdir(path):
        # A library looks for a file before it hands the path to compiled code.
        kind = FILE
        recorders = [it for it in recorders if (kind, path) not in it.known]
    if is_cached:
        recorders += [it for it in active() if it.among_threads and it.files and it not in recorders]
    stamp = None
    for recorder in recorders:
        earlier, marks = recorder.unclaimed.get((kind, path), (None, set()))
        if (stamp := earlier or stamp or _stamp(kind, path, recorder)) is None:
            return
        if is_of_call and kind != WRITTEN and recorder.thread == thread and (mark := recorder.mark[0]) >= 0:
            marks.add(mark)
            recorder.unclaimed[kind, path] = stamp, marks
        else:
            recorder.add_path(kind, path, stamp)
    if is_cached and stamp is not None:
        memoize({kind: {path: stamp}})


def _stamp(kind: str, path: str, recorder: Recorder) -> str | None:
    if kind == FILE:
        return recorder.stamper(path)
    if kind == LOOK:
        fields = [field for field, names in _FIELDS.items() if not names.isdisjoint(recorder.names)]
        return look_stamp(path, fields if recorder.code else ["st_size"])
    if kind == NAMED:
        return tree_stamp(path, NAMED, recorder.stamper)
    return listing_stamp(path) if kind == LISTING else ""


def _open(path: object, _: object, flags: int) -> None:
    # With "r+" a file is often only read, as by `numpy.memmap`. It counts unless it changes.
    kind = WRITTEN if flags & _WRITING else NAMED if flags & os.O_RDWR else FILE
    # `tempfile` opens a folder to get a new file in it, which makes none of the others the job's own.
    _use(kind, path, only_file=kind != FILE)


def _list(path: object) -> None:
    _use(LISTING, os.curdir if path is None else path)


def _connect(database: object) -> None:
    if isinstance(database, str | bytes | os.PathLike) and (path := database_path(os.fsdecode(database))) != ":memory:":
        _use(NAMED, path)


def _make_folder(path: Any, _: int, folder: int) -> None:
    if folder == -1 and not os.path.lexists(path):
        _use(WRITTEN, path)


def _remove(path: object, folder: int | None = None) -> None:
    if folder in (-1, None):
        _use(WRITTEN, path)


def _rename(source: object, target: object, *folders: int) -> None:
    for path in (source, target) if folders == (-1, -1) else ():
        _use(WRITTEN, path)


def _link(_: object, target: object, *folders: int) -> None:
    if folders[-1] == -1:
        _use(WRITTEN, target)


def _stat(original: Any, path: Any, **keywords: Any) -> Any:
    if keywords.get("dir_fd") is None:
        _use(LOOK, path)
    return original(path, **keywords)


def _change_folder(_: object) -> None:
    for recorder in active():
        recorder.current_folder = None


def _trip(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    _use(_TRIPPED, next(iter(arguments), keywords.get("file", keywords.get("path"))) or os.curdir)
    return original(*arguments, **keywords)


def _trip_anyway(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if active():  # A module that was imported during a job may keep this function.
        start_auditing()
    return original(*arguments, **keywords)


AUDITS: dict[str, Callable[..., None]] = {
    "open": _open,
    "os.listdir": _list,
    "os.scandir": _list,
    "sqlite3.connect": _connect,
    "os.chdir": _change_folder,
    "os.mkdir": _make_folder,
    "os.remove": _remove,
    "shutil.rmtree": _remove,
    "os.rename": _rename,
    "os.link": _link,
    "os.symlink": _link,
}
# These have no audit event. Those of `os.path` call `os.stat`, but not where they are compiled, as on Windows.
HOOKS: list[Hook] = [
    ("os", "stat", _stat),
    *(("os.path", name, _stat) for name in ("exists", "isfile", "isdir") if isbuiltin(getattr(os.path, name))),
]
TRIPWIRES: list[Hook] = [
    *((home, "open", _trip) for home in ("builtins", "io", "os")),
    *(("os", name, _trip) for name in ("listdir", "scandir", "mkdir")),
    *(("bz2", "_builtin_open", _trip), ("tarfile", "bltn_open", _trip)),
    *(("os", "chdir", _trip_anyway), ("sqlite3", "connect", _trip_anyway), ("sqlite3.dbapi2", "connect", _trip_anyway)),
]
