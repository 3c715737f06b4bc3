"""Gathers what one worker uses, and has the hooks in place for as long as any recorder is entered."""

import contextlib
import functools
import os
import socket
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType, ModuleType
from typing import Any, Self
from weakref import WeakKeyDictionary

from parmap.files.content.stamps import Stamper
from parmap.introspect import Findings
from parmap.introspect.origins import Origin, origin_of_file
from parmap.system.processes import release_after_fork
from parmap.usage import hooks
from parmap.usage.kinds import CODE, ELSEWHERE, FAILED, OUTDATED, Used, hidden, of_code, of_files
from parmap.usage.places import Places

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_PAST_TRIPWIRES = frozenset(
    {"open", "FileIO", "open_code", "run_path", "get_data", "getsource", "getsourcelines", "listdir", "scandir"}
    | {"glob", "iglob", "rglob", "iterdir", "walk", "chdir", "connect"}
)
# Past this many paths, one that is used again is told again.
_PATHS_KNOWN = 1 << 16
# A worker hashes inside a call, which may have a timeout. The caller hashes the larger files, once for all workers.
_WORKER_ALLOWANCE, _WORKER_LARGEST = 1 << 30, 1 << 26


@dataclass(eq=False)
class Recorder:
    """While it is entered, it notes what this process uses. The default one notes nothing."""

    files: bool = False
    code: bool = False
    """Whether to note variables and modules."""
    depends_on: tuple[str, ...] = ()
    findings: Findings | None = None
    """The walk in the key. It stays in the caller."""
    columns: frozenset[str] = frozenset()
    """The names of the input's columns, which are no paths."""
    walked: frozenset[str] = frozenset()
    """The modules that the key has followed `import` statements into, so that it holds just what is used of them."""
    names: frozenset[str] = frozenset()
    """The globals and attributes that the job's code names."""
    memoizing: frozenset[str] = frozenset()
    """The names of the job's functions that have an `lru_cache`."""
    audits: bool = False
    """Whether to start the audit hook at once, since the code may get at files in a way that sets off no tripwire."""
    among_threads: bool = False
    """The job's other workers are threads of this process, and each notes its own files."""
    host: str = field(default_factory=socket.gethostname)

    def __post_init__(self) -> None:
        self.thread, self.is_elsewhere = 0, False
        self.mark: Sequence[int] = [-1]
        self.used: Used = {}
        self.decided: set[object] = set()
        """The reads and imports that need no second look, which keeps a repeated one cheap."""
        self.known: set[tuple[str, str]] = set()
        """The same for files: the kind and path of each that is in the record."""
        self.unclaimed: dict[tuple[str, str], tuple[str, set[int]]] = {}
        """The files that only unfinished or failed calls have used: the stamp of each, and the marks of those calls."""
        self.strangers = {thread.ident for thread in threading.enumerate()} if self.files else set()
        """The threads that were there before the job."""
        self.folder = working_folder() if self.files else ""
        self.current_folder: str | None = None
        """Where the job is by now, if that is known."""

    @classmethod
    def beside(cls, findings: Findings | None, depends_on: Iterable[str] = (), columns: Iterable[str] = ()) -> Self:
        """Return one for all that a key made from this walk does not hold. Without a walk, that is the files."""
        if findings is None:
            return cls(files=True, depends_on=tuple(depends_on), audits=True)
        caches = [(getattr(it.__wrapped__, "__code__", None), it.cache_info().currsize) for it in findings.caches]
        for code in {code for code, _ in caches} - {code for code, size in caches if size}:
            _memoized.pop(code, None)  # type: ignore[arg-type]
        packages = {name.rsplit(".", up)[0] for name in findings.modules for up in range(name.count(".") + 1)}
        return cls(
            files=True,
            code=True,
            depends_on=tuple(depends_on),
            findings=findings,
            columns=frozenset(columns),
            walked=frozenset(packages),
            names=frozenset(findings.names),
            memoizing=frozenset(code.co_name for code, _ in caches if code),
            audits=not _PAST_TRIPWIRES.isdisjoint(findings.names | findings.compiled),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        given = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "findings"}
        return functools.partial(Recorder, **given), ()

    def fresh(self, mark: Sequence[int], *, shares_disk: bool) -> Self:
        """Return a worker's own. `mark[0]` tells which call is running."""
        fresh = replace(self)
        fresh.mark, fresh.is_elsewhere = mark, self.files and not (shares_disk and self.host == socket.gethostname())
        return fresh

    @functools.cached_property
    def places(self) -> Places:
        return Places(self.folder)

    @functools.cached_property
    def stamper(self) -> Stamper:
        return Stamper(_WORKER_ALLOWANCE, _WORKER_LARGEST)

    def __enter__(self) -> Self:
        if self.files or self.code:
            if not self.thread:
                for used in self._made_earlier():
                    self.add(of_files(used))
            with _lock:
                if self.audits:
                    hooks.start_auditing()
                self.current_folder = None
                _memoizing.update(self.memoizing)
                if not _active:
                    hooks.install()
                self.thread = threading.get_ident()
                _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _active:
            with _lock:
                _active.remove(self)
                if not _active:
                    hooks.remove()
                    _memoizing.clear()

    def add(self, used: Used) -> None:
        with _lock:
            for kind, stamps in used.items():
                if self.code if kind in CODE else self.files:
                    known = self.used.setdefault(kind.removeprefix(FAILED), {})
                    for name, stamp in stamps.items():
                        known.setdefault(name, stamp)

    def add_path(self, kind: str, path: str, stamp: str) -> None:
        with _lock:
            self.used.setdefault(kind, {}).setdefault(path, stamp)
        self.know(kind, path)

    def know(self, kind: str, path: str) -> None:
        if len(self.known) >= _PATHS_KNOWN:
            self.known.clear()
        self.known.add((kind, path))

    def claim(self, marks: Iterable[int] | None) -> None:
        """Say that rows depend on the files that the calls with these marks used, or that any call used."""
        ended = None if marks is None else set(marks)
        for item, (stamp, users) in list(self.unclaimed.items()):
            if ended is None or not ended.isdisjoint(users):
                del self.unclaimed[item]
                self.add_path(*item, stamp)

    def take(self, *, is_paused: bool = False) -> Used:
        """Return the files since the last call, and all else so far. While it `is_paused`, calls may yet succeed."""
        for used in self._made_earlier():
            self.add(as_of_now(of_code(used)))
        with _lock:
            taken, self.used = self.used, {kind: dict(stamps) for kind, stamps in of_code(self.used).items()}
        while self.unclaimed and not is_paused:
            (kind, path), (stamp, _) = self.unclaimed.popitem()
            taken.setdefault(FAILED + kind, {})[path] = stamp
        return taken | {ELSEWHERE: {}} if self.is_elsewhere and of_files(taken) else taken

    def _made_earlier(self) -> Iterator[Used]:
        """Yield what was used to make things that the job gets without making them again."""
        names = self.names | self.memoizing
        yield from (used for code, used in list(_memoized.items()) if code.co_name in names)
        # Nothing shows a look into `sys.modules`.
        for module, (_, used) in list(loaded.items()) if {"sys", "modules"} <= self.names else ():
            if sys.modules.get(module.__name__) is module:
                yield used


