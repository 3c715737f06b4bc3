"""Each system, set up to run a workload on a table that is ready in its own form, into a finished table.

All get the same number of workers, whose start is timed, and keep the rows in order. The function of a row gets the
whole row, except where a system's interface is columns (Daft, Ray Data's batches). Each is timed in the modes that
its documentation advises for the job, and its best is reported. A system's module has `prepare(name, workload, path,
bench)`, which returns a `Prepared`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

SYSTEMS = {
    "parmap": "libraries",
    "parmap-calls": "libraries",
    "hf": "libraries",
    "daft-threads": "daft_udfs",
    "daft-processes": "daft_udfs",
    "ray-data": "ray_data",
    "mpire": "pools",
    "joblib": "pools",
    "loop": "plain",
    "column-loop": "plain",
    "limit": "plain",
}


@dataclass(frozen=True)
class Prepared:
    modes: dict[str, Callable[[], Any]]
    to_arrow: Callable[[Any], Any] | None
    """Turns a result into an Arrow table, untimed. None if there is no output to check."""
    notes: dict[str, Any] = field(default_factory=dict)


def prepare(system: str, *arguments: Any, **options: Any) -> Prepared:
    prepared: Prepared = import_module(f"bench.systems.{SYSTEMS[system]}").prepare(system, *arguments, **options)
    return prepared
