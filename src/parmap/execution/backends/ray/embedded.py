"""Starting a Ray of our own, which stays on loopback and ends with this process."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from parmap.errors import WorkerDiedError
from parmap.execution.guards import usable_cpus
from parmap.system import lifeline

# With the file that the keeper puts in HOME, these keep Ray from reporting usage and from asking a cloud where it is.
LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_LIKE_OTHER_BACKENDS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}  # A worker that asks for no GPU still sees them.


@contextlib.contextmanager
def running(variables: dict[str, str]) -> Iterator[str]:
    """Run a Ray whose processes have this environment, and give its address."""
    with _keeper({**_token_variables(), **variables}) as keeper:
        address = _address(keeper)
        with _driver_on_loopback():
            yield address


@contextlib.contextmanager
def _keeper(variables: dict[str, str]) -> Iterator["subprocess.Popen[str]"]:
    """Run the process that starts Ray, and that ends it once its standard input closes, however this one dies."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("keeper.py")), str(usable_cpus())]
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
    try:
        from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    except ImportError:  # Ray has tokens since 2.52.
        return {}
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    path = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if path.exists() else {}


def _unlisted_home() -> list[str]:
    home = Path(__file__).parents[4]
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

    names = "ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    saved = {name: value for name, value in vars(ray_constants).items() if name in names}
    vars(ray_constants).update(dict.fromkeys(saved, False))
    try:
        yield
    finally:
        vars(ray_constants).update(saved)
