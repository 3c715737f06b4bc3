"""A map or filter as a job for the scheduler."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from time import monotonic, thread_time
from typing import Any

import pyarrow as pa

from parmap.cache.records import Commit
from parmap.cache.segments import Destination, HeldSegment, SpanWriter
from parmap.cache.unifying import Typing
from parmap.dataset.compute.work import Producer, Work
from parmap.execution import Task, Worker
from parmap.execution.interface.job import Stopped
from parmap.execution.worker.calls import MAX_CONCURRENT_CALLS, is_async
from parmap.files.scratch import Scratch
from parmap.introspect import function_name
from parmap.shortcuts.formula import Sweep
from parmap.table.arrow.mapped import pickling_for_workers, read_ipc, write_ipc
from parmap.table.features import Features
from parmap.table.output import Output
from parmap.table.table import Table
from parmap.transform.plan import Plan
from parmap.transform.runner import Runner
from parmap.transform.strip import Source

_MAX_ROWS = 1 << 20
_MANY_COLUMNS = 64
# Workers take about half of this to start, touch the input and end, so they cannot win it back on a shorter job.
_HEAD_START_SECONDS = 0.1
# Before this, a strip's fixed cost hides that of its rows.
_JUDGING_SECONDS = 0.004


class MapWork(Work):
    def __init__(self, table: Table, plan: Plan) -> None:
        self.table, self.plan = table, plan
        self.name, self.operation = function_name(plan.spec.function), plan.spec.operation
        self.max_units = max(1, _MAX_ROWS // plan.batches.size)
        if is_async(plan.spec.function) and plan.spec.seed is None:
            self.min_units = min(MAX_CONCURRENT_CALLS, self.max_units)

    def roots(self) -> Mapping[str, object]:
        return self.plan.roots()

    def locate(self, task: Task, mark: int) -> str:
        return self.plan.batches.describe(mark)

    def span(self, task: Task) -> str:
        rows = self.plan.batches.rows_of(task.start, task.stop)
        return f"row {rows[0]:,}" if len(rows) == 1 else f"rows {rows[0]:,} to {rows[-1]:,}"

    def units(self) -> int:
        return len(self.plan.batches)

    def amount(self, start: int, stop: int) -> int:
        return len(self.plan.batches.rows_of(start, stop))

    def least_units(self, commit: Commit) -> int:
        # With many columns one row takes as long as a thousand, so its cost says nothing of how large a task can be.
        columns = max([len(self.table.features), *(len(span.type_stats) for span in commit.spans)])
        is_wide = columns >= _MANY_COLUMNS and not self.plan.spec.batched
        return max(self.min_units, columns if is_wide else 1)

    def typing(self) -> Typing:
        spec, features = self.plan.spec, self.table.features
        return Typing(spec.features, spec.previous(features), spec.on_mixed_types, input_order=tuple(features))

    def base(self, *, returned: bool) -> Table:
        removed = set(self.plan.spec.remove_columns if returned else ())
        return self.table.project(name for name in self.table.features if name not in removed)

    def paths(self) -> list[str]:
        files = [file.path for file in self.table.mapped_files if file.is_current()]
        return [*(super().paths() or [str(self._scratch.path)]), *files]

    @cached_property
    def _scratch(self) -> Scratch:
        """Stands for the temporary files in which large columns leave memory, where the result has no folder."""
        return Scratch()

    def answer(self, question: tuple[str, range]) -> bytes:
        name, rows = question
        return bytes(write_ipc(pa.Table.from_arrays([self.table.read(name, rows)], [name])))

    def head_start(self, start: int, stop: int) -> Commit | None:
        """A formula cannot crash, hang or tell which process it is in, so a short job needs no worker."""
        if (sweep := Sweep.of(self.plan, self.table)) is None:
            return None
        # Rates go by CPU time, since workers would wait for a busy machine too.
        deadline, began = monotonic() + 2 * _HEAD_START_SECONDS, thread_time()
        reached, before, goes_on = start, began, True
        writer = SpanWriter(Destination(None), HeldSegment())
        while goes_on and reached < stop and (output := sweep.step(reached, stop)) is not None:
            room, now = writer.add(output), thread_time()
            left = (now - before) * (stop - output.stop) / (output.stop - reached)
            reached, before = output.stop, now
            is_short = now - began < _JUDGING_SECONDS or left < _HEAD_START_SECONDS
            goes_on = room and is_short and monotonic() < deadline
        return Commit(start, reached, writer.commit(), from_afar=True) if reached > start else None

    def producer(self, worker: Worker) -> Producer:
        source: Source = self.table if worker.shares_disk else _Afar(self.table.features, worker)
        return _Mapper(Runner(self.plan, source, worker))

    def __getstate__(self) -> dict[str, Any]:
        with pickling_for_workers():
            return super().__getstate__() | {"table": pickle.dumps(self.table, pickle.HIGHEST_PROTOCOL)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, table=pickle.loads(state["table"]))


@dataclass
class _Afar:
    """The input as a worker without the parent's disk sees it: only the columns that it touches travel."""

    features: Features
    worker: Worker

    def read(self, name: str, rows: range) -> Any:
        return read_ipc(self.worker.ask((name, rows))).column(0)


@dataclass
class _Mapper:
    runner: Runner

    def run(self, task: Task, emit: Callable[[Output], bool]) -> Commit | Stopped:
        outcome = self.runner.run(task, emit)
        if outcome.error is not None and outcome.reached == task.start:
            raise outcome.error
        commit = Commit(task.start, outcome.reached, [], outcome.failures, outcome.state)
        return commit if outcome.error is None else Stopped(commit, outcome.error)

    def close(self) -> None:
        self.runner.close()
