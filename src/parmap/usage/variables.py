"""The hooks that see code read the environment, and the checks of what it read."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from types import FrameType
from typing import Any

from parmap.usage import hooks
from parmap.usage.kinds import OUTDATED, Used, hidden
from parmap.usage.recorder import PACKAGE, Recorder, active, frames, is_users, tell

# Variables that shells, schedulers and launchers set anew for each run or rank. They count only when asked for by name.
_VOLATILE = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|DISPLAY|WINDOWID|HOSTNAME|TMPDIR|STY|INVOCATION_ID|JOURNAL_STREAM|PYTHONHASHSEED"
    r"|(\w+_)?(RANK|WORLD_SIZE|NUM_THREADS|VISIBLE_DEVICES)|TOKENIZERS_PARALLELISM|ROLE_NAME"
    r"|(PARMAP|RAY|LOKY|OMP|KMP|_*KMP|MASTER|TORCHELASTIC|SLURMD?|PBS|LSB|OMPI|PMIX?|SSH|XDG|DBUS|VSCODE|JPY|PYTEST)_.*"
    r"|(TERM|TMUX|ITERM|GNOME_TERMINAL).*"
)
_HOOKS_HOME = frozenset({__name__, hooks.__name__})
# Modules that read the environment for their caller, and want nothing of it themselves.
_GO_BETWEENS = frozenset(
    {"os", "posixpath", "ntpath", "pathlib", "pathlib._local", "getpass", "string", "copy"}
    | {"collections", "collections.abc", *_HOOKS_HOME}
)


def steady_variables(environment: Iterable[str]) -> list[str]:
    """Return the names that are not set anew for each run or rank."""
    return sorted(name for name in environment if not _VOLATILE.fullmatch(name))


def as_seen_from(used: Used, environment: Mapping[str, str]) -> Used:
    """Stamp variables by the caller's values. A later caller has only its own to compare, and a worker's differ."""
    stamps = used.get("variable", {})
    names, whole = list(stamps), {}
    if "environment" in used:
        names += (steady := steady_variables(environment))
        whole = {"environment": {"": "=".join(steady)}}
    variables = {name: hidden(name, environment.get(name)) for name in names}
    variables |= {name: stamp for name, stamp in stamps.items() if stamp == OUTDATED}
    return used | whole | ({"variable": variables} if variables else {})


def _check_variable(name: str, stamp: str) -> str | None:
    return None if hidden(name, os.environ.get(name)) == stamp else f"environment variable {name}"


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
    if is_users(reader.f_code.co_filename):
        is_copied = "environment" in recorder.used and _VOLATILE.fullmatch(name)
        return not is_copied or name in reader.f_code.co_consts
    # A library that is handed the name, as in `config("MODE")`, reads it for the user.
    for frame in frames(reader):
        if frame.f_code.co_filename.startswith(PACKAGE) and frame.f_globals["__name__"] not in _HOOKS_HOME:
            break
        if is_users(frame.f_code.co_filename):
            code = frame.f_code
            values = [*code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
            return any(type(value) is str and value == name for value in values)
    return False


def _getitem(original: Any, environ: Any, key: Any) -> Any:
    name = os.fsdecode(key) if isinstance(key, bytes) else key
    if (reader := _reader()).f_code.co_filename.startswith(PACKAGE):
        return original(environ, key)
    if new := [it for it in active() if it.decided.isdisjoint([("set", name), (name, reader.f_code)])]:
        for recorder in new:
            recorder.decided.add((name, reader.f_code))
        if type(name) is str and (asking := [recorder for recorder in new if _asks_for(name, reader, recorder)]):
            value = None
            with contextlib.suppress(KeyError):
                value = original(os.environ, name)
            tell(asking, {"variable": {name: hidden(name, value)}})
    return original(environ, key)


def _setitem(original: Any, environ: Any, key: Any, value: Any) -> None:
    original(environ, key, value)
    for recorder in active():
        recorder.decided.add(("set", os.fsdecode(key)))  # What is read of it from now on came from the job itself.


def _was_handed(environ: object, reader: FrameType) -> bool:
    """Tell whether the user's code gave the whole environment to a library, as in `template.render(os.environ)`."""
    for called, caller in pairwise(frames(reader)):
        if called.f_code.co_filename.startswith(PACKAGE):
            break
        if is_users(caller.f_code.co_filename):
            given = list(called.f_locals.values())
            given += [item for value in given if type(value) is tuple for item in value]  # `*args`
            return any(value is environ for value in given)
    return False


def _iterate(original: Any, environ: Any) -> Any:
    if is_users((reader := _reader()).f_code.co_filename) or _was_handed(environ, reader):
        tell(active(), {"environment": {"": ""}})
    return original(environ)


CHECKS: dict[str, Callable[[str, str], str | None]] = {"variable": _check_variable, "environment": _check_environment}
"""For each kind, a function of a name and its stamp that returns how to call the thing if it has changed."""
HOOKS: list[hooks.Hook] = [
    (type(os.environ), "__getitem__", _getitem),
    (type(os.environ), "__setitem__", _setitem),
    (type(os.environ), "__iter__", _iterate),
    (type(os.environ), "__repr__", _iterate),
]
