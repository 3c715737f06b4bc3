"""The one scheduler. It owns all policy, so that every backend keeps every promise.

    Run or Queue --assign--> Scheduler --send--> WorkerPool --> Executor --> workers
         ^                    |  |       <--news--
         +------ Ledger <-----+  +--> Faults: deaths, timeouts, stalls
          results, failures, work given back

`Run` and `Queue` choose which work goes to which worker. The scheduler has no thread: it works while they ask it to
listen, and workers run ahead by the tasks they hold.
"""

import time
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parmap.alerts import warn
from parmap.errors import SerializationError
from parmap.execution.interface.job import Job, Stopped
from parmap.execution.interface.report import Report
from parmap.execution.options import RunOptions
from parmap.execution.protocol import messages
from parmap.execution.protocol.failures import Failure
from parmap.execution.scheduler.faults import Faults
from parmap.execution.scheduler.planning import RunPlan
from parmap.execution.scheduler.task_queue import Ledger, Piece
from parmap.execution.scheduler.task_sizer import TaskSizer
from parmap.execution.scheduler.worker_pool import Assignment, InProcessPool, WorkerHandle, WorkerPool

_TICK_SECONDS = 0.25
# How long the first task waits for its worker after another is ready, at least.
_LATE_SECONDS = 2.0


