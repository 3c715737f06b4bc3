"""Workers that start once: where they cannot be forked from the caller, they are forked from a template.

    caller ── starts, by the backend's own method ──▶ template ── forks, for each map ──▶ workers
           ── "import these" ──────────────────────▶          ◀── "we also imported these" ──

A template imports only libraries that the caller has imported too, and none of the user's modules. It is replaced
once a process that started now would differ from it. If anything goes wrong with it, a worker starts afresh.
"""

import atexit
import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from parmap import config
from parmap.execution.backends import template
from parmap.execution.serialization.imports import Imports
from parmap.execution.worker.environment import Environment
from parmap.execution.worker.handler import Bootstrap
from parmap.introspect.origins import Origin, namespace_of, origin_of
from parmap.system import files, fork_server, launching, lifeline, processes
from parmap.system.link import Link

MOST_IDLE_BYTES = 1 << 30
_ANSWER_SECONDS = 300.0
_FORKED = "workers are forked from a clean process, which was started by {} and keeps its imports for later maps"
_AFRESH = "each worker starts a new interpreter: {}"
_FAILED = "the clean process that would fork it did not get through its imports"


class Template:
    """The caller's handle on a template process."""

    def __init__(self, process_class: Any, library: str, method: str, environment: Environment) -> None:
        self.kind = library, method
        self.is_retired = False
        self._circumstances = _circumstances(environment)
        self._asked: set[str] = set()
        self._specs: dict[str, object] = {}
        self._stamps: dict[str, object] = {}
        with lifeline.launch_lock(), processes.ctrl_c_blocked():
            self._notes = open(files.anonymous_file("parmap-imports"), "rb", buffering=0)  # noqa: SIM115
            lifeline.keep_private(self._notes)
            self._link = Link(library, self._notes.fileno())
            self._socket = self._link.socket
            self._socket.settimeout(_ANSWER_SECONDS)
            idle = config.idle_seconds()
            arguments = template.TemplateArguments(environment, idle, MOST_IDLE_BYTES, self._link.child_end)
            self.process = process_class(target=template.serve, args=(arguments,), name="parmap-template")
            try:
                launching.start(self.process, library, method)
                self._link.started(self.process.pid)
            except BaseException:
                self._close()
                raise
            _templates.append(self)

    def is_current(self, environment: Environment) -> bool:
        """Tell whether the caller is as it was, and has not reloaded a module that the template holds."""
        return (
            self._circumstances == _circumstances(environment)
            and all(_spec(name) is spec for name, spec in self._specs.items())
            and all(_stamp(path) == stamp for path, stamp in self._stamps.items())
        )

    def load(self, modules: Iterable[str]) -> bool:
        """Import these, and what earlier workers had to. Return False if that has spoiled the template."""
        notes = self._notes.fileno()
        noted = files.read_at(notes, os.fstat(notes).st_size, 0).decode(errors="replace").split()
        names = [name for name in dict.fromkeys([*modules, *noted]) if name not in self._asked and _is_library(name)]
        if not names:
            return True
        with self._talking():
            imported: template.Imported = fork_server.ask(self._socket, names)
        self._asked.update(names, imported.modules)
        self._specs |= {name: spec for name in imported.modules if (spec := _spec(name)) is not None}
        self._stamps |= {path: _stamp(path) for path in imported.editable}
        if imported.unfit is not None:
            _unfit.update([imported.unfit])
            self.retire()
        return imported.unfit is None

    def fork(self, data: bytes, descriptors: list[int]) -> fork_server.Forked:
        with self._talking():
            return fork_server.Forked(self._socket, data, descriptors)

    def retire(self) -> None:
        """Let it end with the workers that it still has."""
        self.is_retired = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        if self.process.exitcode is None:
            processes.kill(self.process.pid, with_descendants=True)
            self.process.join()
        processes.remove_openmp_file(self.process.pid)
        launching.release(self.process)
        self._close()
        _templates.remove(self)

    def _close(self) -> None:
        self._link.close()
        lifeline.close_private(self._notes)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.retire()  # After Ctrl-C, its late answer would be taken for that to the next question.
            raise


