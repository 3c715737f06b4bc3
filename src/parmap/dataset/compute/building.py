"""Makes a table from parts that are read one by one, in bounded memory: files, a generator's shards, or conversions."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from parmap import config
from parmap.cache.entry import Entry
from parmap.cache.keys import Key
from parmap.cache.records import Blob, Commit, StoredChunk
from parmap.cache.unifying import TypeOptions
from parmap.dataset.compute.computing import Computation, StoreOptions
from parmap.dataset.compute.work import TableProcessor, Work
from parmap.errors import SchemaError
from parmap.execution import RunOptions, Task, Worker
from parmap.execution.interface.job import NO_CALL
from parmap.execution.worker.runner import Runner
from parmap.system.paths import roomy
from parmap.table.convert.encode import cast_typed, stored
from parmap.table.convert.unify import TypedArray, conforms
from parmap.table.features import Features, arrow_type
from parmap.table.output import Output, declared_array
from parmap.table.storage.stores import digest_of
from parmap.table.table import Lineage, Table
from parmap.usage import Recorder
from parmap.usage.named import may_read

P = TypeVar("P")


class Remark(NamedTuple):
    """What `read` may yield beside rows, to have it brought to the caller."""

    content: Any


class AlreadyStored(NamedTuple):
    """Rows that `read` has from a blob of another entry, which the result then borrows."""

    columns: Mapping[str, TypedArray]
    blob: Blob


@dataclass
class _BuildCommit(Commit):
    remarks: list[Any] = field(default_factory=list)


def build_table(
    parts: Sequence[P],
    read: Callable[[P], Iterable[pa.Table | Mapping[str, TypedArray] | AlreadyStored | Remark]],
    *,
    key: str | None,
    name: str,
    features: Features | None = None,
    options: RunOptions | None = None,
    on_mixed_types: str | None = "use_json",
    token_widths: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
    reuse: bool = True,
    lineage: Lineage | None = None,
    recorder: Recorder | None = None,
    released_key: str | None = None,
    was_misread: Callable[[], bool] | None = None,
    on_cached: Callable[[Entry, list[Any]], None] | None = None,
) -> Table:
    """Store what `read` gives for each part, with its types joined as in a map, or else cast to `features`.

    With a `key` the table is cached, and a hit never touches `parts`. `lineage` is that of the table that is read.
    `recorder` notes what is used, where `read` runs the user's code. Of the first release's entries, one under
    `released_key` is a hit too, and none is if `was_misread` says so.
    A load passes that, and a hit then repeats its warnings. `on_cached` gets a new entry, and the remarks in order.
    """
    work = _Build(parts, read, name, TypeOptions(features, on_mixed_types=on_mixed_types, token_widths=token_widths))
    work.on_cached = on_cached
    earlier = released_key and digest_of(["build", released_key])
    store = StoreOptions(
        None if key is None else Key(digest_of(["build", key]), earlier=earlier),
        reuse,
        cache=cache_folder(cache_dir),
        recorder=recorder or Recorder(),
        correction=lambda old: _fault(recorder, was_misread) if old.revision == 0 else None,
        repeats_warnings=was_misread is not None,
    )
    return Computation(work, options or RunOptions(), store, name, lineage or Lineage()).compute().table


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    return config.cache_dir() if cache_dir is None else roomy(cache_dir)


def _fault(recorder: Recorder | None, was_misread: Callable[[], bool] | None) -> str | None:
    # The first release had the files in a generator's keywords in the key.
    if recorder and recorder.findings and not recorder.depends_on and may_read(recorder.findings):
        return "did not note the files that the generator read"
    return "misread such files" if was_misread and was_misread() else None


class _Build(Work):
    operation = "load"
    unit = "parts"
    # Reading is cheap beside the risk that a source changed between two halves.
    resumes = False
    on_cached: Callable[[Entry, list[Any]], None] | None = None

    def __init__(
        self, parts: Sequence[Any], read: Callable[[Any], Iterable[Any]], name: str, type_options: TypeOptions
    ) -> None:
        self.parts, self.read, self.name, self._type_options = parts, read, name, type_options

    def roots(self) -> Mapping[str, object]:
        return {"function": self.read}

    def locate(self, task: Task, mark: int) -> str:
        return f"part {mark:,} of {self.name}"

    def units(self) -> int:
        return len(self.parts)

    def type_options(self) -> TypeOptions:
        return self._type_options

    def base(self, *, returned: bool) -> Table:
        return Table({}, Features())

    def finished(self, entry: Entry, commits: list[Any]) -> None:
        if self.on_cached is not None:
            self.on_cached(entry, [it for commit in sorted(commits, key=lambda it: it.start) for it in commit.remarks])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"on_cached": None}

    def open(self, worker: Worker) -> Runner:
        return Runner(self, worker, _PartProcessor)


class _PartProcessor(TableProcessor):
    def __init__(self, work: _Build, worker: Worker) -> None:
        super().__init__(work, worker)
        self._work, self._worker = work, worker

    def begin(self, task: Task) -> Commit:
        return _BuildCommit(**vars(super().begin(task)))

    def step(self, task: Task, result: _BuildCommit, deadline: float) -> tuple[()]:
        """Read one part. The warnings of a worker go to the caller with the commit."""
        work, worker = self._work, self._worker
        with warnings.catch_warnings(record=True) if worker.owns_process else contextlib.nullcontext([]) as caught:
            worker.mark[0] = result.stop
            for chunk in work.read(work.parts[result.stop]):
                if isinstance(chunk, Remark):
                    result.remarks.append(chunk.content)
                elif isinstance(chunk, AlreadyStored):
                    count = _row_count(chunk.columns)
                    stats = {name: column.stats for name, column in self._columns(chunk.columns, count).items()}
                    borrowed = StoredChunk(0, 0, count, True, frozenset(), stats, [chunk.blob])
                    result.outputs += [*self._writer.commit(), borrowed]
                else:
                    count = _row_count(chunk)
                    self.store(Output(0, 0, count, self._columns(chunk, count)))
            worker.mark[0] = NO_CALL
        result.warnings += [(warning.category, str(warning.message)) for warning in caught or ()]
        result.stop += 1
        return ()

    def _columns(self, chunk: Any, count: int) -> dict[str, TypedArray]:
        if isinstance(chunk, pa.Table):
            own = Features.from_arrow_schema(chunk.schema)
            chunk = {name: stored(chunk[name], feature, column=name) for name, feature in own.items()}
        declared = self._work.type_options().declared
        if declared is None:
            return dict(chunk)
        if extra := [name for name in chunk if name not in declared]:
            raise SchemaError(f"The data has the columns {extra}, but features= lists only {list(declared)}.")
        columns = {}
        for name, feature in declared.items():
            if (column := chunk.get(name)) is None:
                array = pa.nulls(count, arrow_type(feature))
            elif column.stats.declared == (feature,) and conforms(column.stats, feature):
                array = column.array
            else:
                array = cast_typed(column, feature, column=name)
            columns[name] = declared_array(array, feature)
        return columns


def _row_count(chunk: pa.Table | Mapping[str, TypedArray]) -> int:
    if isinstance(chunk, pa.Table):
        return int(chunk.num_rows)
    return next((len(column.array) for column in chunk.values()), 0)
