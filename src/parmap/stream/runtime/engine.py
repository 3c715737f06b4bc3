"""What one iteration owns: its workers or its kernels, and what it has to tell the user."""

from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from time import perf_counter
from typing import Any, TypeVar

from parmap.alerts import warn
from parmap.execution import Future, Report, RowError, RunOptions, Scheduler, Task, Worker
from parmap.execution.interface.shortcut import ShortcutError, ShortcutSession
from parmap.execution.worker.pacing import Pacing
from parmap.introspect import state_warning
from parmap.stream.core.cursor import MOST_ROWS, TASK_SECONDS, Pause, resume
from parmap.stream.core.operation import Kernel, Operation, OperationResult, run_in_turn
from parmap.stream.core.plan import Engine, Step, walk
from parmap.stream.core.reader import BlockReader, LocalBlock, OpenBlock
from parmap.stream.core.rows import Row, Rows
from parmap.stream.runtime.job import ProcessRequest, ProcessResult, ReadRequest, ReadResult, StreamJob, named_roots
from parmap.stream.runtime.stage import Apply
from parmap.stream.sources.step import SourceStep
from parmap.stream.steps.function import FunctionKernel, FunctionOperation
from parmap.stream.steps.map import Map
from parmap.stream.steps.stride_shard import unequal_ranks
from parmap.stream.steps.take import Take

try:
    from parmap.shortcuts import find_call_shortcut
except ModuleNotFoundError as _error:
    if _error.name != "parmap.shortcuts":
        raise
    find_call_shortcut = lambda *_: None  # noqa: E731

T = TypeVar("T")

_FIRST_READ = 16


@dataclass
class IterationLog:
    """The part of an iteration's report that outlives it."""

    report: Callable[[], Report] = Report
    errors: list[RowError] = field(default_factory=list)
    shortcut_reasons: Callable[[], list[str]] = list
    pacings: list[Pacing] = field(default_factory=list)
    """Those of the functions that run in this process."""

    def whole_report(self) -> Report:
        report = self.report()
        report = replace(report, call_retries=report.call_retries + sum(pacing.repeats for pacing in self.pacings))
        return replace(report, reasons=[*report.reasons, *self.shortcut_reasons()], errors=list(self.errors))


