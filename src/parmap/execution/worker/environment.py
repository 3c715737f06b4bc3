"""What a fork would inherit from the caller's process, for a worker that was not just forked.

A warm worker takes only what the caller has changed since the last job, so that what its `setup` changed stays.
"""

import contextlib
import locale
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from parmap.execution.guards.imports import ImportWatch
from parmap.execution.protocol.messages import dumps_value
from parmap.system.processes import set_variables


@dataclass(frozen=True)
class Environment:
    """The import path, the working directory and the environment variables. They are set before the job loads."""

    path: list[str]
    folder: str | None
    variables: dict[str, str] | None
    """None for a worker on another machine."""

    @classmethod
    def here(cls, *, with_variables: bool) -> "Environment":
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        path = [entry or folder or "" for entry in map(str, sys.path)]
        return cls(path, folder, dict(os.environ) if with_variables else None)

    def enter(self, earlier: "Environment | None") -> None:
        # On another machine the worker's own packages come first.
        sys.path[:] = dict.fromkeys([*sys.path, *self.path] if self.variables is None else [*self.path, *sys.path])
        if self.folder is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        if self.variables is not None and earlier is not None and earlier.variables is not None:
            changed = self.variables.items() ^ earlier.variables.items()
            set_variables({name: self.variables.get(name) for name, _ in changed})


class _Accessor(NamedTuple):
    """How to read and write one setting. Both functions get the module."""

    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _functions(module: str, getter: str, setter: str) -> _Accessor:
    return _Accessor(module, lambda it: getattr(it, getter)(), lambda it, value: getattr(it, setter)(value))


def _keywords(module: str, getter: str, setter: str) -> _Accessor:
    return _Accessor(module, lambda it: getattr(it, getter)(), lambda it, value: getattr(it, setter)(**value))


def _attribute(module: str, name: str) -> _Accessor:
    return _Accessor(module, lambda it: getattr(it, name), lambda it, value: setattr(it, name, value))


def _decimal_context(decimal: Any) -> Any:
    context = decimal.getcontext().copy()
    context.clear_flags()  # They tell what earlier sums met, and change no later one.
    return context


def _set_locale(category: int, module: Any, name: str) -> None:
    try:
        locale.setlocale(category, name)
    except locale.Error:
        # Python takes this category from each machine's own variables, so a difference there is not the caller's doing.
        if category != locale.LC_CTYPE:
            message = f"a worker's machine lacks the caller's locale {name!r}, so dates and numbers may look different"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _locale(category: int) -> _Accessor:
    return _Accessor("locale", lambda _: locale.setlocale(category), partial(_set_locale, category))


def _autocast(device: str) -> _Accessor:
    return _Accessor(
        "torch",
        lambda torch: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)),
        lambda torch, value: (torch.set_autocast_enabled(device, value[0]), torch.set_autocast_dtype(device, value[1])),
    )


# Settings of the whole process or thread that change what a function returns or raises.
_SETTINGS = {
    "recursion limit": _functions("sys", "getrecursionlimit", "setrecursionlimit"),
    "digits of an int": _functions("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "csv field size": _functions("csv", "field_size_limit", "field_size_limit"),
    "socket timeout": _functions("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "decimal context": _Accessor("decimal", _decimal_context, lambda decimal, context: decimal.setcontext(context)),
    **{
        name: _locale(getattr(locale, name))
        for name in ["LC_CTYPE", "LC_COLLATE", "LC_TIME", "LC_NUMERIC", "LC_MONETARY"]
    },
    "NumPy's errors": _keywords("numpy", "geterr", "seterr"),
    "NumPy's error callback": _functions("numpy", "geterrcall", "seterrcall"),
    "NumPy's printing": _keywords("numpy", "get_printoptions", "set_printoptions"),
    "torch's dtype": _functions("torch", "get_default_dtype", "set_default_dtype"),
    "torch's grad mode": _functions("torch", "is_grad_enabled", "set_grad_enabled"),
    "torch's matmul": _functions("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    "torch's determinism": _Accessor(
        "torch",
        lambda torch: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda torch, value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    **{f"torch's autocast on {device}": _autocast(device) for device in ("cpu", "cuda")},
    "Pillow's largest image": _attribute("PIL.Image", "MAX_IMAGE_PIXELS"),
    "Pillow's truncated images": _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
}
# How those that can show in a function's result are set in a new process.
_DEFAULTS: dict[str, Any] = {
    "decimal context": {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999_999, "Emax": 999_999},
    **dict.fromkeys(["LC_COLLATE", "LC_TIME", "LC_NUMERIC", "LC_MONETARY"], "C"),
    "NumPy's errors": {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    "NumPy's printing": {"precision": 8, "threshold": 1000, "linewidth": 75, "suppress": False, "legacy": False},
    "torch's dtype": "torch.float32",
    "torch's matmul": "highest",
    **{f"torch's autocast on {device}": None for device in ("cpu", "cuda")},
    "Pillow's truncated images": "False",
}
# Those that each thread has for itself, and that no context variable carries.
_OF_THREAD = {"torch's grad mode", "torch's autocast on cpu", "torch's autocast on cuda"}
_late_modules = ImportWatch()


def changed_settings() -> dict[str, str]:
    """Describe the settings that can show in a result and are not at their defaults."""
    changed = {}
    for name, default in _DEFAULTS.items():
        accessor = _SETTINGS[name]
        with contextlib.suppress(Exception):  # The module is not imported, or this version lacks the setting.
            value = accessor.get(sys.modules[accessor.module])
            if isinstance(default, dict):
                value = {key: value[key] if isinstance(value, dict) else getattr(value, key) for key in default}
            elif isinstance(value, tuple):  # Autocast's dtype counts only while it is on.
                value = value[1] if value[0] else None
            if str(value) != str(default):
                changed[name] = str(value)
    return changed


def read_settings(*, of_thread: bool = False) -> dict[str, bytes]:
    """Return the settings of the libraries that are imported. Each is serialized, since loading may import it."""
    values = {}
    for name, accessor in _SETTINGS.items():
        if (name in _OF_THREAD or not of_thread) and (module := sys.modules.get(accessor.module)) is not None:
            with contextlib.suppress(Exception):  # The module is half imported, or this version lacks the setting.
                values[name] = dumps_value(accessor.get(module))
    return values


def apply_settings(values: dict[str, bytes], earlier: dict[str, bytes]) -> None:
    """In the thread that runs the job, take the caller's settings: now, or as the job imports their library."""
    for module in dict.fromkeys(_SETTINGS[name].module for name in values):
        own = {name: value for name, value in values.items() if _SETTINGS[name].module == module}
        if module in sys.modules:
            _write({name: value for name, value in own.items() if value != earlier.get(name)})
        else:
            _late_modules.after(module, partial(_write, own))


@contextlib.contextmanager
def settings_swapped(values: dict[str, bytes], *, of_thread: bool = False) -> Iterator[None]:
    """Use a job's settings for a while, in a thread or process that is not ours. `values` takes in what it changes."""
    theirs = read_settings(of_thread=of_thread)
    apply_settings(values, theirs)
    try:
        yield
    finally:
        values |= read_settings(of_thread=of_thread)
        apply_settings(theirs, values)


def _write(values: dict[str, bytes]) -> None:
    for name, data in values.items():
        accessor, value = _SETTINGS[name], pickle.loads(data)
        module = sys.modules[accessor.module]
        if accessor.get(module) != value:  # Some setters are slow, or do more than set.
            accessor.set(module, value)
