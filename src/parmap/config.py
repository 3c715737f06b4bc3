"""The process-wide switches, and where the cache is."""

import os
from dataclasses import dataclass
from pathlib import Path

_TRUE = {"1", "on", "true", "yes"}


@dataclass
class _Switches:
    caching: bool = True
    progress_bars: bool | None = None


_switches = _Switches()


def enable_caching() -> None:
    """Let maps and filters of file-backed datasets reuse their earlier results. This is the default."""
    _switches.caching = True


def disable_caching() -> None:
    """Compute each map and filter afresh, into temporary files."""
    _switches.caching = False


def is_caching_enabled() -> bool:
    """Tell whether maps and filters use the cache by default."""
    return _switches.caching


def enable_progress_bars() -> None:
    """Show a progress bar for each job. This is the default."""
    _switches.progress_bars = True


def disable_progress_bars() -> None:
    """Show no progress bars."""
    _switches.progress_bars = False


def are_progress_bars_disabled() -> bool:
    """Tell whether bars are off, by the switch or else by `HF_DATASETS_DISABLE_PROGRESS_BARS`."""
    if _switches.progress_bars is None:
        return os.environ.get("HF_DATASETS_DISABLE_PROGRESS_BARS", "").lower() in _TRUE
    return not _switches.progress_bars


def cache_dir() -> Path:
    """Return the cache folder, which may not exist yet."""
    for variable, parts in (("PARMAP_CACHE_DIR", ()), ("HF_DATASETS_CACHE", ("parmap",)), ("HF_HOME", ("parmap",))):
        if folder := os.environ.get(variable):
            return Path(folder, *parts).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("parmap", appauthor=False)