class PlanEngine(Engine):
    """All stages share one set of workers, which starts at the first task."""

    def __init__(self, plan: Step, options: RunOptions, epoch: int, log: IterationLog) -> None:
        self.num_workers = options.workers()
        self._plan, self._options, self._epoch, self._log = plan, options, epoch, log
        self._exits = ExitStack()
        self._scheduler: Scheduler | None = None
        self._numbers: dict[object, int] = {}
        self._kernels: dict[Operation, Kernel] = {}
        self._handles = count()
        self._abandoned: list[list[int]] = [[] for _ in range(self.num_workers)]
        self._warned: set[str] = set()
        self._operations = list(dict.fromkeys(step.operation for step in walk(plan) if isinstance(step, Apply)))
        roots = named_roots(self._operations)
        self._shortcut = find_call_shortcut(roots, None, self._share) if options.allows_shortcuts() else None
        self._session: ShortcutSession | None = None
        self._workers_state: str | None = None
        self._workers_reasons: dict[str, None] = {}
        if self._shortcut is not None:
            summary, session, of_workers = self._shortcut.summary, self._shortcut.open(), self._workers_reasons
            self._session, own = session, session.reasons
            self._exits.callback(session.close)
            log.shortcut_reasons = lambda: summary([*own, *of_workers])

    def _share(self) -> float:
        """Estimate the bytes that each worker will get. Without workers, nothing needs to be built ahead."""
        steps = list(walk(self._plan))
        if not self.num_workers or any(isinstance(step, Take) for step in steps):
            return 0
        return sum(step.reader.size() for step in steps if isinstance(step, SourceStep)) / self.num_workers

    def __enter__(self) -> "PlanEngine":
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._scheduler is not None:
            report = self._scheduler.report()
            self._log.report = lambda: report
        self._exits.__exit__(*exception)

    def run(self, pull: Coroutine[Any, Any, T]) -> T:
        """Return the result of a pull from the last step. This is the one place where a stream waits for workers."""
        while isinstance(result := resume(pull), Pause):
            self.poll(block=result is Pause.FOR_WORKERS)
        return result

    def give_up_shortcut(self, error: ShortcutError) -> None:
        assert self._shortcut is not None
        consequence = (
            "The stream goes on without it after the last row that it handed out. Those before cannot be taken back: "
            "to be sure of them, start over with shortcuts=False."
        )
        reason = self._shortcut.give_up(error, consequence, self._workers_state)
        self._log.shortcut_reasons = lambda: [reason]

    def each(self, operations: Sequence[Operation], rows: Iterable[Row], positions: range) -> Iterable[Row]:
        for operation in operations:
            rows = self._kernel(operation).each(rows, positions)
        return rows if self._session is None else _each_inside(self._session, iter(rows))

    def _kernel(self, operation: Operation) -> Kernel:
        if operation not in self._kernels:
            worker = Worker()
            worker.retries = self._options.retries
            kernel = self._kernels[operation] = operation.bind(worker, self._epoch, None)
            self._exits.callback(kernel.close)
            if isinstance(kernel, FunctionKernel) and kernel.caller.pacing is not None:
                self._log.pacings.append(kernel.caller.pacing)
        return self._kernels[operation]

    def _workers(self) -> Scheduler:
        if self._scheduler is None:
            steps, operations = walk(self._plan), self._operations
            every_reader = list(dict.fromkeys(step.reader for step in steps if isinstance(step, SourceStep)))
            # Counting the blocks finds them, which the workers then need not do.
            readers = [reader for reader in every_reader if reader.runs_on_workers and reader.num_blocks]
            self._numbers = {part: index for parts in (operations, readers) for index, part in enumerate(parts)}
            paths = [path for reader in every_reader for path in reader.paths()]
            skips = any(isinstance(operation, FunctionOperation) and operation.skips_errors for operation in operations)
            options = replace(self._options, on_error="skip" if skips else "raise")
            job = StreamJob(operations, readers, paths, self._epoch, options.timeout)
            job.call_shortcut = self._shortcut
            self._scheduler = self._exits.enter_context(Scheduler(job, options))
            self._scheduler.prefetches = True
            self._log.report = self._scheduler.report
        return self._scheduler

    def submit(self, operations: Sequence[Operation], rows: Rows, positions: range) -> Future:
        scheduler = self._workers()
        request = ProcessRequest(tuple(self._numbers[operation] for operation in operations), rows, positions)
        return scheduler.submit(Task(0, 1, [request]))

    def poll(self, *, block: bool = False) -> None:
        if self._scheduler is not None:
            self._scheduler.wait(block=block)
            self._scheduler.dispatch()

    def cancel(self, future: Future | None) -> None:
        if self._scheduler is not None:
            self._scheduler.cancel(future)

    def outcome(
        self, operations: Sequence[Operation], rows: Rows, positions: range, future: Future | None
    ) -> tuple[OperationResult, float]:
        if future is None:
            kernels, began = [self._kernel(operation) for operation in operations], perf_counter()
            with self._session or nullcontext():
                outcome = run_in_turn(operations, kernels, rows, positions, {}, began + TASK_SECONDS)
            seconds = perf_counter() - began
        else:
            processed: ProcessResult = future.result().outputs
            outcome, seconds = processed.outcome, processed.seconds
            outcome.error = processed.failure.rebuild() if processed.failure else None
            self._workers_reasons.update(dict.fromkeys(future.result().reasons))
            state = self._workers_state = future.result().state or self._workers_state
            if state and not self._options.is_one_sequence() and (warning := state_warning(state)):
                self._warn("state", warning)
        for index, message in outcome.skipped:
            self._log.errors.append(RowError(index, message))
            self._warn(
                "skipped",
                f'on_error="skip" dropped what failed at row {index:,} ({message}). '
                "The stream's report.errors lists this and any later failures.",
            )
        return outcome, seconds

    def counts_may_differ(self, operation: Operation) -> None:
        if isinstance(operation, Map) and not operation.drops_rows:
            self._warn("nodes", unequal_ranks(operation.describe()))

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message, RuntimeWarning)

    def open_block(self, reader: BlockReader, block: int, start: int, epoch: int) -> OpenBlock:
        # A block stays open in the worker that reads it, so each request must reach that one.
        if not (self.num_workers and reader.runs_on_workers and self._options.trait("is_addressable")):
            return LocalBlock(reader, block, start, epoch)
        scheduler, handle = self._workers(), next(self._handles)
        request = ReadRequest(
            handle, self._numbers[reader], block, start, epoch, _FIRST_READ, reader.needs_disk(block), ()
        )
        rank = handle % self.num_workers
        return _WorkerBlock(scheduler, rank, self._abandoned[rank], reader, request)


def _each_inside(session: ShortcutSession, rows: Iterator[Row]) -> Iterator[Row]:
    """Make each row inside the session, which the body of the user's loop must stay out of."""
    while True:
        with session:
            row = next(rows, None)
        if row is None:
            return
        yield row


class _WorkerBlock(OpenBlock):
    """A block that is open in one worker, which reads one request ahead.

    `abandoned` lists the blocks that this worker still has open and should close. The next request takes it along.
    """

    def __init__(
        self, scheduler: Scheduler, rank: int, abandoned: list[int], reader: BlockReader, request: ReadRequest
    ) -> None:
        self._scheduler, self._rank, self._abandoned = scheduler, rank, abandoned
        self._reader, self._request = reader, request
        self._chunks: deque[Any] = deque()
        self._local: LocalBlock | None = None
        self._error: BaseException | None = None
        self._future: Future | None = self._ask()

    def _ask(self) -> Future:
        abandoned = tuple(self._abandoned)
        self._abandoned.clear()
        return self._scheduler.submit(Task(0, 1, [self._request._replace(abandoned=abandoned)]), self._rank)

    async def pull(self, want: int) -> Any:
        while not self._chunks and self._future is not None:
            while not self._future.done():
                await Pause.FOR_WORKERS
            future, self._future, request = self._future, None, self._request
            result: ReadResult | None = future.result().outputs
            if result is None:
                self._local = LocalBlock(self._reader, request.block, request.start, request.epoch)
                break
            self._chunks.extend(result.chunks)
            self._error = result.failure.rebuild() if result.failure else None
            if not result.is_last:
                start = request.start + sum(map(len, result.chunks))
                self._request = request._replace(start=start, want=min(2 * request.want, MOST_ROWS))
                self._future = self._ask()
        if self._chunks:
            return self._chunks.popleft()
        if self._error is not None:
            raise self._error
        return self._local and self._local.next(want)

    def close(self) -> None:
        if self._future is not None:
            self._scheduler.cancel(self._future)
            self._abandoned.append(self._request.handle)
            self._future = None
        if self._local is not None:
            self._local.close()
