"""The hooks that see code load a module of the user's, and the checks of those modules."""

import builtins
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from parmap.introspect.bytecode import code_digest
from parmap.introspect.definitions import own_globals
from parmap.introspect.origins import namespace_of
from parmap.introspect.walker import walk
from parmap.usage.hooks import Hook
from parmap.usage.kinds import hidden
from parmap.usage.recorder import PACKAGE, Recorder, active, as_of_now, caller, is_users, loaded, tell


def _portable(path: str) -> str:
    """Name a file in the working folder by its relative path, so that a copy of the project checks its own."""
    with contextlib.suppress(FileNotFoundError):  # The working folder may have been removed.
        return os.path.abspath(path).removeprefix(os.getcwd() + os.sep)
    return path


def source_stamp(path: str) -> str:
    try:
        code = SourceFileLoader("", path).get_code("")
    except (OSError, SyntaxError, ValueError, ImportError, EOFError):
        code = None
    return "unreadable" if code is None else code_digest(code).hex()


def _memory_stamp(name: str) -> str:
    """Hash a module that the script imported for itself. Its file may be newer, and the script may have set globals."""
    namespace = namespace_of(sys.modules.get(name))
    own = {key: namespace[key] for key in own_globals(namespace) if f"{name}.{key}" not in sys.modules}
    return hidden(name, repr(sorted(walk({"module": own}, digest=True).parts.items())) if namespace else None)


def _check_source(path: str, stamp: str) -> str | None:
    return None if source_stamp(os.path.abspath(path)) == stamp else f"module {path}"


def _check_memory(name: str, stamp: str) -> str | None:
    return None if _memory_stamp(name) == stamp else f"module {name}"


def _check_import(name: str, stamp: str) -> str | None:
    """The name must not lead to another file now. It may lead to none, since the function can extend `sys.path`."""
    spec, folders = None, sys.path
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders = [os.path.join(folder, part) for folder in folders]
    is_other = spec and spec.origin and is_users(spec.origin) and _portable(spec.origin) != stamp
    return f"the file of module {name}" if is_other else None


def _note_module(name: str, is_statement: bool, importer: object) -> None:
    """Note a module of the user's that is imported, and the packages above it."""
    module = sys.modules.get(name)
    namespace = namespace_of(module)
    if "." in name:
        _note_module(name.rpartition(".")[0], is_statement, importer)
    if name == "__main__" or not isinstance(file := namespace.get("__file__"), str) or not is_users(file):
        return
    recorders = [
        it
        for it in active()
        if it.code
        and ("module", name) not in it.decided
        and not (is_statement and name in it.walked and (importer == "__main__" or importer in it.walked))
    ]
    if recorders and isinstance(module, ModuleType):
        for recorder in recorders:
            recorder.decided.add(("module", name))
        spec, used = loaded.get(module, (None, None))
        if used is not None and spec is namespace.get("__spec__"):
            tell(recorders, as_of_now(used) | {"import": used.get("import", {}) | {name: _portable(file)}})
        else:
            tell(recorders, {"module in memory": {name: _memory_stamp(name)}})


@contextlib.contextmanager
def _importing(names: list[str], is_statement: bool, importer: object) -> Iterator[None]:
    # Before the import as well, since it may add to a registry in a package above.
    _note_module(names[0], is_statement, importer)
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name and not is_statement:
            tell(active(), {"import": {error.name: "missing"}})
        raise
    for name in names:
        _note_module(name, is_statement, importer)


def _import(
    original: Any, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    frame = caller(2)
    seen = name, level, frame.f_code, tuple(fromlist or ())
    if not is_users(frame.f_code.co_filename) or all(seen in recorder.decided for recorder in active()):
        return original(name, globals, locals, fromlist, level)
    for recorder in active():
        recorder.decided.add(seen)
    package = frame.f_globals.get("__package__") or frame.f_globals.get("__name__")
    full = resolve_name("." * level + name, package)
    members = [f"{full}.{member}" for member in fromlist or ()]
    with _importing([full, *members], globals is not None, frame.f_globals.get("__name__")):
        return original(name, globals, locals, fromlist, level)


def _import_module(original: Any, name: str, package: str | None = None, level: int = 0) -> Any:
    if caller(3).f_code.co_filename.startswith(PACKAGE):
        return original(name, package, level)
    with _importing([resolve_name("." * level + name, package)], False, None):
        return original(name, package, level)


def _exec_module(original: Any, loader: SourceFileLoader, module: ModuleType) -> Any:
    if not is_users(os.path.abspath(loader.path)):
        return original(loader, module)
    loaded[module] = namespace_of(module).get("__spec__"), {}  # A package's submodules import it while it loads.
    with Recorder(files=True, code=True) as inner:
        inner.add({"source": {_portable(loader.path): source_stamp(loader.path)}})
        try:
            return original(loader, module)
        finally:
            used = inner.take()
            loaded[module] = namespace_of(module).get("__spec__"), used
            is_imported = sys.modules.get(loader.name) is module
            tell([it for it in active() if not (is_imported and loader.name in it.walked)], used)


CHECKS: dict[str, Callable[[str, str], str | None]] = {
    "source": _check_source,
    "import": _check_import,
    "module in memory": _check_memory,
}
HOOKS: list[Hook] = [
    (builtins, "__import__", _import),
    (importlib._bootstrap, "_gcd_import", _import_module),  # Behind `import_module`.
    (SourceFileLoader, "exec_module", _exec_module),
]
