"""Calls a map's or a filter's function on a range of a table, a small chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from parmap.execution import Task, Worker
from parmap.execution.interface.job import TaskResult
from parmap.execution.worker.calls import Caller, Calls, overlaps
from parmap.table.arrow.arrays import innermost
from parmap.table.convert.decode import to_python
from parmap.table.features import arrow_type
from parmap.table.formatting import Format, with_hf_schema
from parmap.table.output import Output
from parmap.table.storage.stores import Rows
from parmap.transform.access import row_access
from parmap.transform.chunks import ColumnReader, InputChunk, InputColumns
from parmap.transform.collect import Collector
from parmap.transform.copies import exact_copy, output_copier
from parmap.transform.formatted import before_call, picked_columns, restored_frame, unchanged_columns
from parmap.transform.returned import batch_mask, kept_rows, truth_now, truths
from parmap.transform.rows import DictRow, LazyRow, dicts, views
from parmap.transform.spec import MapConfig, Spec

# A chunk's values should stay in the processor's cache from when they are read until they are written.
_CHUNK_BYTES = 1 << 19
_WIDE_CHUNK_BYTES = 1 << 24
_CHUNK_ROWS = 4096
# Decoded media is far larger than its Arrow form shows.
_MEDIA_CHUNK_ROWS = 16
_FIRST_CHUNK_ROWS = 16
_CONCURRENT_BATCH_ROWS = 64_000
_OBJECTS_FOR_A_ROW, _MOST_YOUNG_OBJECTS = 10, 10_000
# A column costs a chunk a fixed time. So the calls get this long for each, or a wide table would go row by row.
_COLUMN_SECONDS = 0.0005
# No format rounds these, and as Python's floats they would be stored as float64.
_NARROW = (pa.float16(), pa.float32())

RESIZES = "the function changes the number of rows"
"""Among the reasons of an incremental task's result."""

Prepared = tuple[Calls, Callable[[], Iterable[Output]]]
"""The calls to make, and what turns those that have just ended into outputs."""


class Shortcut(Protocol):
    """A faster way to the rows that the calls of an unbatched function would give."""

    reason: str
    """What a report says if it was taken."""

    def step(self, start: int, stop: int) -> Output | None:
        """Compute some of the rows from `start` on, or return None if the first of them needs a real call."""


