"""The suites. Each has `trials(settings)`, which makes its data and lists what to run, and the functions that run."""

from importlib import import_module
from typing import Any

_NAMES = (
    "pipelines",
    "peers",
    "limit",
    "formulas",
    "matrix",
    "starts",
    "torch",
    "guards",
    "cache",
    "incremental",
    "access",
    "streams",
    "imap",
    "paid",
    "growth",
    "cluster",
    "simulation",
)
SUITES: dict[str, Any] = {name: import_module(f"bench.suites.{name}") for name in _NAMES}
