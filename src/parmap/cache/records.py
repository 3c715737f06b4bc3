"""The description of a stored result, and its JSON form, which is part of the entry format."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from parmap.execution.interface.job import TaskResult
from parmap.table.convert.type_stats import TypeStats
from parmap.table.features import Features

REVISION = 1
"""Rises with each fix that changes rows which may be in a cache. `dataset/compute/corrections.py` lists them."""

# Format 1 tells only whether there was more than one worker.
_SEVERAL = -1


@dataclass
class Blob:
    """One Arrow IPC stream: a run of bytes in a segment file, or held in `data`."""

    columns: list[str]
    file: str = ""
    offset: int = 0
    length: int = 0
    checksum: str = ""
    data: Any = None
    """The bytes, or the Arrow table if it has never left this process."""

    def to_json(self) -> list[Any]:
        return [self.columns, self.file, self.offset, self.length, self.checksum]


Places: TypeAlias = range | Blob
"""Row numbers: a run, or the blob that lists them."""


def _places_to_json(places: Places) -> list[Any]:
    return [places.start, places.stop] if isinstance(places, range) else places.to_json()


def _places_from_json(data: list[Any]) -> Places:
    return range(*data) if len(data) == 2 else Blob(*data)


def _blobs_among(*places: Places | None) -> list[Blob]:
    return [it for it in places if isinstance(it, Blob)]


@dataclass
class Borrowed:
    """Values that lie in other entries: the rows at `picks`, where blobs of `counts` rows are laid end to end."""

    blobs: list[Blob]
    counts: list[int]
    picks: Places

    def to_json(self) -> list[Any]:
        return [[blob.to_json() for blob in self.blobs], self.counts, _places_to_json(self.picks)]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Borrowed":
        return cls([Blob(*blob) for blob in data[0]], data[1], _places_from_json(data[2]))


@dataclass
class StoredChunk:
    """The output for a run of input rows. An input column that is in no blob and not dropped keeps its values."""

    start: int
    stop: int
    count: int
    returned: bool
    dropped: frozenset[str]
    type_stats: dict[str, TypeStats]
    """What each new column holds, until the schemas are unified."""
    blobs: list[Blob] = field(default_factory=list)
    """A column in a later blob replaces the one in an earlier blob."""
    rows: Blob | None = None
    """The input rows that are left, where that is not all of them."""
    borrowed: Borrowed | None = None
    """It counts as a blob before all the others."""

    def all_blobs(self) -> list[Blob]:
        borrowed = self.borrowed
        return self.blobs + _blobs_among(self.rows, *([*borrowed.blobs, borrowed.picks] if borrowed else ()))

    def to_json(self) -> dict[str, Any]:
        return {
            "range": [self.start, self.stop],
            "count": self.count,
            "returned": self.returned,
            "dropped": sorted(self.dropped),
            "kinds": {name: stats.to_json() for name, stats in self.type_stats.items()},
            "blobs": [blob.to_json() for blob in self.blobs],
            "rows": self.rows and self.rows.to_json(),
        } | ({"borrowed": self.borrowed.to_json()} if self.borrowed else {})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "StoredChunk":
        return cls(
            data["range"][0],
            data["range"][1],
            data["count"],
            data["returned"],
            frozenset(data["dropped"]),
            {name: TypeStats.from_json(stats) for name, stats in data["kinds"].items()},
            [Blob(*blob) for blob in data["blobs"]],
            data["rows"] and Blob(*data["rows"]),
            Borrowed.from_json(data["borrowed"]) if "borrowed" in data else None,
        )


@dataclass
class Commit(TaskResult):
    """One finished task: units `start` to `stop`. It is saved whole or not at all."""

    outputs: list[StoredChunk] = field(default_factory=list)
    warnings: list[tuple[type[Warning], str]] = field(default_factory=list)
    """On their way from the worker to the user; never stored."""
    carries_bytes: bool = False
    """It was made without the folder, so its blobs bring their bytes along; never stored."""
    revision: int = REVISION
    runs: list[range] | None = None
    """The units that it holds, where those are not all from `start` to `stop`."""
    called: Places | None = None
    """In an incremental filter: the rows that were judged, of which the chunks list only those that are kept."""

    def blobs(self) -> list[Blob]:
        return [blob for chunk in self.outputs for blob in chunk.all_blobs()] + _blobs_among(self.called)

    def known(self) -> list[range]:
        """Return the units that need no other call."""
        return [range(self.start, self.stop)] if self.runs is None else self.runs

    def without_skipped(self, rows_per_unit: int) -> "Commit":
        """Return the commit with its skipped units left to compute."""
        if not self.errors:
            return self
        skipped = {row // rows_per_unit for row, _ in self.errors}
        return replace(
            self, errors=[], runs=runs_of(unit for run in self.known() for unit in run if unit not in skipped)
        )

    def to_json(self) -> dict[str, Any]:
        data = {
            "units": [self.start, self.stop],
            "spans": [chunk.to_json() for chunk in self.outputs],
            "errors": self.errors,
            "state": self.state,
            "used": self.used,
            "revision": self.revision,
        } | ({} if self.runs is None else {"runs": [[run.start, run.stop] for run in self.runs]})
        return data | ({} if self.called is None else {"called": _places_to_json(self.called)})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Commit":
        return cls(
            data["units"][0],
            data["units"][1],
            [StoredChunk.from_json(chunk) for chunk in data["spans"]],
            [(index, message) for index, message in data["errors"]],
            data["state"],
            used=data.get("used", {}),
            revision=data.get("revision", 0),
            runs=[range(*run) for run in data["runs"]] if "runs" in data else None,
            called=_places_from_json(data["called"]) if "called" in data else None,
        )


def runs_of(units: Iterable[int]) -> list[range]:
    """Join rising numbers into ranges."""
    runs: list[range] = []
    for unit in units:
        runs.append(range(runs.pop().start if runs and runs[-1].stop == unit else unit, unit + 1))
    return runs


@dataclass(frozen=True)
class Conditions:
    """How a result was computed, as far as that can show in it. None of this is in the key."""

    fault_policy: str = ""
    """Decides which rows are skipped."""
    workers: int = 1
    """How many copies of the function's state there were. No run has 0, as after a retry or a doubtful reuse."""

    def has_workers_of(self, run: "Conditions") -> bool:
        return self.workers == run.workers or (self.workers == _SEVERAL and run.workers > 1)


