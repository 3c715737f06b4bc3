"""The process-wide switches, and where the cache is.

Scripts also reach this module as `datasets.config`, so its names in capitals are the settings of HF `datasets`.
"""

import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from parmap.contexts import contextmanager
from parmap.system.paths import roomy

_TRUE = {"1", "on", "true", "yes"}


@dataclass
class _Switches:
    caching: bool = True
    progress_bars: bool | None = None


_switches = _Switches()
# The earlier values of those of HF's settings that were assigned through this module.
_replaced: dict[str, list[object]] = {}
_switched_off: ContextVar[frozenset[str]] = ContextVar("switched_off", default=frozenset())


@contextmanager
def switched_off(**switches: bool) -> Iterator[None]:
    """Turn off `caching` or `progress_bars`, where true, for this block and this thread alone."""
    token = _switched_off.set(frozenset(name for name, is_off in switches.items() if is_off))
    try:
        yield
    finally:
        _switched_off.reset(token)


def enable_caching() -> None:
    """Let maps and filters of file-backed datasets reuse their earlier results. This is the default."""
    _switches.caching = True


def disable_caching() -> None:
    """Compute each map and filter afresh, into temporary files."""
    _switches.caching = False


def is_caching_enabled() -> bool:
    """Tell whether maps and filters use the cache by default."""
    return _switches.caching and "caching" not in _switched_off.get()


def enable_progress_bars() -> None:
    """Show a progress bar for each job. This is the default."""
    _switches.progress_bars = True


def disable_progress_bars() -> None:
    """Show no progress bars."""
    _switches.progress_bars = False


def are_progress_bars_disabled() -> bool:
    """Tell whether bars are off, by the switch or else by `HF_DATASETS_DISABLE_PROGRESS_BARS`."""
    if "progress_bars" in _switched_off.get():
        return True
    if _switches.progress_bars is None:
        return os.environ.get("HF_DATASETS_DISABLE_PROGRESS_BARS", "").lower() in _TRUE
    return not _switches.progress_bars


def default_num_proc() -> int | Literal["auto"] | None:
    """Return the value of `PARMAP_NUM_PROC`."""
    value = os.environ.get("PARMAP_NUM_PROC", "").strip()
    if value.isdecimal():
        return int(value)
    if value not in ("", "auto"):
        raise ValueError(f'PARMAP_NUM_PROC, or --num-proc, must be "auto" or a whole number from 0 up, not {value!r}')
    return "auto" if value else None


def is_incremental() -> bool:
    """Return the value of `PARMAP_INCREMENTAL`."""
    value = os.environ.get("PARMAP_INCREMENTAL", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"the environment variable PARMAP_INCREMENTAL must be 0 or 1, not {value!r}")
    return value == "1"


def idle_seconds() -> float:
    """Return how long the process that keeps the imports of workers waits for another map. With 0 there is none."""
    value = os.environ.get("PARMAP_IDLE_SECONDS", "").strip() or "300"
    if not value.replace(".", "", 1).isdecimal():
        raise ValueError(f"PARMAP_IDLE_SECONDS must be a number of seconds from 0 up, not {value!r}")
    return min(float(value), 1e6)  # The system's longest wait is 24 days.


def cache_dir() -> Path:
    """Return the cache folder, which may not exist yet."""
    for variable, parts in (("PARMAP_CACHE_DIR", ()), ("HF_DATASETS_CACHE", ("parmap",)), ("HF_HOME", ("parmap",))):
        assigned = _replaced.get(variable) and getattr(sys.modules["datasets.config"], variable)
        if folder := assigned or os.environ.get(variable):
            return roomy(Path(folder, *parts))
    import platformdirs

    return roomy(platformdirs.user_cache_path("parmap", appauthor=False))


def async_limit() -> int | None:
    """Return HF's limit on the `async` calls that one process has in flight, or None where HF is not imported."""
    limit = getattr(sys.modules.get("datasets.config"), "MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL", None)
    return None if limit is None else max(1, int(limit))


class _WithHfSettings(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module("parmap.hf.handover").module_attribute(__name__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (__name__,)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_") or name in vars(self) or name.islower():
            return super().__setattr__(name, value)
        before = getattr(self, name)  # A setting that HF lacks would be ignored, so it is an error.
        _replaced.setdefault(name, []).append(before)
        setattr(sys.modules["datasets.config"], name, value)

    def __delattr__(self, name: str) -> None:
        # This is how `mock.patch` undoes an assignment to a name that is not in the module's own dict.
        if not _replaced.get(name):
            return super().__delattr__(name)
        setattr(sys.modules["datasets.config"], name, _replaced[name].pop())


sys.modules[__name__].__class__ = _WithHfSettings
