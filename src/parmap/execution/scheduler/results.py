"""Submits a series of tasks only as fast as their results are used, and yields those results."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from parmap.execution.interface.job import Task
from parmap.execution.protocol.failures import not_an_end
from parmap.execution.scheduler.scheduler import Scheduler
from parmap.execution.scheduler.task_queue import Future

_TASKS_AHEAD = 4
# Results in order may pile up to this size behind a slow task.
_WAITING_BYTES = 128 << 20
# In order, an error waits this long for the results before it. The consumer may stop before it needs the failed one.
_ERROR_SECONDS = 1.0
# No task is handed out while the consumer runs, so a slow one leaves each worker with a second task.
_SLOW_CONSUMER_SECONDS = 0.02
# A slow iterable must not hold back the items that it has already given.
_PULL_SECONDS = 0.02


def completed(
    scheduler: Scheduler,
    tasks: Iterable[Task],
    *,
    ordered: bool = False,
    tick: Callable[[], object] | None = None,
    grace: float = 0,
) -> Iterator[tuple[Task, Any]]:
    """Run tasks of any size, and yield `(part, result)` for each part that the scheduler cut them into.

    The parts come as they finish, or else in order. The first failure is raised after the results that may come before
    it, and after those that busy workers give within `grace` seconds. What a paused task has finished comes at once,
    as a part of no units. `tick` is called after each wait that brought no result, a few times a second.
    """
    series, is_slow = _Series(scheduler, iter(tasks), ordered, bool(grace)), False
    try:
        while True:
            if series.needs_workers():
                scheduler.prefetches = is_slow and series.is_ready
                series.submit_more()
                if series.is_finished:
                    break
                began = time.monotonic()
                series.collect(scheduler.wait(block=not series.is_ready), time.monotonic() - began)
                if series.is_ready and series.needs_workers():
                    scheduler.prefetches = is_slow
                    series.submit_more()
            if future := series.pop():
                if future.error is not None and grace:
                    yield from _last_results(scheduler, series.rest(), grace)
                left = time.monotonic()
                yield future.task(), future.result()
                is_slow = time.monotonic() - left > _SLOW_CONSUMER_SECONDS
            elif tick is not None:
                tick()
    except StopIteration as stop:
        raise not_an_end(stop) from stop
    if series.input_error is not None:
        raise series.input_error


def _last_results(scheduler: Scheduler, finished: list[Future], seconds: float) -> Iterator[tuple[Task, Any]]:
    deadline = time.monotonic() + seconds
    while True:
        yield from ((future.task(), future.result()) for future in finished if future.error is None)
        if not (scheduler.num_workers and scheduler.is_busy) or time.monotonic() > deadline:
            return
        finished = scheduler.wait()


class _Series:
    """The futures that `completed` has yet to yield."""

    def __init__(self, scheduler: Scheduler, tasks: Iterator[Task], ordered: bool, has_grace: bool) -> None:
        self._has_grace = has_grace
        self._scheduler, self._tasks, self._ordered = scheduler, tasks, ordered
        self._upcoming: deque[Future] = deque()
        """In the order of yielding: each task from when it is submitted, or unordered, each part once it is done."""
        self._failed: Future | None = None
        self._waited_since_failure = 0.0
        self._unyielded_units = 0
        self._waiting_bytes = 0
        self._has_more = True
        self.input_error: Exception | None = None
        """What the iterator of tasks raised."""

    @property
    def is_finished(self) -> bool:
        return not (self._has_more or self._unyielded_units)

    @property
    def is_ready(self) -> bool:
        return bool(self._upcoming) and self._upcoming[0].done()

    @property
    def _is_full(self) -> bool:
        """This is the back-pressure. A slow consumer holds the workers back at once, and a slow task only by bytes."""
        if len(self._upcoming) < _TASKS_AHEAD * max(self._scheduler.num_workers, 1):
            return False
        return self.is_ready or self._waiting_bytes >= _WAITING_BYTES

    def needs_workers(self) -> bool:
        """Tell whether the scheduler should get a turn. Without workers, that would make a ready result wait."""
        if not self.is_ready:
            return True
        return self._scheduler.num_workers > 0 and self._failed is None and (self._ordered or not self._is_full)

    def submit_more(self) -> None:
        scheduler = self._scheduler
        scheduler.dispatch()
        while self._has_more and self._failed is None and not self._is_full and scheduler.has_room():
            try:
                task = next(self._tasks, None)
            except Exception as error:
                task, self.input_error = None, error
            if task is None:
                self._has_more, scheduler.unsubmitted_units = False, 0
                return
            future = scheduler.submit(task)
            self._unyielded_units += task.stop - task.start
            if self._ordered:
                self._upcoming.append(future)

    def collect(self, finished: list[Future], waited: float) -> None:
        if self._failed is not None:
            self._waited_since_failure += waited
        failures = [future for future in finished if future.error is not None]
        if failures:
            self._failed = failed = min(failures, key=lambda future: future.order)
            if self._has_grace:
                self._scheduler.stop()
            else:
                # No later task can finish now, so a failure that replaces this one is an earlier one.
                for future in (failed.rest, *(other for other in self._upcoming if other.number > failed.number)):
                    self._scheduler.cancel(future)
        self._waiting_bytes += sum(map(_size, finished))
        if self._ordered:
            self._upcoming.extendleft(future for future in reversed(finished) if future.is_partial)
        else:
            self._upcoming += [future for future in finished if future.error is None]
            self._upcoming += [failed] if failures else []

    def rest(self) -> list[Future]:
        return [future for future in self._upcoming if future.done()]

    def pop(self) -> Future | None:
        """Return the next future to yield, if it is done."""
        if not self.is_ready:
            return self._failed if self._waited_since_failure > _ERROR_SECONDS else None
        future = self._upcoming.popleft()
        self._unyielded_units -= future.units
        self._waiting_bytes -= _size(future)
        if self._ordered and future.rest is not None:
            self._upcoming.appendleft(future.rest)
        return future


def _size(future: Future) -> int:
    """Estimate the memory of a finished task. Small objects take far more of it than their pickles do."""
    return future.nbytes + 128 * future.units + 2048


def item_tasks(items: Iterator[Any], size: Callable[[], int], *, may_be_slow: bool = True) -> Iterator[Task]:
    """Gather items into tasks of `size()` items. If the iterator raises, the items before that come first."""
    start, has_more, error = 0, True, None
    while has_more:
        taken, wanted, deadline, has_more = [], size(), time.monotonic() + _PULL_SECONDS, False
        try:
            for item in items:
                taken.append(item)
                if not may_be_slow:
                    taken += islice(items, wanted - 1)
                if len(taken) == wanted or time.monotonic() > deadline:
                    has_more = True
                    break
        except Exception as raised:
            error = raised
        if taken:
            yield Task(start, start + len(taken), taken)
        start += len(taken)
    if error is not None:
        raise error
