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
from parmap.execution.interface.options import RunOptions
from parmap.execution.interface.report import Report
from parmap.execution.protocol.failures import Failure
from parmap.execution.scheduler.faults import Faults
from parmap.execution.scheduler.planning import Plan
from parmap.execution.scheduler.task_queue import Ledger, Piece
from parmap.execution.scheduler.task_sizer import TaskSizer
from parmap.execution.scheduler.worker_pool import Assignment, InProcessPool, WorkerHandle, WorkerPool
from parmap.execution.worker import handler as worker

_TICK_SECONDS = 0.25
# How long the first task waits for its worker after another is ready, at least.
_LATE_SECONDS = 2.0


class Scheduler:
    """The workers of one job, and the tasks that they hold. What comes of each task goes to the ledger."""

    def __init__(self, job: Job, options: RunOptions, plan: Plan, ledger: Ledger, pacer: TaskSizer) -> None:
        self._job = job
        self._workers = plan.workers
        self._ledger = ledger
        self._pacer = pacer
        self._crew = (WorkerPool if plan.workers else InProcessPool)(job, options, plan)
        self._faults = Faults(job, options, self._crew, ledger)
        self.hands = self._crew.hands.values()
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
        self._abandon = weakref.finalize(self, self._crew.close, at_once=True)
        if plan.warning:
            warn(plan.warning, RuntimeWarning)

    def hire(self, firsts: Mapping[int, Piece | None]) -> None:
        """Fill these vacant ranks. A piece is kept as that worker's first task, unless the worker is late."""
        self._crew.look_again()
        for rank, first in firsts.items():
            self.vacant.remove(rank)
            self.hired.add(rank)
            hand = self._crew.hire(rank)
            if hand.ready and first is not None:
                self.assign(hand, first)
            else:
                hand.reserved = first

    def listen(self, *, block: bool) -> float:
        """Take in the workers' news, and return the seconds that it took. `block` waits a moment for some."""
        if not self.hands:
            return 0.0
        began = time.monotonic()
        for hand, news in self._crew.news(min(self._faults.interval, _TICK_SECONDS) if block else 0):
            if hand.owed < 0:
                self._lost(hand, self._faults.died(hand, news))
            else:
                self._receive(hand, news)
        now = time.monotonic()
        if self._workers and now >= self._next_watch:
            self._watch(now)
        return now - began

    def is_late(self, hand: WorkerHandle) -> bool:
        """Tell whether a worker has been starting for so long that others should do its share."""
        return not hand.ready and time.monotonic() > hand.heard + _LATE_SECONDS

    def report(self) -> Report:
        crew, plan = self._crew, self._crew.plan
        workers = min(self._workers, len(self.hired)) if self.closed else self._workers
        return Report(
            plan.backend, plan.start_method, crew.serializer, workers, crew.reasons, retries=self._faults.retries
        )

    def close(self, cause: type[BaseException] | None = None) -> None:
        """End the workers: at once if the cause is Ctrl-C, else after they have closed the job."""
        self.closed = True
        if self._abandon.detach():
            self._crew.close(at_once=cause is not None and issubclass(cause, KeyboardInterrupt))

    def assign(self, hand: WorkerHandle, piece: Piece) -> None:
        """Send a piece to one of the `hungry` workers."""
        task = piece.task(self._pacer.budget(piece.units))
        self._serial += 1
        body = self._serial, task.start, task.stop, task.items, task.skip, task.budget
        try:
            size = self._crew.send(hand, worker.RUN, body)
        except Exception as cause:
            if task.items is None:
                raise
            self._unsendable(piece, cause)
        else:
            hand.assigned.append(Assignment(self._serial, piece, size))
        self._file(hand)

    def _unsendable(self, piece: Piece, cause: Exception) -> None:
        if piece.units > 1:
            middle = (piece.start + piece.stop) // 2
            self._ledger.give_back(replace(piece, stop=middle))
            self._ledger.give_back(replace(piece, start=middle))
            return
        error = SerializationError(f"{self._job.span(piece.task())} cannot be sent to a worker: {cause}")
        error.__cause__ = cause
        self._ledger.fail(piece, error)

    def _file(self, hand: WorkerHandle) -> None:
        """Put a worker among those that want a task, or take it out."""
        for hands in self.hungry:
            hands.pop(hand, None)
        # A worker that asks questions must find the answer next in its queue, and not another task.
        depth = 2 if self._workers and hand.shares_disk else 1
        if hand.slot in self._crew.hands and len(hand.assigned) < depth:
            self.hungry[len(hand.assigned)][hand] = None

    def _receive(self, hand: WorkerHandle, reply: Any) -> None:
        try:
            kind, body, size = self._crew.open(reply)
        except Exception as cause:
            if not hand.assigned:
                raise
            piece = hand.assigned.popleft().piece
            error = SerializationError(f"a result for {self._job.span(piece.task())} cannot be unpickled: {cause!r}")
            error.__cause__ = cause
            self._ledger.fail(piece, error)
            self._file(hand)
            return
        if kind == worker.DONE:
            self._done(hand, size, *body)
        elif kind == worker.READY:
            self._welcome(hand, shares_disk=body)
        elif kind == worker.QUESTION:
            self._crew.send(hand, worker.ANSWER, self._job.answer(body))
        elif kind == worker.UNLOADABLE:
            self._crew.reload(hand, body.rebuild())
        elif hand.assigned:
            self._ledger.fail(hand.assigned.popleft().piece, body.rebuild())
            self._file(hand)
        else:
            raise body.rebuild()

    def _done(self, hand: WorkerHandle, size: int, reached: int, result: Any, seconds: float) -> None:
        assignment = hand.assigned.popleft()
        piece = assignment.piece
        if isinstance(result, Stopped):
            error, result = result.error, result.result
            self._ledger.fail(replace(piece, start=reached), error.rebuild() if isinstance(error, Failure) else error)
        self._ledger.complete(piece, reached, result)
        units = reached - piece.start
        self._pacer.record(units, seconds, size + assignment.size * units // piece.units)
        self._usual = seconds / units if self._usual is None else 0.9 * self._usual + 0.1 * seconds / units
        self._faults.started(hand)
        self._file(hand)

    def _welcome(self, hand: WorkerHandle, *, shares_disk: bool) -> None:
        hand.ready, hand.shares_disk = True, shares_disk
        if self._late_at is None:
            self._late_at = hand.heard + max(_LATE_SECONDS, hand.heard - self._began)
            if doubt := self._crew.doubt():
                warn(doubt, RuntimeWarning)
        piece, hand.reserved = hand.reserved, None
        if piece is None:
            self._file(hand)
        else:
            self.assign(hand, piece)

    def _watch(self, now: float) -> None:
        interval = self._faults.interval
        self._next_watch = now + min(interval, _TICK_SECONDS) / 2
        if now > self._make_room_at:
            self._make_room_at = now + _LATE_SECONDS
            self._crew.make_room()
        for hand in list(self.hands):
            if hand.reserved is not None and self._late_at is not None and now > self._late_at:
                self._ledger.give_back(hand.reserved)
                hand.reserved = None
            if hand.owed and now - max(hand.heard, hand.looked) >= interval:
                hopeless = self._faults.check(hand, now, self._usual)
                if hand.slot not in self._crew.hands:
                    self._lost(hand, hopeless)

    def _lost(self, hand: WorkerHandle, hopeless: tuple[Piece, BaseException] | None) -> None:
        self._file(hand)
        self.vacant.appendleft(hand.rank)
        if hopeless is not None:
            self._ledger.fail(*hopeless)