_active: list[Recorder] = []
_lock = threading.RLock()
# What was used in making things that outlive a job: a module, with its spec, and the results of a function.
loaded: "WeakKeyDictionary[ModuleType, tuple[object, Used]]" = WeakKeyDictionary()
_memoized: dict[CodeType, Used] = {}
_memoizing: set[str] = set()
release_after_fork(_lock)


def is_recording() -> bool:
    return bool(_active)


def active() -> tuple[Recorder, ...]:
    return tuple(_active)


def declared() -> list[str]:
    """Return the `depends_on` of the jobs that this thread is running."""
    return [path for recorder in of_this_thread() for path in recorder.depends_on]


def of_this_thread() -> list[Recorder]:
    """Return the recorders that this thread entered. Any other thread could be working for any of them."""
    recorders, thread = [it for it in _active[:] if it.files], threading.get_ident()
    return recorders if len(recorders) < 2 else [it for it in recorders if it.thread == thread] or recorders


def note(kind: str, name: str, stamp: str) -> None:
    """Tell of the use of a file that no hook sees."""
    for recorder in of_this_thread():
        recorder.add({kind: {name: stamp}})


def replay(used: Used) -> None:
    """Tell the active recorders that something is used which was made earlier, from these things."""
    tell(active(), as_of_now(of_code(used)))
    tell(of_this_thread(), of_files(used))


def tell(recorders: Iterable[Recorder], used: Used) -> None:
    for recorder in recorders:
        recorder.add(used)
    memoize(used)


def memoize(used: Used) -> None:
    """A later job gets the result of an `lru_cache` without the reads that made it."""
    for frame in frames(sys._getframe()):
        if has_lru_cache(frame.f_code, frame.f_globals) and is_users(frame.f_code.co_filename):
            for kind, stamps in used.items():
                _memoized.setdefault(frame.f_code, {}).setdefault(kind, {}).update(stamps)


def has_lru_cache(code: CodeType, namespace: dict[str, Any]) -> bool:
    if type(namespace.get(code.co_name)) is functools._lru_cache_wrapper:
        return True
    return code.co_name in _memoizing


def as_of_now(used: Used) -> Used:
    """Mark the variables that have changed since they were read. A file's stamp tells that by itself."""
    variables = used.get("variable", {}).items()
    now = {name: old if hidden(name, os.environ.get(name)) == old else OUTDATED for name, old in variables}
    return {kind: stamps for kind, stamps in (used | {"variable": now}).items() if stamps}


def working_folder() -> str:
    with contextlib.suppress(OSError):  # It may have been removed.
        return os.getcwd()
    return ""


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller(depth: int) -> FrameType:
    """Like `sys._getframe`, but compiled code can call a hook from a thread that has no frames of its own."""
    try:
        return sys._getframe(depth + 1)
    except ValueError:
        return sys._getframe()


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith("<frozen ") and (not os.path.isabs(file) or origin_of_file(file) is Origin.USER)
