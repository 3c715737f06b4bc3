"""A run over a source: the work is cut as workers ask for it, and the caller iterates over the results."""

import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

from parmap.execution.interface.job import Job, Task
from parmap.execution.interface.report import Report
from parmap.execution.options import RunOptions
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.scheduler.scheduler import Scheduler
from parmap.execution.scheduler.sources import Source
from parmap.execution.scheduler.task_queue import Piece, TaskQueue
from parmap.execution.scheduler.task_sizer import TaskSizer

_TASKS_AHEAD = 4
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
        plan = make_plan(options, source.remaining)
        workers = max(plan.workers, 1)
        self._tick = tick
        self._in_process = not plan.workers
        self._backlog = TaskQueue(source, ordered=ordered, window=_TASKS_AHEAD * workers)
        self._pacer = TaskSizer(job, workers=workers, eager=ordered, total=source.remaining)
        self._first_units = self._pacer.units(source.remaining)
        self._scheduler = Scheduler(job, options, plan, self._backlog, self._pacer)
        self._consumer_is_slow = False
        self._waited_since_failure = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._scheduler.close(kind)

    def __iter__(self) -> Iterator[tuple[Task, Any]]:
        backlog, scheduler = self._backlog, self._scheduler
        try:
            while not scheduler.closed:
                if not (self._in_process and backlog.ready):
                    self._step()
                if backlog.ready:
                    left = time.monotonic()
                    yield backlog.ready.popleft()
                    self._consumer_is_slow = time.monotonic() - left > _SLOW_CONSUMER_SECONDS
                elif backlog.error is not None and (
                    backlog.error_is_next or self._waited_since_failure > _ERROR_SECONDS
                ):
                    raise backlog.error
                elif backlog.finished:
                    if backlog.source_error is not None:
                        raise backlog.source_error
                    break
                elif self._tick is not None:
                    self._tick()
        except KeyboardInterrupt:
            scheduler.close(KeyboardInterrupt)
            raise
        except StopIteration as stop:
            # It would end the caller's loop, and Python's own substitute has lost the note that names the row.
            error = RuntimeError("the function raised StopIteration, as next() does on an iterator that has run out")
            error.__notes__ = list(getattr(stop, "__notes__", ()))
            raise error from stop
        finally:
            scheduler.close()

    def set_min_units(self, units: int) -> None:
        """Put a floor on the size of later tasks, for a job that has learned what a task costs before its units."""
        self._pacer.min_units = units

    def report(self) -> Report:
        return self._scheduler.report()

    def _step(self) -> None:
        """Hand out work, and take in news. It waits only if the consumer has nothing to get."""
        backlog = self._backlog
        self._dispatch()
        if backlog.finished or backlog.error_is_next:
            return
        waited = self._scheduler.listen(block=not backlog.ready)
        if backlog.error is not None:
            self._waited_since_failure += waited
        if backlog.ready and not self._in_process:
            self._dispatch()

    def _dispatch(self) -> None:
        self._fill_vacancies()
        backlog, pacer, (idle, busy) = self._backlog, self._pacer, self._scheduler.hungry
        while idle or (
            busy and ((self._consumer_is_slow and backlog.ready) or pacer.worth_queueing(backlog.remaining))
        ):
            if (piece := backlog.take(pacer.units(backlog.remaining))) is None:
                break
            self._scheduler.assign(next(iter(idle or busy)), piece)

    def _fill_vacancies(self) -> None:
        """Cut all the first tasks before any worker starts: a cut runs the source's code, which may rule out a fork."""
        backlog, scheduler = self._backlog, self._scheduler
        firsts: dict[int, Piece | None] = {}
        for rank in scheduler.vacant:
            if not backlog.has_work or backlog.error_is_next:
                break
            if rank in scheduler.hired:
                firsts[rank] = None
            elif piece := backlog.take(self._first_share(len(scheduler.vacant) - len(firsts))):
                firsts[rank] = piece
            else:
                break
        if firsts:
            scheduler.hire(firsts)

    def _first_share(self, workers: int) -> int:
        """Return the size of a first task, which leaves some work for each of the workers that have none."""
        remaining = self._backlog.remaining
        return self._first_units if remaining is None else max(1, min(self._first_units, remaining // workers))
