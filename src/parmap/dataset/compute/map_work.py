"""A map or filter as a job for the scheduler."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from time import monotonic, thread_time
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.cache.records import Commit
from parmap.cache.segments import ChunkWriter, Destination, HeldSegment
from parmap.cache.unifying import TypeOptions
from parmap.dataset.compute.work import TableProcessor, Work
from parmap.execution import Task, Worker
from parmap.execution.interface.policy import MAX_CONCURRENT_CALLS
from parmap.execution.interface.shortcut import CallShortcut
from parmap.execution.worker.calls import Calls, overlaps
from parmap.execution.worker.runner import Runner
from parmap.files.scratch import Scratch
from parmap.introspect import function_name
from parmap.table.arrow.mapped import pickling_for_workers, read_ipc, write_ipc
from parmap.table.features import Features, Json, Value, contains
from parmap.table.storage.stores import Rows, as_positions
from parmap.table.table import Table
from parmap.transform.access import row_access
from parmap.transform.chunks import ColumnReader
from parmap.transform.mapper import Mapper, Shortcut
from parmap.transform.spec import MapConfig

try:
    from parmap.shortcuts import find_call_shortcut, find_shortcut, is_cheap
except ModuleNotFoundError as _error:
    # Whoever doubts the shortcuts may delete their folder.
    if _error.name != "parmap.shortcuts":
        raise

    find_call_shortcut = find_shortcut = is_cheap = lambda *_: None  # type: ignore[assignment]

_MAX_ROWS = 1 << 20
_MANY_COLUMNS = 64
_SAMPLES, _SAMPLE_ROWS = 4, 16
# Workers take about half of this to start, touch the input and end, so they cannot win it back on a shorter job.
_IN_PROCESS_SECONDS = 0.1
# Before this, a chunk's fixed cost hides that of its rows.
_JUDGING_SECONDS = 0.004


class MapWork(Work):
    is_always_watched = False

    def __init__(self, table: Table, config: MapConfig) -> None:
        self.table, self.config = table, config
        self.name, self.operation = function_name(config.spec.function), config.spec.operation
        self.max_units = max(1, _MAX_ROWS // config.batches.size)
        self.rows_per_unit, self.pauses = config.batches.size, overlaps(config.spec.function, config.spec.seed)
        if self.pauses:
            # Fewer calls are in flight at the end of a task, so it should be several times as long as the limit.
            self.min_units = min(max(MAX_CONCURRENT_CALLS, 4 * (config.policy.max_concurrency or 0)), self.max_units)

    def roots(self) -> Mapping[str, object]:
        return self.config.spec.roots(self.config.format)

    def locate(self, task: Task, mark: int) -> str:
        return self.config.batches.describe(mark)

    def span(self, task: Task) -> str:
        first, last = (task.start, task.stop - 1) if task.items is None else (task.items[0], task.items[-1])
        rows = self.config.batches.rows_of(first, last + 1)
        return f"row {rows[0]:,}" if len(rows) == 1 else f"rows {rows[0]:,} to {rows[-1]:,}"

    def units(self) -> int:
        return len(self.config.batches)

    def amount(self, start: int, stop: int) -> int:
        return len(self.config.batches.rows_of(start, stop))

    def least_units(self, commit: Commit) -> int:
        # With many columns one row takes as long as a thousand, so its cost says nothing of how large a task can be.
        columns = max([len(self.table.features), *(len(chunk.type_stats) for chunk in commit.outputs)])
        is_wide = columns >= _MANY_COLUMNS and not self.config.spec.batched
        return max(self.min_units, columns if is_wide else 1)

    def type_options(self) -> TypeOptions:
        spec, features = self.config.spec, self.table.features
        return TypeOptions(spec.features, spec.previous(features), spec.on_mixed_types, input_order=tuple(features))

    def base(self, *, returned: bool) -> Table:
        removed = set(self.config.spec.remove_columns if returned else ())
        return self.table.project(name for name in self.table.features if name not in removed)

    def paths(self) -> list[str]:
        files = [file.path for file in self.table.mapped_files if file.is_current()]
        return [*(super().paths() or [str(self._scratch.path)]), *files]

    @cached_property
    def _scratch(self) -> Scratch:
        """Stands for the temporary files in which large columns leave memory, where the result has no folder."""
        return Scratch()

    def answer(self, question: tuple[str, Rows]) -> bytes:
        name, rows = question
        return bytes(write_ipc(pa.Table.from_arrays([self.table.read(name, rows)], [name])))

    def input_of(self, task: Task) -> tuple[Any, bytes]:
        """All columns, since nothing tells for certain which ones the calls will touch."""
        batches, units = self.config.batches, task.items
        if units is None:
            rows: Rows = batches.rows_of(task.start, task.stop)
        else:
            rows = np.unique(np.concatenate([as_positions(batches.rows_of(unit, unit + 1)) for unit in units]))
        return rows, bytes(write_ipc(self.table.to_arrow(rows)))

    def answer_from(self, input: tuple[Any, bytes], question: tuple[str, Rows]) -> bytes:
        (sent, data), (name, rows) = input, question
        column = read_ipc(data).select([name])
        if isinstance(sent, range) and isinstance(rows, range) and rows.step == 1:
            return bytes(write_ipc(column.slice(rows.start - sent.start, len(rows))))
        return bytes(write_ipc(column.take(np.searchsorted(as_positions(sent), as_positions(rows)))))

    def shortcut(self, source: ColumnReader) -> Shortcut | None:
        return find_shortcut(self.config, source) if self.config.shortcuts else None

    def is_cheap(self) -> bool:
        config, table = self.config, self.table
        return config.shortcuts and is_cheap(config, table.features, lambda: self._text_size() / table.num_rows)

    def find_call_shortcut(self, share: float) -> CallShortcut | None:
        if not self.config.shortcuts:
            return None
        return find_call_shortcut(self.roots(), self.findings, lambda: share * self._text_size())

    def _text_size(self) -> float:
        """Estimate the bytes in the columns of text that the function may read."""
        spec, features, count = self.config.spec, self.table.features, self.table.num_rows
        access = row_access(spec.function)
        read = spec.input_columns or (features if access is None else access.reads & features.keys())
        names = [name for name in read if contains(features[name], _is_text)]
        samples = [range(count)[count * index // _SAMPLES :][:_SAMPLE_ROWS] for index in range(_SAMPLES)]
        size: int = sum(self.table.read(name, rows).nbytes for name in names for rows in samples)
        return size * self.config.batches.rows / sum(map(len, samples))

    def try_in_process(self, start: int, stop: int) -> Commit | None:
        """A formula cannot crash, hang or tell which process it is in, so a short job needs no worker."""
        if (shortcut := self.shortcut(self.table)) is None:
            return None
        # Rates go by CPU time, since workers would wait for a busy machine too.
        deadline, began = monotonic() + 2 * _IN_PROCESS_SECONDS, thread_time()
        reached, before, goes_on = start, began, True
        writer = ChunkWriter(Destination(None), HeldSegment())
        while goes_on and reached < stop and (output := shortcut.step(reached, stop)) is not None:
            room, now = writer.add(output), thread_time()
            left = (now - before) * (stop - output.stop) / (output.stop - reached)
            reached, before = output.stop, now
            is_short = now - began < _JUDGING_SECONDS or left < _IN_PROCESS_SECONDS
            goes_on = room and is_short and monotonic() < deadline
        return (
            Commit(start, reached, writer.commit(), carries_bytes=True, reasons=[shortcut.reason])
            if reached > start
            else None
        )

    def open(self, worker: Worker) -> Runner:
        return Runner(self, worker, MapProcessor)

    def __getstate__(self) -> dict[str, Any]:
        with pickling_for_workers():
            return super().__getstate__() | {"table": pickle.dumps(self.table, pickle.HIGHEST_PROTOCOL)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, table=pickle.loads(state["table"]))


def _is_text(feature: object) -> bool:
    return isinstance(feature, Json) or (isinstance(feature, Value) and "string" in feature.dtype)


@dataclass
class _RemoteColumns:
    """The input as a worker without the parent's disk sees it: only the columns that it touches travel."""

    features: Features
    worker: Worker

    def read(self, name: str, rows: Rows) -> Any:
        return read_ipc(self.worker.ask((name, rows))).column(0)


class MapProcessor(TableProcessor):
    def __init__(self, work: MapWork, worker: Worker) -> None:
        super().__init__(work, worker)
        source: ColumnReader = work.table if worker.shares_disk else _RemoteColumns(work.table.features, worker)
        # State matters only to a later run, or to a worker's peers and replacements.
        is_watched = work.is_always_watched or work.destination.is_entry or worker.rank is not None
        self._mapper = Mapper(work.config, source, worker, is_watched=is_watched, saves=work.destination.is_entry)
        self._shortcut = work.shortcut(source)
        self.callers = [self._mapper.caller]

    def step(self, task: Task, result: Commit, deadline: float) -> Iterator[Calls]:
        if self._shortcut and not task.skip and (output := self._shortcut.step(result.stop, task.stop)) is not None:
            self.store(output)
            result.stop, result.reasons = output.stop, [self._shortcut.reason]
            return
        yield from self._mapper.step(task, result, deadline, self.store)