@dataclass
class Result:
    """A whole result. Its blobs are in the final types, and it makes a table together with its input."""

    features: Features
    chunks: list[StoredChunk]
    errors: list[tuple[int, str]] = field(default_factory=list)
    state: str | None = None
    conditions: Conditions = field(default_factory=Conditions)
    warnings: list[str] = field(default_factory=list)
    """To be given again on a hit."""
    revision: int = REVISION
    used_lines: int = 0
    """The length of the entry's record of what the calls used."""
    order: tuple[Places, Places] | None = None
    """For each row: its place among those of all chunks, and its input row. Without this, assembling works it out."""

    @property
    def num_rows(self) -> int:
        return sum(chunk.count for chunk in self.chunks)

    def blobs(self) -> list[Blob]:
        return [blob for chunk in self.chunks for blob in chunk.all_blobs()] + _blobs_among(*self.order or ())

    def to_json(self) -> dict[str, Any]:
        return {
            "features": self.features.to_dict(),
            "spans": [replace(chunk, type_stats={}).to_json() for chunk in self.chunks],
            "errors": self.errors,
            "state": self.state,
            "fault_policy": self.conditions.fault_policy,
            "workers": self.conditions.workers,
            "warnings": self.warnings,
            "revision": self.revision,
            "used_lines": self.used_lines,
        } | ({"order": list(map(_places_to_json, self.order))} if self.order else {})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Result":
        return cls(
            Features.from_dict(data["features"]),
            [StoredChunk.from_json(chunk) for chunk in data["spans"]],
            [(index, message) for index, message in data["errors"]],
            data["state"],
            Conditions(data["fault_policy"], data.get("workers", _SEVERAL if data.get("state_is_split") else 1)),
            data.get("warnings", []),
            data.get("revision", 0),
            data.get("used_lines", 0),
            (_places_from_json(data["order"][0]), _places_from_json(data["order"][1])) if "order" in data else None,
        )