class Scheduler:
    """The workers of one job, and the tasks that they hold. What comes of each task goes to the ledger."""

    def __init__(self, job: Job, options: RunOptions, plan: RunPlan, ledger: Ledger, pacer: TaskSizer) -> None:
        self._job = job
        self._workers = plan.workers
        self._ledger = ledger
        self._pacer = pacer
        self._pool = (WorkerPool if plan.workers else InProcessPool)(job, options, plan)
        self._faults = Faults(job, options, self._pool, ledger)
        self.hands = self._pool.workers.values()
        self.vacant = deque(range(max(plan.workers, 1)))
        """The ranks that have no worker."""
        self.hired: set[int] = set()
        """The ranks that have had one."""
        self.hungry: tuple[dict[WorkerHandle, None], dict[WorkerHandle, None]] = ({}, {})
        """Ready workers by the tasks that they hold, so that handing out a task costs the same with 2 or 1,000."""
        self.closed = False
        self._serial = 0
        self._began = self._next_watch = time.monotonic()
        self._late_at: float | None = None
        self._make_room_at = self._began + _LATE_SECONDS
        self._usual: float | None = None
        # For a run that is dropped, or still open at exit. Later, as modules are torn down, no cleaning up could work.
        self._abandon = weakref.finalize(self, self._pool.close, at_once=True)
        if plan.warning:
            warn(plan.warning, RuntimeWarning)

    def hire(self, firsts: Mapping[int, Piece | None]) -> None:
        """Fill these vacant ranks. A piece is kept as that worker's first task, unless the worker is late."""
        self._pool.check_hazards()
        for rank, first in firsts.items():
            self.vacant.remove(rank)
            self.hired.add(rank)
            worker = self._pool.start_worker(rank)
            if worker.ready and first is not None:
                self.assign(worker, first)
            else:
                worker.reserved = first

    def listen(self, *, block: bool) -> float:
        """Take in the workers' news, and return the seconds that it took. `block` waits a moment for some."""
        if not self.hands:
            return 0.0
        began = time.monotonic()
        for worker, news in self._pool.wait(min(self._faults.interval, _TICK_SECONDS) if block else 0):
            if worker.pending < 0:
                self._lost(worker, self._faults.died(worker, news))
            else:
                self._receive(worker, news)
        now = time.monotonic()
        if self._workers and now >= self._next_watch:
            self._watch(now)
        return now - began

    def is_late(self, worker: WorkerHandle) -> bool:
        """Tell whether a worker has been starting for so long that others should do its share."""
        return not worker.ready and time.monotonic() > worker.quiet_since + _LATE_SECONDS

    def report(self) -> Report:
        pool, plan = self._pool, self._pool.plan
        workers = min(self._workers, len(self.hired)) if self.closed else self._workers
        return Report(
            plan.backend, plan.start_method, pool.serializer, workers, pool.reasons, retries=self._faults.retries
        )

    def close(self, cause: type[BaseException] | None = None) -> None:
        """End the workers: at once if the cause is Ctrl-C, else after they have closed the job."""
        self.closed = True
        if self._abandon.detach():
            self._pool.close(at_once=cause is not None and issubclass(cause, KeyboardInterrupt))

    def assign(self, worker: WorkerHandle, piece: Piece) -> None:
        """Send a piece to one of the `hungry` workers."""
        task = piece.task(self._pacer.budget(piece.units))
        self._serial += 1
        body = self._serial, task.start, task.stop, task.items, task.skip, task.budget
        try:
            size = self._pool.send(worker, messages.RUN, body)
        except Exception as cause:
            if task.items is None:
                raise
            self._unsendable(piece, cause)
        else:
            worker.assigned.append(Assignment(self._serial, piece, size))
        self._file(worker)

    def _unsendable(self, piece: Piece, cause: Exception) -> None:
        if piece.units > 1:
            middle = (piece.start + piece.stop) // 2
            self._ledger.give_back(replace(piece, stop=middle))
            self._ledger.give_back(replace(piece, start=middle))
            return
        error = SerializationError(f"{self._job.span(piece.task())} cannot be sent to a worker: {cause}")
        error.__cause__ = cause
        self._ledger.fail(piece, error)

    def _file(self, worker: WorkerHandle) -> None:
        """Put a worker among those that want a task, or take it out."""
        for hands in self.hungry:
            hands.pop(worker, None)
        # A worker that asks questions must find the answer next in its queue, and not another task.
        depth = 2 if self._workers and worker.shares_disk else 1
        if worker.slot in self._pool.workers and len(worker.assigned) < depth:
            self.hungry[len(worker.assigned)][worker] = None

    def _receive(self, worker: WorkerHandle, reply: Any) -> None:
        try:
            kind, body, size = self._pool.decode(reply)
        except Exception as cause:
            if not worker.assigned:
                raise
            piece = worker.assigned.popleft().piece
            error = SerializationError(f"a result for {self._job.span(piece.task())} cannot be unpickled: {cause!r}")
            error.__cause__ = cause
            self._ledger.fail(piece, error)
            self._file(worker)
            return
        if kind == messages.DONE:
            self._done(worker, size, *body)
        elif kind == messages.READY:
            self._welcome(worker, shares_disk=body)
        elif kind == messages.QUESTION:
            self._pool.send(worker, messages.ANSWER, self._job.answer(body))
        elif kind == messages.UNLOADABLE:
            self._pool.reload(worker, body.rebuild())
        elif worker.assigned:
            self._ledger.fail(worker.assigned.popleft().piece, body.rebuild())
            self._file(worker)
        else:
            raise body.rebuild()

    def _done(self, worker: WorkerHandle, size: int, reached: int, result: Any, seconds: float) -> None:
        assignment = worker.assigned.popleft()
        piece = assignment.piece
        if isinstance(result, Stopped):
            error, result = result.error, result.result
            self._ledger.fail(replace(piece, start=reached), error.rebuild() if isinstance(error, Failure) else error)
        self._ledger.complete(piece, reached, result)
        units = reached - piece.start
        self._pacer.record(units, seconds, size + assignment.size * units // piece.units)
        self._usual = seconds / units if self._usual is None else 0.9 * self._usual + 0.1 * seconds / units
        self._faults.started(worker)
        self._file(worker)

    def _welcome(self, worker: WorkerHandle, *, shares_disk: bool) -> None:
        worker.ready, worker.shares_disk = True, shares_disk
        if self._late_at is None:
            self._late_at = worker.quiet_since + max(_LATE_SECONDS, worker.quiet_since - self._began)
            if doubt := self._pool.doubt():
                warn(doubt, RuntimeWarning)
        piece, worker.reserved = worker.reserved, None
        if piece is None:
            self._file(worker)
        else:
            self.assign(worker, piece)

    def _watch(self, now: float) -> None:
        interval = self._faults.interval
        self._next_watch = now + min(interval, _TICK_SECONDS) / 2
        if now > self._make_room_at:
            self._make_room_at = now + _LATE_SECONDS
            self._pool.make_room()
        for worker in list(self.hands):
            if worker.reserved is not None and self._late_at is not None and now > self._late_at:
                self._ledger.give_back(worker.reserved)
                worker.reserved = None
            if worker.pending and now - max(worker.quiet_since, worker.checked_at) >= interval:
                hopeless = self._faults.check(worker, now, self._usual)
                if worker.slot not in self._pool.workers:
                    self._lost(worker, hopeless)

    def _lost(self, worker: WorkerHandle, hopeless: tuple[Piece, BaseException] | None) -> None:
        self._file(worker)
        self.vacant.appendleft(worker.rank)
        if hopeless is not None:
            self._ledger.fail(*hopeless)
