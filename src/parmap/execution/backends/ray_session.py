"""This process's connection to Ray: the user's if there is one, else to an embedded Ray that stays on loopback.

Executors share it, and the last to leave ends what parmap started.
"""

import atexit
import contextlib
import faulthandler
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from parmap.errors import WorkerDiedError
from parmap.execution.backends import lifeline
from parmap.execution.guards import usable_cpus

# With the file that the keeper puts in HOME, these keep Ray from reporting usage and from asking a cloud where it is.
LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_LIKE_OTHER_BACKENDS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}  # A worker that asks for no GPU still sees them.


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


def set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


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
                address = _address(undo.enter_context(_keeper({**_token_variables(), **variables})))
                undo.enter_context(_driver_on_loopback())
                set_variables(LOOPBACK_ONLY)
                ray.init(address, configure_logging=False, logging_level=logging.ERROR)
        undo.callback(_disconnect, _driver())
        session = Session(embedded, undo=undo.pop_all())
    if embedded:
        session.worker_variables = {"HOME": os.environ.get("HOME")}
    atexit.register(end := lambda: _end(session))
    session.undo.callback(atexit.unregister, end)
    return session


@contextlib.contextmanager
def _keeper(variables: dict[str, str]) -> Iterator["subprocess.Popen[str]"]:
    """Run the process that starts Ray, and that ends it once its standard input closes, however this one dies."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("ray_keeper.py")), str(usable_cpus())]
    environment = {**_LIKE_OTHER_BACKENDS, **variables, **LOOPBACK_ONLY}
    # Ray's workers must find parmap and its dependencies wherever this process found them.
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [environment.get("PYTHONPATH"), *_unlisted_home(), *_user_site()])
    )
    with lifeline.launch_lock():
        keeper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True, start_new_session=True
        )
        assert keeper.stdin is not None and keeper.stdout is not None
        lifeline.keep_private(keeper.stdin)
    try:
        yield keeper
    finally:
        lifeline.close_private(keeper.stdin, keeper.stdout)
        keeper.wait()


def _token_variables() -> dict[str, str]:
    """Show Ray's processes, whose HOME is another, the token that shuts other users of this machine out.

    As in a plain `ray.init()`, the token is made in ~/.ray if there is none. A temporary one will not do: Ray keeps
    its token for the life of this process, and can abort the process if told to forget one that it cannot read again.
    """
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled(create_token_if_missing=True)
    path = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if path.exists() else {}


def _unlisted_home() -> list[str]:
    home = Path(__file__).parents[3]
    return [] if home.name in ("site-packages", "dist-packages") else [str(home)]


def _user_site() -> list[str]:
    """Return the folder of `pip install --user`, which Python would look for under the temporary HOME."""
    import site

    return [site.USER_SITE] if site.USER_SITE and site.USER_SITE in sys.path else []


def _address(keeper: "subprocess.Popen[str]") -> str:
    assert keeper.stdout is not None
    word, _, rest = keeper.stdout.readline().partition(" ")
    if word != "address":
        raise WorkerDiedError(f"the embedded Ray did not start: {rest.strip() or 'it gave no reason'}")
    return rest.strip()


@contextlib.contextmanager
def _driver_on_loopback() -> Iterator[None]:
    """Ray reads these two variables as it is imported, which may have been long ago."""
    from ray._private import ray_constants

    saved = {name: getattr(ray_constants, name) for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")}
    vars(ray_constants).update(dict.fromkeys(saved, False))
    try:
        yield
    finally:
        vars(ray_constants).update(saved)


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