_templates: list[Template] = []
_unfit: dict[str, str] = {}
"""The packages that no template may import, each with what its import does."""
_lock = threading.RLock()


@contextlib.contextmanager
def forker(process_class: Any, library: str, method: str, bootstrap: Bootstrap) -> Iterator[launching.Fork | None]:
    """Give the way to fork this worker from a template, or None if it is to start by `method` itself.

    Unlike the rest of a worker's start, this waits: for the imports that the template has yet to make.
    """
    imports, environment = bootstrap.imports, bootstrap.environment
    if method == "fork" or imports is None or environment is None:
        yield None
        return
    with _lock:
        if not (why_not := _why_no_template(imports)):
            try:
                ready = _ready(process_class, library, method, environment, imports)
            except (OSError, EOFError):
                why_not = _FAILED
        if why_not:
            imports.reasons[_AFRESH.format(why_not)] = None
            yield None
            return

        def fork(data: bytes, descriptors: list[int]) -> fork_server.Forked | None:
            with contextlib.suppress(OSError, EOFError):
                child = ready.fork(data, descriptors)
                imports.reasons[_FORKED.format(method)] = None
                return child
            imports.reasons[_AFRESH.format("the clean process that would fork it has ended")] = None
            return None

        yield fork


def _why_no_template(imports: Imports) -> str | None:
    if not config.idle_seconds():
        return "PARMAP_IDLE_SECONDS is 0"
    if _AFRESH.format(_FAILED) in imports.reasons:
        return _FAILED  # It would fail again for each worker of this map.
    if not threading.main_thread().is_alive():
        return "the program is ending"
    if imports.awaiting_variables:
        return f"the function may set a variable before it imports {', '.join(imports.awaiting_variables)}"
    return processes.why_no_fork(processes.PLATFORM)


def _ready(process_class: Any, library: str, method: str, environment: Environment, imports: Imports) -> Template:
    found = None
    for known in list(_templates):
        if known.process.exitcode is not None:
            known.end()
        elif known.kind == (library, method) and not known.is_retired:
            if known.is_current(environment):
                found = known
            else:
                known.retire()
    found = found or Template(process_class, library, method, environment)
    # Each failure rules out one more package.
    while not found.load(["parmap.execution.backends.local", *imports.modules]):
        found = Template(process_class, library, method, environment)
    for package in dict.fromkeys(name.partition(".")[0] for name in imports.modules):
        if package in _unfit:
            imports.reasons[f"each worker imports {package} for itself, since that import {_unfit[package]}"] = None
    return found


def _circumstances(environment: Environment) -> tuple[object, ...]:
    """Any variable counts: native code reads them as it loads, and nothing shows which."""
    return environment, list(sys.argv), fork_server.inherited_state()


def _is_library(name: str) -> bool:
    """Tell whether this process has imported a module to the end, and the module is not the user's."""
    spec = _spec(name)
    if getattr(spec, "name", None) != name or name.partition(".")[0] in _unfit:
        return False
    is_loading = any(getattr(it, "_initializing", False) for it in (spec, _spec(name.partition(".")[0])))
    return not is_loading and origin_of(name) is not Origin.USER


def _spec(name: str) -> object:
    """Each import or reload of a module makes a new one."""
    return namespace_of(sys.modules.get(name)).get("__spec__")


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


@atexit.register
def _end_all() -> None:
    """They would die with this process anyway, but Python 3.13 waits at exit until its resource tracker is let go."""
    for known in list(_templates):
        known.end()


def _forget_all() -> None:
    global _lock
    _lock = threading.RLock()
    _templates.clear()


processes.after_fork(_forget_all)
