"""This process's connection to Ray: the user's if there is one, else to an embedded Ray that stays on loopback.

Executors share it, and the last to leave ends what parmap started.
"""

import atexit
import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from parmap.execution.backends.ray import embedded as ray_embedded
from parmap.system.processes import set_variables


@dataclass(eq=False)
class Session:
    embedded: bool = False
    users: int = 0
    process: int = field(default_factory=os.getpid)
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    driver: tuple[str, str] = field(default_factory=lambda: _driver())
    """Another value means that the user has shut Ray down and started it again."""
    worker_variables: dict[str, str | None] = field(default_factory=dict)

    def is_open(self) -> bool:
        """Check this before any call of Ray's, which would otherwise start a new Ray with its default settings."""
        return self is _current and self.process == os.getpid() and _ray_is_running() and self.driver == _driver()


_current: Session | None = None
_lock = threading.RLock()


def would_embed() -> bool:
    if _current is not None and _current.is_open():
        return _current.embedded
    return not _ray_is_running() and not os.environ.get("RAY_ADDRESS")


def join() -> Session:
    global _current
    with _lock:
        if _current is None or not _current.is_open():
            if _current is not None:
                _end(_current)
            _current = _open()
        _current.users += 1
        return _current


def leave(session: Session) -> None:
    with _lock:
        session.users -= 1
        if not session.users:
            _end(session)


def _ray_is_running() -> bool:
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def _driver() -> tuple[str, str]:
    context = sys.modules["ray"].get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _end(session: Session) -> None:
    global _current
    if session is _current:
        _current = None
    if session.process == os.getpid():
        session.undo.close()


def _disconnect(driver: tuple[str, str]) -> None:
    if _ray_is_running() and _driver() == driver:
        sys.modules["ray"].shutdown()


def _open() -> Session:
    if _ray_is_running():
        return Session()
    embedded = would_embed() or os.environ["RAY_ADDRESS"] == "local"
    with contextlib.ExitStack() as undo:
        variables = dict(os.environ)
        with _process_state_kept():
            import ray

            if not embedded:
                ray.init(logging_level=logging.WARNING)
            else:
                address = undo.enter_context(ray_embedded.running(variables))
                set_variables(ray_embedded.LOOPBACK_ONLY)
                ray.init(address, configure_logging=False, logging_level=logging.ERROR)
        undo.callback(_disconnect, _driver())
        session = Session(embedded, undo=undo.pop_all())
    if embedded:
        session.worker_variables = {"HOME": os.environ.get("HOME")}
    atexit.register(end := lambda: _end(session))
    session.undo.callback(atexit.unregister, end)
    return session


@contextlib.contextmanager
def _process_state_kept() -> Iterator[None]:
    """Undo what importing Ray and connecting to it do to the whole process."""
    variables, hook = dict(os.environ), sys.excepthook
    handler, had_faulthandler = signal.getsignal(signal.SIGTERM), faulthandler.is_enabled()
    try:
        yield
    finally:
        set_variables({name: variables.get(name) for name, _ in os.environ.items() ^ variables.items()})
        sys.excepthook = hook
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        if not had_faulthandler:
            faulthandler.disable()
