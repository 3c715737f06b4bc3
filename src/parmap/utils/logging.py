"""`datasets.utils.logging`, which most training scripts call, on the standard logger named `"parmap"`."""

import logging
from logging import CRITICAL, DEBUG, ERROR, INFO, WARNING

from parmap.config import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from parmap.hf.handover import module_attribute

__all__ = [
    "CRITICAL",
    "DEBUG",
    "ERROR",
    "INFO",
    "WARNING",
    "disable_progress_bar",
    "enable_progress_bar",
    "get_logger",
    "get_verbosity",
    "is_progress_bar_enabled",
    "set_verbosity",
    "set_verbosity_debug",
    "set_verbosity_error",
    "set_verbosity_info",
    "set_verbosity_warning",
]

disable_progress_bar = disable_progress_bars
enable_progress_bar = enable_progress_bars


def is_progress_bar_enabled() -> bool:
    """Tell whether jobs show a progress bar."""
    return not are_progress_bars_disabled()


def get_logger(name: str | None = None) -> logging.Logger:
    """Return the logger of this name, or parmap's own."""
    return logging.getLogger(name or "parmap")


def get_verbosity() -> int:
    """Return the lowest level that parmap logs."""
    return get_logger().getEffectiveLevel()


def set_verbosity(verbosity: int) -> None:
    """Set the lowest level that parmap logs, as in `set_verbosity(training_args.get_process_log_level())`."""
    get_logger().setLevel(verbosity)


def set_verbosity_debug() -> None:
    """Log everything."""
    set_verbosity(DEBUG)


def set_verbosity_info() -> None:
    """Log information, warnings and errors."""
    set_verbosity(INFO)


def set_verbosity_warning() -> None:
    """Log warnings and errors."""
    set_verbosity(WARNING)


def set_verbosity_error() -> None:
    """Log only errors."""
    set_verbosity(ERROR)


def __getattr__(name: str) -> object:
    return module_attribute(__name__, name)
