"""The one scheduler. It owns all policy, so that every backend keeps every promise.

    Source --cut--> Backlog --take--> Run --send--> Crew --> Executor --> workers
                     ^  |              |  <--news--
         give back   |  +--> results   +--> Faults: deaths, timeouts, stalls
                     +-----------------------+

It has no thread. It works while the caller asks for the next result, and workers run ahead by the tasks they hold.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from parmap.alerts import warn
from parmap.errors import SerializationError
from parmap.execution import worker
from parmap.execution.backlog import Backlog, Piece
from parmap.execution.chunking import Pacer
from parmap.execution.crew import Assignment, Crew, Hand, HomeCrew
from parmap.execution.failures import Failure
from parmap.execution.faults import Faults
from parmap.execution.job import Job, Stopped, Task
from parmap.execution.options import RunOptions
from parmap.execution.planning import make_plan
from parmap.execution.report import Report
from parmap.execution.sources import Source

_TASKS_AHEAD = 4
_TICK_SECONDS = 0.25
# How long the first task waits for its worker after another is ready, at least.
_LATE_SECONDS = 2.0
# In order, an error waits this long for the results before it. The consumer may stop before it needs the failed one.
_ERROR_SECONDS = 1.0
# No task is handed out while the consumer runs, so a slow one leaves each worker with a second task.
_SLOW_CONSUMER_SECONDS = 0.02


class Run:
    """One job on its workers. Iterate over it for `(task, result)`; leaving the `with` block ends the workers."""

    def __init__(
        self,
        job: Job,
        source: Source,
        options: RunOptions,
        ordered: bool = False,
        *,
        tick: Callable[[], object] | None = None,
    ) -> None:
        """`tick` is called after each wait that brought no result, a few times a second."""
        self._tick = tick
        self._job = job
        self._plan = plan = make_plan(options, source.remaining)
        self._crew = (Crew if plan.workers else HomeCrew)(job, options, plan)
        workers = max(plan.workers, 1)
        self._consumer_is_slow = False
        self._backlog = Backlog(source, ordered=ordered, window=_TASKS_AHEAD * workers)
        self._pacer = Pacer(
            pace=job.pace,
            min_units=job.min_units,
            max_units=job.max_units,
            workers=workers,
            eager=ordered,
            total=source.remaining,
        )
        self._first_units = self._pacer.units(source.remaining)
        self._faults = Faults(job, options, self._crew, self._backlog)
        self._vacant = deque(range(workers))
        self._hired: set[int] = set()
        # Ready workers by the tasks that they hold, so that handing out a task costs the same with 2 or 1,000.
        self._hungry: tuple[dict[Hand, None], dict[Hand, None]] = ({}, {})
        self._serial = 0
        self._began = self._next_watch = time.monotonic()
        self._late_at: float | None = None
        self._make_room_at = self._began + _LATE_SECONDS
        self._usual: float | None = None
        self._failure: tuple[Piece, BaseException] | None = None
        self._waited_since_failure = 0.0
        self._closed = False
        # For a run that is dropped, or still open at exit. Later, as modules are torn down, no cleaning up could work.
        self._abandon = weakref.finalize(self, self._crew.close, at_once=True)
        if plan.warning:
            warn(plan.warning, RuntimeWarning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._close(at_once=kind is not None and issubclass(kind, KeyboardInterrupt))

    def __iter__(self) -> Iterator[tuple[Task, Any]]:
        backlog, in_process = self._backlog, not self._plan.workers
        try:
            while not self._closed:
                if not (in_process and backlog.ready):
                    self._step()
                if backlog.ready:
                    left = time.monotonic()
                    yield backlog.ready.popleft()
                    self._consumer_is_slow = time.monotonic() - left > _SLOW_CONSUMER_SECONDS
                elif self._failure and (
                    backlog.is_next(self._failure[0]) or self._waited_since_failure > _ERROR_SECONDS
                ):
                    raise self._failure[1]
                elif backlog.finished:
                    if backlog.source_error is not None:
                        raise backlog.source_error
                    break
                elif self._tick is not None:
                    self._tick()
        except KeyboardInterrupt:
            self._close(at_once=True)
            raise
        except StopIteration as stop:
            # It would end the caller's loop, and Python's own substitute has lost the note that names the row.
            error = RuntimeError("the function raised StopIteration, as next() does on an iterator that has run out")
            error.__notes__ = list(getattr(stop, "__notes__", ()))
            raise error from stop
        finally:
            self._close(at_once=False)

    def set_min_units(self, units: int) -> None:
        """Put a floor on the size of later tasks, for a job that has learned what a task costs before its units."""
        self._pacer.min_units = units

    def report(self) -> Report:
        plan, crew = self._plan, self._crew
        workers = min(plan.workers, len(self._hired)) if self._closed else plan.workers
        reasons = [*plan.reasons, *crew.reasons]
        return Report(plan.backend, plan.start_method, crew.serializer, workers, reasons, retries=self._faults.retries)

    def _close(self, *, at_once: bool) -> None:
        self._closed = True
        if self._abandon.detach():
            self._crew.close(at_once=at_once)

    def _step(self, *, block: bool = True) -> None:
        """Hand out work, and take in news. It waits only if the consumer has nothing to get."""
        backlog, crew = self._backlog, self._crew
        self._dispatch()
        if backlog.finished or not crew.hands or (self._failure and backlog.is_next(self._failure[0])):
            return
        began = time.monotonic()
        for hand, news in crew.news(0 if backlog.ready or not block else min(self._faults.interval, _TICK_SECONDS)):
            if hand.owed < 0:
                self._lost(hand, self._faults.died(hand, news))
            else:
                self._receive(hand, news)
        now = time.monotonic()
        if self._failure:
            self._waited_since_failure += now - began
        if self._plan.workers:
            if now >= self._next_watch:
                self._watch(now)
            if backlog.ready:
                self._dispatch()

    def _dispatch(self) -> None:
        self._fill_vacancies()
        backlog, pacer, (idle, busy) = self._backlog, self._pacer, self._hungry
        while idle or (
            busy and ((self._consumer_is_slow and backlog.ready) or pacer.worth_queueing(backlog.remaining))
        ):
            if (piece := backlog.take(pacer.units(backlog.remaining))) is None:
                break
            self._assign(next(iter(idle or busy)), piece)

    def _fill_vacancies(self) -> None:
        backlog = self._backlog
        while self._vacant and backlog.has_work:
            rank = self._vacant[0]
            if rank in self._hired:
                if self._failure and backlog.is_next(self._failure[0]):
                    break
                self._crew.hire(self._vacant.popleft(), replacement=True)
            elif piece := backlog.take(self._first_share()):
                self._hired.add(self._vacant.popleft())
                hand = self._crew.hire(rank)
                if hand.ready:
                    self._assign(hand, piece)
                else:
                    hand.reserved = piece
            else:
                break

    def _first_share(self) -> int:
        """Return the size of a new worker's first task, which leaves some work for each that is yet to start."""
        remaining = self._backlog.remaining
        if remaining is None:
            return self._first_units
        return max(1, min(self._first_units, remaining // len(self._vacant)))

    def _assign(self, hand: Hand, piece: Piece) -> None:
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
            self._backlog.give_back(replace(piece, stop=middle))
            self._backlog.give_back(replace(piece, start=middle))
            return
        error = SerializationError(f"{self._job.span(piece.task())} cannot be sent to a worker: {cause}")
        error.__cause__ = cause
        self._fail(piece, error)

    def _file(self, hand: Hand) -> None:
        """Put a worker among those that want a task, or take it out."""
        for hands in self._hungry:
            hands.pop(hand, None)
        # A worker that asks questions must find the answer next in its queue, and not another task.
        depth = 2 if self._plan.workers and hand.shares_disk else 1
        if hand.slot in self._crew.hands and len(hand.assigned) < depth:
            self._hungry[len(hand.assigned)][hand] = None

    def _receive(self, hand: Hand, reply: Any) -> None:
        try:
            kind, body, size = self._crew.open(reply)
        except Exception as cause:
            if not hand.assigned:
                raise
            piece = hand.assigned.popleft().piece
            error = SerializationError(f"a result for {self._job.span(piece.task())} cannot be unpickled: {cause!r}")
            error.__cause__ = cause
            self._fail(piece, error)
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
            self._fail(hand.assigned.popleft().piece, body.rebuild())
            self._file(hand)
        else:
            raise body.rebuild()

    def _done(self, hand: Hand, size: int, reached: int, result: Any, seconds: float) -> None:
        assignment = hand.assigned.popleft()
        piece = assignment.piece
        if isinstance(result, Stopped):
            error, result = result.error, result.result
            self._fail(replace(piece, start=reached), error.rebuild() if isinstance(error, Failure) else error)
        self._backlog.complete(piece, reached, result)
        units = reached - piece.start
        self._pacer.record(units, seconds, size + assignment.size * units // piece.units)
        self._usual = seconds / units if self._usual is None else 0.9 * self._usual + 0.1 * seconds / units
        self._faults.started(hand)
        self._file(hand)

    def _welcome(self, hand: Hand, *, shares_disk: bool) -> None:
        hand.ready, hand.shares_disk = True, shares_disk
        if self._late_at is None:
            self._late_at = hand.heard + max(_LATE_SECONDS, hand.heard - self._began)
            if doubt := self._crew.doubt():
                warn(doubt, RuntimeWarning)
        piece, hand.reserved = hand.reserved, None
        if piece is None:
            self._file(hand)
        else:
            self._assign(hand, piece)

    def _watch(self, now: float) -> None:
        interval = self._faults.interval
        self._next_watch = now + min(interval, _TICK_SECONDS) / 2
        if now > self._make_room_at:
            self._make_room_at = now + _LATE_SECONDS
            self._crew.make_room()
        for hand in list(self._crew.hands.values()):
            if hand.reserved is not None and self._late_at is not None and now > self._late_at:
                self._backlog.give_back(hand.reserved)
                hand.reserved = None
            if hand.owed and now - max(hand.heard, hand.looked) >= interval:
                hopeless = self._faults.check(hand, now, self._usual)
                if hand.slot not in self._crew.hands:
                    self._lost(hand, hopeless)

    def _is_late(self, hand: Hand) -> bool:
        return not hand.ready and time.monotonic() > hand.heard + _LATE_SECONDS

    def _lost(self, hand: Hand, hopeless: tuple[Piece, BaseException] | None) -> None:
        self._file(hand)
        self._vacant.appendleft(hand.rank)
        if hopeless is not None:
            self._fail(*hopeless)

    def _fail(self, piece: Piece, error: BaseException) -> None:
        """Keep the earliest error, and start nothing after it."""
        if self._failure is None or piece.order < self._failure[0].order:
            self._failure = piece, error
            self._backlog.stop_at(piece)