class Mapper:
    """One worker's part in a map or filter. A mark is the first row of a call."""

    def __init__(
        self, config: MapConfig, source: ColumnReader, worker: Worker, *, is_watched: bool, saves: bool
    ) -> None:
        spec = self._spec = config.spec
        self._config, self._rank, self._mark = config, worker.rank, worker.mark
        self._collector = Collector(spec, source.features, merges=not config.format.is_table)
        inputs = self._inputs = InputColumns.of(source, () if spec.is_filter else self._collector.base)
        format = replace(config.format, columns=spec.input_columns, output_all_columns=False)
        self._whole_rows = spec.input_columns is None and format.is_plain
        # Columns that need no decoding go straight to the function as its arguments.
        self._direct = format.is_plain and not spec.batched and not inputs.media & {*(spec.input_columns or ())}
        access = row_access(spec.function) if self._whole_rows and not spec.batched else None
        # A plain dict cannot decode on demand, nor tell a value that was read from one that was assigned.
        needs_view = access is None or access.reads & (inputs.media | self._collector.revivable)
        # A filter that returns its row asks whether the whole row is empty.
        self._access = None if needs_view or (spec.is_filter and access and access.returns) else access
        adapt = None
        if not self._whole_rows and not self._direct:
            names = list(dict.fromkeys(spec.input_columns or _needed(spec, format, inputs)))
            adapt = partial(_FormattedCall, spec, format, names)
        self.caller = Caller(
            spec.function,
            worker,
            keywords=spec.fn_kwargs,
            setup=spec.setup,
            seed=spec.seed,
            on_error=config.on_error,
            timeout=config.timeout,
            policy=config.policy,
            saves=saves,
            may_draw=config.may_draw,
            adapt=adapt,
            watched=spec.roots(format) if is_watched else None,
        )
        self._pauses, at_once = overlaps(spec.function, spec.seed), config.policy.max_concurrency or 1
        self._chunk_rows = _CHUNK_ROWS if self.caller.is_async and not inputs.media else _FIRST_CHUNK_ROWS
        self._chunk_rows = max(self._chunk_rows, at_once if self._pauses else 1)
        self._chunk_batches = max(at_once, _CONCURRENT_BATCH_ROWS // config.batches.size) if self._pauses else 1
        self._width, self._resizes = len(inputs.names), False
        if spec.batched:
            # A batch's lists are then freed before the collector, which would visit each of their tokens, comes round.
            self.caller.spare_young_objects(min(_OBJECTS_FOR_A_ROW * config.batches.size, _MOST_YOUNG_OBJECTS))

    def step(self, task: Task, result: TaskResult, deadline: float, store: Callable[[Output], None]) -> Iterator[Calls]:
        """Do the next chunk of a task's rows, or its next batches. A task's `items`, if any, say which those are."""
        batched, start = self._spec.batched, result.stop
        stop = min(start + (self._chunk_batches if batched else self._chunk_rows), task.stop)
        numbers = (
            [number for number in range(start, stop) if number not in task.done] if task.done else range(start, stop)
        )
        units = numbers if task.items is None else [task.items[number - task.start] for number in numbers]
        if self._pauses and result.finished is None:
            result.finished = []
        if units:
            calls, collect = (self._batch_calls if batched else self._row_calls)(units, task, deadline)
            while True:
                yield calls
                for output in collect() if calls.outputs else ():
                    store(output)
                if self._resizes:
                    result.reasons = [RESIZES]
                if result.finished is not None:
                    result.finished += map(numbers.__getitem__, calls.offsets)
                if not calls.paused:
                    break
        result.stop = stop if self._pauses else start + len(calls.outputs)

    def _calls(
        self, marks: Sequence[int], arguments: list[Any], indices: Sequence[Any], task: Task, deadline: float
    ) -> Calls:
        arguments += [indices] if self._spec.with_indices else []
        arguments += [[self._rank] * len(marks)] if self._spec.with_rank else []
        describe = self._config.batches.describe
        return Calls(self.caller, marks, arguments, describe, task.skip, deadline, pauses=self._pauses)

    def _copier(self, chunks: Sequence[InputChunk], rows: Sequence[Any] | None) -> Callable[[Any], Any] | None:
        access = self._access
        if self._spec.is_filter:
            return exact_copy if self._spec.batched else truth_now
        if access is not None and not access.writes and not access.returns_other:
            return None
        has_part = self._whole_rows and (access is None or access.writes or access.returns)
        return output_copier(self._mark, chunks, rows if has_part else None)

    def _rows(self, chunk: InputChunk) -> list[Any]:
        inputs = self._inputs
        if self._access is not None:
            if not self._access.reads and not self._access.writes:
                return [{}] * len(chunk.rows)
            return dicts(chunk, [name for name in inputs.names if name in self._access.reads])
        if not self._spec.is_filter or not self._whole_rows:
            return views(LazyRow, chunk)
        if self._config.needs_exact_dicts and not inputs.media:
            return dicts(chunk, list(inputs.names))
        return views(DictRow, chunk)

    def _row_calls(self, units: Sequence[int], task: Task, deadline: float) -> Prepared:
        if (picked := self._config.batches.picked) is not None:
            units = (
                _listed(picked[units.start : units.stop])
                if isinstance(units, range)
                else [int(picked[it]) for it in units]
            )
        chunk = InputChunk(self._inputs, units)
        columns = self._spec.input_columns
        rows = None if columns is not None and self._direct else self._rows(chunk)
        arguments = [chunk[name] for name in columns or ()] if rows is None else [rows]
        deadline = max(deadline, perf_counter() + self._width * _COLUMN_SECONDS)

        def renew(offset: int) -> None:
            chunk.reset(offset)
            if rows is not None:
                rows[offset] = self._rows(chunk)[offset]

        calls = self._calls(units, arguments, units, task, deadline)
        calls.copy, calls.renew = self._copier([chunk], rows), renew
        return calls, partial(self._row_outputs, chunk, rows if self._whole_rows else None, calls)

    def _row_outputs(self, chunk: InputChunk, rows: list[Any] | None, calls: Calls) -> list[Output]:
        if self._spec.is_filter:
            mask = truths(calls.outputs, lambda index: f"row {chunk.rows[calls.offsets[index]]:,}")
            outputs = [_kept(chunk.rows, calls.offsets, mask)]
        else:
            offsets, answers = calls.succeeded()
            if chunk.shown:
                answers = list(map(partial(self._restored, chunk), offsets, answers))
            outputs = self._collect(chunk, offsets, rows, answers)
            if chunk.rows[calls.offsets[-1]] - chunk.rows[calls.offsets[0]] >= len(
                calls.outputs
            ) and self._collector.has_uneven_keys(outputs):
                # The rows in between may bring a key first, so each run of neighbours is stored by itself.
                outputs = []
                for _, run in groupby(range(len(offsets)), lambda index: chunk.rows[offsets[index]] - index):
                    indices = list(run)
                    part = slice(indices[0], indices[-1] + 1)
                    outputs += self._collect(chunk, offsets[part], rows, answers[part])
        self._resize(chunk, len(calls.outputs), outputs)
        return outputs

    def _collect(
        self, chunk: InputChunk, offsets: Sequence[int], rows: list[Any] | None, answers: list[Any]
    ) -> list[Output]:
        if rows is not None:
            rows = rows[offsets.start : offsets.stop] if isinstance(offsets, range) else [rows[at] for at in offsets]
        edited = chunk.edited if self._access is None else self._access.writes
        collect = self._collector.rows_by_shape if self._config.is_incremental else self._collector.rows
        return list(collect(chunk, offsets, rows, answers, edited=edited))

    def _resize(self, chunk: InputChunk, done: int, outputs: list[Output]) -> None:
        if self.caller.is_async:
            return
        written = sum(column.array.nbytes for output in outputs for column in output.columns.values())
        row_bytes = chunk.nbytes / len(chunk.rows) + written / done
        decodes = self._inputs.media and (not self._config.format.is_plain or self._inputs.media.intersection(chunk))
        most = _MEDIA_CHUNK_ROWS if decodes else _CHUNK_ROWS
        # Each column of a chunk has a fixed cost, which many columns must spread over enough rows.
        self._width = len(chunk) + max((len(output.columns) for output in outputs), default=0)
        budget = min(_CHUNK_BYTES * (1 + self._width // 4), _WIDE_CHUNK_BYTES)
        self._chunk_rows = max(1, min(most, self._chunk_rows * 8, int(budget / (row_bytes + 1))))

    def _batch_calls(self, units: Sequence[int], task: Task, deadline: float) -> Prepared:
        batches = self._config.batches
        chunks = [InputChunk(self._inputs, _listed(batches.rows_of(unit, unit + 1)), as_batch=True) for unit in units]
        given = [LazyRow(chunk, 0) for chunk in chunks]
        indices = [list(chunk.rows) for chunk in chunks] if self._spec.with_indices else []

        def renew(offset: int) -> None:
            chunks[offset] = InputChunk(self._inputs, chunks[offset].rows, as_batch=True)
            given[offset] = LazyRow(chunks[offset], 0)

        calls = self._calls([chunk.rows[0] for chunk in chunks], [given], indices, task, deadline)
        # A batch that runs alone is stored before the next call.
        calls.copy, calls.renew = self._copier(chunks, given) if len(chunks) > 1 else None, renew
        return calls, lambda: (
            self._batch_output(given[offset], answer) for offset, answer in zip(*calls.succeeded(), strict=True)
        )

    def _batch_output(self, batch: LazyRow, answer: Any) -> Output:
        chunk = batch._chunk
        where = self._config.batches.describe(chunk.rows[0])
        if self._spec.is_filter:
            return _kept(chunk.rows, range(len(chunk.rows)), batch_mask(answer, len(chunk.rows), where))
        answer = self._restored(chunk, 0, answer) if chunk.shown else answer
        output = self._collector.batch(chunk, batch if self._whole_rows else None, answer, where)
        self._resizes |= self._config.is_incremental and output.count != len(chunk.rows)
        return output

    def _restored(self, chunk: InputChunk, index: int, answer: Any) -> Any:
        """Undo what the format did to the columns that a call handed back unchanged."""
        before, features = chunk.shown[index], self._inputs.source.features
        if not isinstance(answer, Mapping):
            return restored_frame(answer, before, lambda name: with_hf_schema(chunk.table(index, [name]), features))
        is_table = self._config.format.is_table
        # A row's cell that holds the Series of a frame is a list, and so another value.
        if is_table and not self._spec.batched:
            return answer

        def stored(name: str) -> Any:
            values = to_python(chunk.table(index, [name]).column(0), features[name])
            return values if self._spec.batched else values[0]

        answer, unchanged = dict(answer), unchanged_columns(answer, before, stored)
        if self._spec.batched:
            answer |= picked_columns(answer, before, stored, unchanged)
        for name, old in unchanged.items():
            if name == old and name in self._collector.base and not is_table:
                del answer[name]
            elif name == old or not (old in self._inputs.media or innermost(arrow_type(features[old])) in _NARROW):
                answer[name] = stored(old)
        return answer


def _listed(rows: Rows) -> Sequence[int]:
    return rows if isinstance(rows, range) else rows.tolist()


def _kept(rows: Sequence[int], offsets: Sequence[int], mask: Any) -> Output:
    """Return a filter's output for the rows at some offsets."""
    first, last = rows[offsets[0]], rows[offsets[-1]]
    if last - first < len(offsets):
        return kept_rows(first, mask)
    kept = np.array([rows[offset] for offset in offsets], dtype=np.int64)[mask]
    return Output(first, last + 1, len(kept), rows=kept)


@dataclass(frozen=True)
class _FormattedCall:
    """Formats or decodes inside the call, so that a bad file is blamed on its row, and can be skipped."""

    spec: Spec
    format: Format
    names: list[str]
    function: Callable[..., Any]

    def __call__(self, view: LazyRow, *others: Any) -> Any:
        spec, chunk = self.spec, view._chunk
        given: Any = view
        if not self.format.is_plain:
            if (table := chunk.to_format) is None:
                table = chunk.to_format = pa.Table.from_arrays([chunk.arrow(name) for name in self.names], self.names)
            if spec.batched:
                given = self.format.batch(table, chunk.inputs.source.features)
            else:
                given = self.format.row(table.slice(view._index, 1), chunk.inputs.source.features)
            if not spec.is_filter and (before := before_call(self.format, given)) is not None:
                chunk.shown[view._index] = before
        arguments = [given] if spec.input_columns is None else [given[name] for name in spec.input_columns]
        return self.function(*arguments, *others)


def _needed(spec: Spec, format: Format, inputs: InputColumns) -> list[str]:
    """Return the columns that must be formatted, and so fetched and converted, for a function that gets whole rows."""
    access = row_access(spec.function) if format.type in ("numpy", "torch") else None
    read = [] if access is None or access.returns else [name for name in inputs.names if name in access.reads]
    return read or list(inputs.names)
