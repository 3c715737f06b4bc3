"""Records what a job's calls really use, which reading their code cannot tell, and checks later that it is unchanged.

A record maps each kind of thing to the names that were used, and each name to a stamp of what it was like then. To add
a kind, call `note` where such a thing is used, and give the kind a check: in `CHECKS`, or in `cache/lookup.py` if it
needs a higher layer.
"""

import builtins
import contextlib
import functools
import hashlib
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import resolve_name
from itertools import pairwise
from types import FrameType, ModuleType
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary

from parmap.introspect.bytecode import code_digest
from parmap.introspect.definitions import own_globals
from parmap.introspect.findings import Findings
from parmap.introspect.origins import Origin, namespace_of, origin_of_file
from parmap.introspect.walker import walk
from parmap.system.processes import release_after_fork

Used: TypeAlias = dict[str, dict[str, str]]

MEDIA = "media"
OUTDATED = "outdated"
"""The stamp of a thing that changed while it was in use. No check accepts it."""

# Variables that shells, schedulers and launchers set anew for each run or rank. They count only when asked for by name.
_VOLATILE = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|DISPLAY|WINDOWID|HOSTNAME|TMPDIR|STY|INVOCATION_ID|JOURNAL_STREAM|PYTHONHASHSEED"
    r"|(\w+_)?(RANK|WORLD_SIZE|NUM_THREADS|VISIBLE_DEVICES)|TOKENIZERS_PARALLELISM|ROLE_NAME"
    r"|(PARMAP|RAY|LOKY|OMP|KMP|_*KMP|MASTER|TORCHELASTIC|SLURMD?|PBS|LSB|OMPI|PMIX?|SSH|XDG|DBUS|VSCODE|JPY|PYTEST)_.*"
    r"|(TERM|TMUX|ITERM|GNOME_TERMINAL).*"
)
# Modules that read the environment for their caller, and want nothing of it themselves.
_GO_BETWEENS = frozenset(
    {"os", "posixpath", "ntpath", "pathlib", "pathlib._local", "getpass", "string", "copy"}
    | {"collections", "collections.abc", __name__}
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(eq=False)
class Recorder:
    """While it is entered, it notes what any thread of this process uses. The default one notes nothing."""

    media: bool = False
    code: bool = False
    """Whether to note variables and modules."""
    walked: frozenset[str] = frozenset()
    """The modules that the key has followed `import` statements into, so that it holds just what is used of them."""
    names: frozenset[str] = frozenset()
    """The globals and attributes that the job's code names."""
    among_threads: bool = False
    """The job's other workers are threads of this process, and each notes its own media."""
    _thread: int = field(default=0, init=False)
    _used: Used = field(default_factory=dict, init=False)
    _decided: set[object] = field(default_factory=set, init=False)
    """The reads and imports that need no second look, which keeps a repeated one cheap."""

    @classmethod
    def beside(cls, findings: Findings) -> Self:
        """Return one for all that a key made from this walk does not hold."""
        packages = {name.rsplit(".", up)[0] for name in findings.modules for up in range(name.count(".") + 1)}
        return cls(media=True, code=True, walked=frozenset(packages), names=frozenset(findings.names))

    def fresh(self) -> Self:
        return replace(self)

    def __enter__(self) -> Self:
        if self.media or self.code:
            with _lock:
                if not _active:
                    _install_hooks()
                self._thread = threading.get_ident()
                _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _active:
            with _lock:
                _active.remove(self)
                if not _active:
                    _remove_hooks()

    def take(self) -> Used:
        """Return the media since the last call, and all else so far: any later task may rely on what one has read."""
        if self.code:
            for name in self.names.intersection(_memoized):
                self.add(_as_of_now(_memoized[name]))
            # Nothing shows a look into `sys.modules`.
            for module, (_, used) in list(_loaded.items()) if {"sys", "modules"} <= self.names else ():
                if sys.modules.get(module.__name__) is module:
                    self.add(_as_of_now(used))
        taken = {kind: dict(stamps) for kind, stamps in list(self._used.items())}
        self._used.pop(MEDIA, None)
        return taken

    def add(self, used: Used) -> None:
        for kind, stamps in used.items():
            if self.media if kind == MEDIA else self.code:
                known = self._used.setdefault(kind, {})
                for name, stamp in stamps.items():
                    known.setdefault(name, stamp)


_active: list[Recorder] = []
_lock = threading.RLock()
_replaced: list[tuple[Any, str, Any, Any]] = []
# What was used in making things that outlive a job: a module, with its spec, and the results of a function by its name.
_loaded: "WeakKeyDictionary[ModuleType, tuple[object, Used]]" = WeakKeyDictionary()
_memoized: dict[str, Used] = {}
release_after_fork(_lock)


def is_recording() -> bool:
    return bool(_active)


def note(kind: str, name: str, stamp: str) -> None:
    """Tell the active recorders of a use."""
    active, thread = tuple(_active), threading.get_ident()
    # A thread that the function started could be working for any of the workers.
    is_worker = any(recorder.among_threads and recorder._thread == thread for recorder in active)
    for recorder in _own(active) if is_worker and kind == MEDIA else active:
        recorder.add({kind: {name: stamp}})


def _own(recorders: Iterable[Recorder]) -> list[Recorder]:
    return [it for it in recorders if not it.among_threads or it._thread == threading.get_ident()]


def replay(used: Used) -> None:
    """Tell the active recorders that something is used which was made earlier, from these things."""
    active = tuple(_active)
    _tell(active, _as_of_now({kind: stamps for kind, stamps in used.items() if kind != MEDIA}))
    _tell(_own(active), {MEDIA: used[MEDIA]} if MEDIA in used else {})


def still_holds(used: Used) -> bool:
    return not any(changes(used))


def changes(used: Used) -> Iterator[str]:
    """Name each variable and module that is no longer as recorded."""
    for kind, check in CHECKS.items():
        yield from filter(None, (check(name, stamp) for name, stamp in used.get(kind, {}).items()))


def merged(records: Iterable[Used]) -> Used:
    """Join the variables and modules of several records. One that two of them saw differently is outdated."""
    joined: Used = {}
    for used in records:
        for kind in CHECKS.keys() & used.keys():
            known = joined.setdefault(kind, {})
            known |= {
                name: stamp if known.get(name, stamp) == stamp else OUTDATED for name, stamp in used[kind].items()
            }
    return joined


def as_seen_from(used: Used, environment: Mapping[str, str]) -> Used:
    """Stamp variables by the caller's values. A later caller has only its own to compare, and a worker's differ."""
    stamps = used.get("variable", {})
    names, whole = list(stamps), {}
    if "environment" in used:
        names += (steady := steady_variables(environment))
        whole = {"environment": {"": "=".join(steady)}}
    variables = {name: _hidden(name, environment.get(name)) for name in names}
    variables |= {name: stamp for name, stamp in stamps.items() if stamp == OUTDATED}
    return used | whole | ({"variable": variables} if variables else {})


def _as_of_now(used: Used) -> Used:
    variables = used.get("variable", {}).items()
    return used | {"variable": {name: OUTDATED if _check_variable(name, old) else old for name, old in variables}}


def _tell(recorders: Iterable[Recorder], used: Used) -> None:
    for recorder in recorders:
        recorder.add(used)
    # A later job gets the result of an `lru_cache` without the reads that made it.
    for frame in _frames(sys._getframe()):
        name = frame.f_code.co_name
        if type(frame.f_globals.get(name)) is functools._lru_cache_wrapper and _is_users(frame.f_code.co_filename):
            for kind, stamps in used.items():
                _memoized.setdefault(name, {}).setdefault(kind, {}).update(stamps)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _caller(depth: int) -> FrameType:
    """Like `sys._getframe`, but compiled code can call a hook from a thread that has no frames of its own."""
    try:
        return sys._getframe(depth + 1)
    except ValueError:
        return sys._getframe()


@functools.cache
def _is_users(file: str) -> bool:
    return not file.startswith("<frozen ") and (not os.path.isabs(file) or origin_of_file(file) is Origin.USER)


# Variables


def _hidden(name: str, value: str | None) -> str:
    return "unset" if value is None else hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()[:32]


def steady_variables(environment: Iterable[str]) -> list[str]:
    """Return the names that are not set anew for each run or rank."""
    return sorted(name for name in environment if not _VOLATILE.fullmatch(name))


def _check_variable(name: str, stamp: str) -> str | None:
    return None if _hidden(name, os.environ.get(name)) == stamp else f"environment variable {name}"


def _check_environment(_: str, stamp: str) -> str | None:
    added = set(steady_variables(os.environ)).difference(stamp.split("="))
    return f"environment variable {min(added)}" if added else None


def _reader() -> FrameType:
    """Return the frame that is reading the environment."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame


def _asks_for(name: str, reader: FrameType, recorder: Recorder) -> bool:
    """Tell whether the user's code wants this variable, and not a library for its own ends."""
    if _is_users(reader.f_code.co_filename):
        is_copied = "environment" in recorder._used and _VOLATILE.fullmatch(name)
        return not is_copied or name in reader.f_code.co_consts
    # A library that is handed the name, as in `config("MODE")`, reads it for the user.
    for frame in _frames(reader):
        if frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_globals["__name__"] != __name__:
            break
        if _is_users(frame.f_code.co_filename):
            code = frame.f_code
            values = [*code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
            return any(type(value) is str and value == name for value in values)
    return False


def _getitem(original: Any, environ: Any, key: Any) -> Any:
    name = os.fsdecode(key) if isinstance(key, bytes) else key
    if (reader := _reader()).f_code.co_filename.startswith(_PACKAGE):
        return original(environ, key)
    if new := [it for it in tuple(_active) if it._decided.isdisjoint([("set", name), (name, reader.f_code)])]:
        for recorder in new:
            recorder._decided.add((name, reader.f_code))
        if type(name) is str and (asking := [recorder for recorder in new if _asks_for(name, reader, recorder)]):
            value = None
            with contextlib.suppress(KeyError):
                value = original(os.environ, name)
            _tell(asking, {"variable": {name: _hidden(name, value)}})
    return original(environ, key)


def _setitem(original: Any, environ: Any, key: Any, value: Any) -> None:
    original(environ, key, value)
    for recorder in tuple(_active):
        recorder._decided.add(("set", os.fsdecode(key)))  # What is read of it from now on came from the job itself.


def _was_handed(environ: object, reader: FrameType) -> bool:
    """Tell whether the user's code gave the whole environment to a library, as in `template.render(os.environ)`."""
    for called, caller in pairwise(_frames(reader)):
        if called.f_code.co_filename.startswith(_PACKAGE):
            break
        if _is_users(caller.f_code.co_filename):
            given = list(called.f_locals.values())
            given += [item for value in given if type(value) is tuple for item in value]  # `*args`
            return any(value is environ for value in given)
    return False


def _iterate(original: Any, environ: Any) -> Any:
    if _is_users((reader := _reader()).f_code.co_filename) or _was_handed(environ, reader):
        _tell(tuple(_active), {"environment": {"": ""}})
    return original(environ)


# Modules


def _portable(path: str) -> str:
    """Name a file in the working folder by its relative path, so that a copy of the project checks its own."""
    with contextlib.suppress(FileNotFoundError):  # The working folder may have been removed.
        return os.path.abspath(path).removeprefix(os.getcwd() + os.sep)
    return path


def _source_stamp(path: str) -> str:
    try:
        code = SourceFileLoader("", path).get_code("")
    except (OSError, SyntaxError, ValueError, ImportError, EOFError):
        code = None
    return "unreadable" if code is None else code_digest(code).hex()


def _memory_stamp(name: str) -> str:
    """Hash a module that the script imported for itself. Its file may be newer, and the script may have set globals."""
    namespace = namespace_of(sys.modules.get(name))
    own = {key: namespace[key] for key in own_globals(namespace) if f"{name}.{key}" not in sys.modules}
    return _hidden(name, repr(sorted(walk({"module": own}, digest=True).parts.items())) if namespace else None)


def _check_source(path: str, stamp: str) -> str | None:
    return None if _source_stamp(os.path.abspath(path)) == stamp else f"module {path}"


def _check_memory(name: str, stamp: str) -> str | None:
    return None if _memory_stamp(name) == stamp else f"module {name}"


def _check_import(name: str, stamp: str) -> str | None:
    """The name must not lead to another file now. It may lead to none, since the function can extend `sys.path`."""
    spec, folders = None, sys.path
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders = [os.path.join(folder, part) for folder in folders]
    is_other = spec and spec.origin and _is_users(spec.origin) and _portable(spec.origin) != stamp
    return f"the file of module {name}" if is_other else None


def _note_module(name: str, is_statement: bool, importer: object) -> None:
    """Note a module of the user's that is imported, and the packages above it."""
    module = sys.modules.get(name)
    namespace = namespace_of(module)
    if "." in name:
        _note_module(name.rpartition(".")[0], is_statement, importer)
    if name == "__main__" or not isinstance(file := namespace.get("__file__"), str) or not _is_users(file):
        return
    recorders = [
        it
        for it in tuple(_active)
        if it.code
        and ("module", name) not in it._decided
        and not (is_statement and name in it.walked and (importer == "__main__" or importer in it.walked))
    ]
    if recorders and isinstance(module, ModuleType):
        for recorder in recorders:
            recorder._decided.add(("module", name))
        spec, used = _loaded.get(module, (None, None))
        if used is not None and spec is namespace.get("__spec__"):
            _tell(recorders, _as_of_now(used) | {"import": used.get("import", {}) | {name: _portable(file)}})
        else:
            _tell(recorders, {"module in memory": {name: _memory_stamp(name)}})


@contextlib.contextmanager
def _importing(names: list[str], is_statement: bool, importer: object) -> Iterator[None]:
    # Before the import as well, since it may add to a registry in a package above.
    _note_module(names[0], is_statement, importer)
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name and not is_statement:
            _tell(tuple(_active), {"import": {error.name: "missing"}})
        raise
    for name in names:
        _note_module(name, is_statement, importer)


def _import(
    original: Any, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    frame = _caller(2)
    seen = name, level, frame.f_code, tuple(fromlist or ())
    if not _is_users(frame.f_code.co_filename) or all(seen in recorder._decided for recorder in tuple(_active)):
        return original(name, globals, locals, fromlist, level)
    for recorder in tuple(_active):
        recorder._decided.add(seen)
    package = frame.f_globals.get("__package__") or frame.f_globals.get("__name__")
    full = resolve_name("." * level + name, package)
    members = [f"{full}.{member}" for member in fromlist or ()]
    with _importing([full, *members], globals is not None, frame.f_globals.get("__name__")):
        return original(name, globals, locals, fromlist, level)


def _import_module(original: Any, name: str, package: str | None = None, level: int = 0) -> Any:
    if _caller(3).f_code.co_filename.startswith(_PACKAGE):
        return original(name, package, level)
    with _importing([resolve_name("." * level + name, package)], False, None):
        return original(name, package, level)


def _exec_module(original: Any, loader: SourceFileLoader, module: ModuleType) -> Any:
    if not _is_users(os.path.abspath(loader.path)):
        return original(loader, module)
    _loaded[module] = namespace_of(module).get("__spec__"), {}  # A package's submodules import it while it loads.
    with Recorder(code=True) as inner:
        inner.add({"source": {_portable(loader.path): _source_stamp(loader.path)}})
        try:
            return original(loader, module)
        finally:
            used = inner.take()
            _loaded[module] = namespace_of(module).get("__spec__"), used
            is_imported = sys.modules.get(loader.name) is module
            _tell([it for it in tuple(_active) if not (is_imported and loader.name in it.walked)], used)


CHECKS: dict[str, Callable[[str, str], str | None]] = {
    "variable": _check_variable,
    "environment": _check_environment,
    "source": _check_source,
    "import": _check_import,
    "module in memory": _check_memory,
}
"""For each kind, a function of a name and its stamp that returns how to call the thing if it has changed."""

# An audit hook would see neither variables nor a second import, and it would slow the process for good.
_HOOKS: list[tuple[Any, str, Callable[..., Any]]] = [
    (type(os.environ), "__getitem__", _getitem),
    (type(os.environ), "__setitem__", _setitem),
    (type(os.environ), "__iter__", _iterate),
    (type(os.environ), "__repr__", _iterate),
    (builtins, "__import__", _import),
    (importlib._bootstrap, "_gcd_import", _import_module),  # Behind `import_module`.
    (SourceFileLoader, "exec_module", _exec_module),
]


def _install_hooks() -> None:
    def wrap(hook: Callable[..., Any], original: Any) -> Any:
        return lambda *arguments, **keywords: hook(original, *arguments, **keywords)

    for owner, name, hook in _HOOKS:
        original = getattr(owner, name)
        setattr(owner, name, wrapper := wrap(hook, original))
        _replaced.append((owner, name, original, wrapper))


def _remove_hooks() -> None:
    while _replaced:
        owner, name, original, wrapper = _replaced.pop()
        # A library may have put a hook of its own on top, which must stay. Ours then only passes calls on.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
