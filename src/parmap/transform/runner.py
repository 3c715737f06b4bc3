"""Runs a map or a filter over a range of a table, a small strip at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any

import pyarrow as pa

from parmap.execution import Task, Worker
from parmap.execution.worker.calls import Caller, Calls
from parmap.introspect import StateWatch
from parmap.shortcuts.formula import Sweep
from parmap.table.formatting import Format
from parmap.table.output import Output
from parmap.transform.access import row_access
from parmap.transform.collect import Collector
from parmap.transform.copies import copied
from parmap.transform.plan import Plan
from parmap.transform.returned import batch_mask, kept_rows, truths
from parmap.transform.reuse import Copier, output_copier, settled_answer
from parmap.transform.rows import DictRow, LazyRow, dicts, views
from parmap.transform.spec import Spec
from parmap.transform.strip import Layout, Source, Strip

# A strip's values should stay in the processor's cache from when they are read until they are written.
_STRIP_BYTES = 1 << 19
_WIDE_STRIP_BYTES = 1 << 24
_STRIP_ROWS = 4096
# Decoded media is far larger than its Arrow form shows.
_MEDIA_STRIP_ROWS = 16
_FIRST_STRIP_ROWS = 16
_CONCURRENT_BATCH_ROWS = 64_000
# A column costs a strip a fixed time. So the calls get this long for each, or a wide table would go row by row.
_COLUMN_SECONDS = 0.0005


@dataclass
class Outcome:
    """How a task went."""

    reached: int
    failures: list[tuple[int, str]] = field(default_factory=list)
    """The row and cause of each skipped call."""
    error: BaseException | None = None
    """What the call at `reached` raised."""
    state: str | None = None
    """The path of a container that the function has changed."""


class Runner:
    """One worker's part in a map or filter. A mark is the first row of a call."""

    def __init__(self, plan: Plan, source: Source, worker: Worker) -> None:
        spec = self._spec = plan.spec
        self._plan, self._rank, self._mark = plan, worker.rank, worker.mark
        self._collector = Collector(spec, source.features, merges=not plan.format.is_table)
        layout = self._layout = Layout.of(source, () if spec.is_filter else self._collector.base)
        self._formatted = list(dict.fromkeys(spec.input_columns or _needed(spec, plan.format, layout)))
        self._format = replace(plan.format, columns=spec.input_columns, output_all_columns=False)
        self._whole_rows = spec.input_columns is None and self._format.is_plain
        # Columns that need no decoding go straight to the function as its arguments.
        self._direct = self._format.is_plain and not spec.batched and not layout.media & {*(spec.input_columns or ())}
        access = row_access(spec.function) if self._whole_rows and not spec.batched else None
        # A filter that returns its row asks whether the whole row is empty.
        unfit = access is None or access.reads & layout.media or (spec.is_filter and access.returns)
        self._access = None if unfit else access
        self._caller = Caller(
            spec.function,
            worker,
            keywords=spec.fn_kwargs,
            setup=spec.setup,
            seed=spec.seed,
            on_error=plan.on_error,
            timeout=plan.timeout,
            adapt=None if self._whole_rows or self._direct else lambda function: partial(self._call, function),
        )
        self._strip_rows = _STRIP_ROWS if self._caller.is_async and not layout.media else _FIRST_STRIP_ROWS
        self._outcome, self._width = Outcome(0), len(layout.names)
        # After setup, which may fill a captured container once and for all.
        self._watch = StateWatch(plan.roots() | {"setup": self._caller.prepared})
        self._state: str | None = None
        self._sweep = Sweep.of(plan, source)

    def run(self, task: Task, emit: Callable[[Output], bool]) -> Outcome:
        """Run as much of a task as its budget allows. `emit` tells if it has room left."""
        outcome = self._outcome = Outcome(task.start)
        deadline = perf_counter() + task.budget
        step = self._run_batches if self._spec.batched else self._run_rows
        reached, room = task.start, True
        while reached < task.stop and room and (reached == task.start or perf_counter() < deadline):
            done, outputs = step(reached, task, deadline)
            for output in outputs:
                room = emit(output)
            reached += done
            if outcome.error is not None:
                break
        self._state = self._state or self._watch.changed()
        outcome.reached, outcome.state = reached, self._state
        outcome.failures.sort()
        return outcome

    def close(self) -> None:
        self._caller.close()
        # It refers back to this runner, and a cycle would keep the input's files until the next collection.
        del self._caller

    def _call(self, function: Callable[..., Any], view: LazyRow, *others: Any) -> Any:
        """Format or decode inside the call, so that a bad file is blamed on its row, and can be skipped."""
        given: Any = view
        columns = self._spec.input_columns
        if not self._format.is_plain:
            names, features = self._formatted, self._layout.source.features
            table = pa.Table.from_arrays([view._strip.arrow(name) for name in names], names)
            if self._spec.batched:
                given = self._format.batch(table, features)
            else:
                given = self._format.row(table.slice(view._index, 1), features)
        return function(*([given] if columns is None else [given[name] for name in columns]), *others)

    def _calls(
        self,
        marks: Sequence[int],
        inputs: list[Any],
        indices: Sequence[Any],
        task: Task,
        deadline: float,
        copier: Copier | None,
    ) -> Calls:
        inputs += [indices] if self._spec.with_indices else []
        inputs += [[self._rank] * len(marks)] if self._spec.with_rank else []
        describe = self._plan.batches.describe
        calls = self._caller.run(
            marks, inputs, describe=describe, skip=task.skip, deadline=deadline, then=copier, holds_error=True
        )
        calls.failures = {offset: text for offset, text in calls.failures.items() if offset < len(calls.outputs)}
        self._outcome.failures += [(marks[offset], message) for offset, message in calls.failures.items()]
        self._outcome.error = calls.error
        return calls

    def _copier(self, strips: Sequence[Strip], rows: Sequence[Any] | None) -> Copier | None:
        access = self._access
        if self._spec.is_filter:
            return partial(copied, keep_types=True) if self._spec.batched else settled_answer
        if access is not None and not access.writes and not access.returns_other:
            return None
        has_part = self._whole_rows and (access is None or access.writes or access.returns)
        return output_copier(self._mark, strips, rows if has_part else None)

    def _rows(self, strip: Strip) -> list[Any]:
        layout = self._layout
        if self._access is not None:
            if not self._access.reads and not self._access.writes:
                return [{}] * len(strip.rows)
            return dicts(strip, [name for name in layout.names if name in self._access.reads])
        if not self._spec.is_filter or not self._whole_rows:
            return views(LazyRow, strip)
        if self._plan.needs_exact_dicts and not layout.media:
            return dicts(strip, list(layout.names))
        return views(DictRow, strip)

    def _run_rows(self, start: int, task: Task, deadline: float) -> tuple[int, list[Output]]:
        if self._sweep is not None and not task.skip and (output := self._sweep.step(start, task.stop)) is not None:
            return output.stop - start, [output]
        strip = Strip(self._layout, range(start, min(start + self._strip_rows, task.stop)))
        columns = self._spec.input_columns
        rows = None if columns is not None and self._direct else self._rows(strip)
        inputs = [strip[name] for name in columns or ()] if rows is None else [rows]
        deadline = max(deadline, perf_counter() + self._width * _COLUMN_SECONDS)
        calls = self._calls(strip.rows, inputs, strip.rows, task, deadline, self._copier([strip], rows))
        done, answers = len(calls.outputs), calls.outputs
        if not done:
            return 0, []
        if self._spec.is_filter:
            outputs = [kept_rows(start, truths(answers, lambda offset: f"row {start + offset:,}"))]
        else:
            offsets: Sequence[int] = range(done)
            rows = rows[:done] if rows is not None and self._whole_rows else None
            if calls.failures:
                offsets = [offset for offset in offsets if offset not in calls.failures]
                answers, rows = [answers[i] for i in offsets], rows and [rows[i] for i in offsets]
            edited = strip.edited if self._access is None else self._access.writes
            outputs = list(self._collector.rows(strip, offsets, rows, answers, edited=edited))
        self._resize(strip, done, outputs)
        return done, outputs

    def _resize(self, strip: Strip, done: int, outputs: list[Output]) -> None:
        if self._caller.is_async:
            return
        written = sum(piece.array.nbytes for output in outputs for piece in output.columns.values())
        row_bytes = strip.nbytes / len(strip.rows) + written / done
        decodes = self._layout.media and (not self._format.is_plain or self._layout.media.intersection(strip))
        most = _MEDIA_STRIP_ROWS if decodes else _STRIP_ROWS
        # Each column of a strip has a fixed cost, which many columns must spread over enough rows.
        self._width = len(strip) + max((len(output.columns) for output in outputs), default=0)
        budget = min(_STRIP_BYTES * (1 + self._width // 4), _WIDE_STRIP_BYTES)
        self._strip_rows = max(1, min(most, self._strip_rows * 8, int(budget / (row_bytes + 1))))

    def _run_batches(self, start: int, task: Task, deadline: float) -> tuple[int, Iterator[Output]]:
        batches = self._plan.batches
        together = max(1, _CONCURRENT_BATCH_ROWS // batches.size) if self._caller.is_async else 1
        units = range(start, min(start + together, task.stop))
        strips = [Strip(self._layout, batches.rows_of(unit, unit + 1), as_batch=True) for unit in units]
        given = [LazyRow(strip, 0) for strip in strips]
        indices = [list(strip.rows) for strip in strips] if self._spec.with_indices else []
        # A batch that runs alone is stored before the next call.
        copier = self._copier(strips, given) if len(strips) > 1 else None
        calls = self._calls([strip.rows.start for strip in strips], [given], indices, task, deadline, copier)
        answered = (
            pair for index, pair in enumerate(zip(given, calls.outputs, strict=False)) if index not in calls.failures
        )
        return len(calls.outputs), (self._batch_output(batch, answer) for batch, answer in answered)

    def _batch_output(self, batch: LazyRow, answer: Any) -> Output:
        strip = batch._strip
        where = self._plan.batches.describe(strip.rows.start)
        if self._spec.is_filter:
            return kept_rows(strip.rows.start, batch_mask(answer, len(strip.rows), where))
        return self._collector.batch(strip, batch if self._whole_rows else None, answer, where)


def _needed(spec: Spec, format: Format, layout: Layout) -> list[str]:
    """Return the columns that must be formatted, and so fetched and converted, for a function that gets whole rows."""
    access = row_access(spec.function) if format.type in ("numpy", "torch") else None
    read = [] if access is None or access.returns else [name for name in layout.names if name in access.reads]
    return read or list(layout.names)
