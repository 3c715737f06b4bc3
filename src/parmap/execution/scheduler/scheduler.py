"""The one scheduler: submit a task, get a future. It owns all policy, so that every backend keeps every promise.

    maps, loads, imap    streams
           |                |
      completed()           |        results.py: order and back-pressure
           |                |
           v    submit      v
         +--------------------+  take   +-----------+  send   +------------+     +----------+
         |     TaskQueue      | ------> | Scheduler | ------> | WorkerPool | --> | Executor | --> workers
         | waiting | finished | <------ |           | <------ |            | <-- |          | <--
         +--------------------+ finish, +-----------+  wait   +------------+     +----------+
           |  futures   ^       the rest  |       |
           v            |                 |       +-- TaskSizer: how many units to take
        the caller      +---- Faults <----+ deaths and silences
                     again, or failed

The scheduler has no thread. It works while its caller is in one of its methods, and workers run ahead by the two tasks
that each may hold.
"""

import math
import time
import weakref
from collections import deque
from itertools import count
from types import TracebackType
from typing import Any, Self

from parmap.alerts import warn
from parmap.errors import SerializationError
from parmap.execution.interface.executor import trait
from parmap.execution.interface.job import Job, Partial, Stopped, Task
from parmap.execution.interface.report import Report
from parmap.execution.options import RunOptions
from parmap.execution.protocol import messages
from parmap.execution.protocol.failures import Failure
from parmap.execution.scheduler.faults import Faults
from parmap.execution.scheduler.planning import RunPlan, make_plan
from parmap.execution.scheduler.pooled_workers import PooledWorkers
from parmap.execution.scheduler.task_queue import Future, TaskQueue
from parmap.execution.scheduler.task_sizer import TaskSizer
from parmap.execution.scheduler.thread_workers import ThreadWorkers
from parmap.execution.scheduler.worker_pool import InProcessPool, WorkerPool
from parmap.execution.scheduler.workers import WorkerHandle

_TICK_SECONDS = 0.25
# How long a task that is kept for one worker waits for it to start after another is ready, at least.
_LATE_SECONDS = 2.0
_FIRST_UNITS = 32
# The fixed cost of all threads' tasks falls on one GIL, and a user's pool is idle during each task's round trip.
_SECONDS_PER_THREAD, _POOL_SECONDS = 0.002, 0.05
_ROUNDS = 8


def workers_for(job: Job, options: RunOptions, plan: RunPlan) -> WorkerPool:
    """Return what gets the job to the kind of worker that the backend has."""
    if not plan.workers:
        return InProcessPool(job, options, plan)
    if trait(plan.executor, "uses_threads"):
        return ThreadWorkers(job, options, plan)
    return (WorkerPool if trait(plan.executor, "is_addressable") else PooledWorkers)(job, options, plan)


def _least_seconds(options: RunOptions, plan: RunPlan) -> float:
    """Return how long a task should take at least. Paid calls keep short ones, of which a kill loses less."""
    if options.policy:
        return 0
    if trait(plan.executor, "uses_threads"):
        return plan.workers * _SECONDS_PER_THREAD
    return 0 if trait(plan.executor, "is_addressable") else _POOL_SECONDS


class Scheduler:
    """Runs the tasks of one job. Leaving its `with` block ends the workers.

    Making it checks the options and that the job can travel. Workers start at the first `wait`, and only those for
    which there is work. `units` is the total that will be submitted, if that is known. `eager` is for a caller that
    waits for the first result, which should then be that of one unit.
    """

    def __init__(self, job: Job, options: RunOptions, units: int | None = None, *, eager: bool = False) -> None:
        plan = make_plan(options, units)
        ranks = range(max(plan.workers, 1))
        self.num_workers = plan.workers
        """How many workers may start. 0 means the caller's own process."""
        self.unsubmitted_units = units
        self.prefetches = False
        """The caller will be away between its waits, so each worker should hold a second task, even a slow one."""
        if (most := options.policy.max_concurrency) and not trait(plan.executor, "is_addressable"):
            # Such a worker cannot pause, so all that it has finished of a task is at risk until the task ends.
            job.min_units = min(job.min_units, _ROUNDS * -(-most // len(ranks)))
        self.sizer = TaskSizer(
            job.pace,
            max_units=job.max_units,
            min_units=job.min_units,
            first=1 if eager or units is None else _FIRST_UNITS,
            workers=len(ranks),
            total=units,
            least_seconds=_least_seconds(options, plan),
        )
        self._first_units = self.sizer.units(units)
        self._job = job
        job.num_workers, job.retries = len(ranks), options.retries
        self._is_stopping = False
        self._queue = TaskQueue()
        self._pool = workers_for(job, options, plan)
        self._faults = Faults(job, options, self._pool, self._queue)
        self._task_numbers, self._attempt_ids = count(), count(1)
        self._has_begun = False
        self._without_first_task = deque(ranks)
        self._vacant = deque(ranks)
        self._ranks_that_ran: set[int] = set()
        # Ordered sets of workers, so that handing out a task costs the same with 2 or 1,000. Full ones are in none.
        self._starting: dict[int, WorkerHandle] = {}
        self._idle: dict[int, WorkerHandle] = {}
        self._with_one_task: dict[int, WorkerHandle] = {}
        self._began = self._next_watch = time.monotonic()
        self._late_at: float | None = None
        self._make_room_at = self._began + _LATE_SECONDS
        # For a job that is dropped, or still open at exit. Later, as modules are torn down, no cleaning up could work.
        self._abandon = weakref.finalize(self, self._pool.close, at_once=True)
        if plan.warning:
            warn(plan.warning, RuntimeWarning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, cause: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        """End the workers: at once if the cause is Ctrl-C, else after they have closed the job."""
        if self._abandon.detach():
            self._pool.close(at_once=cause is not None and issubclass(cause, KeyboardInterrupt))

    def submit(self, task: Task, rank: int | None = None) -> Future:
        """Queue a task, for any worker or for the one of this rank. If it fails, the other tasks go on."""
        future = Future(next(self._task_numbers), task.start, task.stop, task.items, rank)
        if self.unsubmitted_units:
            self.unsubmitted_units = max(self.unsubmitted_units - future.units, 0)
        self._queue.put(future)
        self.dispatch()
        return future

    def cancel(self, future: Future | None) -> None:
        """Give up on a future and its `rest`. A worker that already holds the task still runs it."""
        self._queue.cancel(future)

    def stop(self) -> None:
        """Hand out no more tasks, and let paused ones start no more calls."""
        self._is_stopping = True

    @property
    def is_busy(self) -> bool:
        """Whether any worker holds a task."""
        return any(worker.assigned for worker in self._pool.workers.values())

    def wait(self, *, block: bool = True) -> list[Future]:
        """Hand out tasks, take in replies, and return the futures that have finished since the last call.

        `block` waits a moment for a reply. Without workers, this is where the function is called.
        """
        self._has_begun = True
        self.dispatch()
        if self._pool.workers:
            timeout = min(self._faults.interval, _TICK_SECONDS) if block and not self._queue.finished else 0
            for worker, reply in self._pool.wait(timeout):
                if worker.pending < 0:
                    self._faults.died(worker, reply)
                else:
                    self._receive(worker, reply)
                self._classify(worker)
            if self.num_workers and (now := time.monotonic()) >= self._next_watch:
                self._watch(now)
        finished, self._queue.finished = self._queue.finished, []
        return finished

    def report(self) -> Report:
        """Tell what has really run so far."""
        pool, plan, ran = self._pool, self._pool.plan, len(self._ranks_that_ran)
        if not self.num_workers:
            return Report(plan.backend, reasons=pool.reasons, call_retries=self._faults.call_retries)
        if not ran:
            return Report(reasons=["no worker has started"])
        fewer = [f"only {ran} of the {plan.workers} workers have started"] if ran < plan.workers else []
        reasons = [*pool.reasons, *fewer]
        counts: dict[str, Any] = {"retries": self._faults.retries, "call_retries": self._faults.call_retries}
        return Report(plan.backend, plan.start_method, pool.serializer, ran, reasons, **counts)

    def has_room(self) -> bool:
        """Tell whether a task that is submitted now would go to a worker, and not wait in the queue."""
        if not self._has_begun:
            return bool(self._without_first_task)
        return not self._queue.units and bool(self._idle or self._vacant or self._wants_second_tasks())

    def task_size(self) -> int:
        """Return how many units the next worker will get. A first task leaves some for the workers that have none."""
        remaining = self._remaining()
        if self._has_begun or remaining is None or not self._without_first_task:
            return self.sizer.units(remaining)
        return max(1, min(self._first_units, remaining // len(self._without_first_task)))

    def dispatch(self) -> None:
        """Hand out the tasks that wait, and start workers for them. It does not wait."""
        queue = self._queue
        if not self._has_begun:
            # Making a task can run the user's code, which may rule out a fork. So no worker starts until each has one.
            while self._without_first_task and (first := queue.take((), self.task_size())):
                queue.put(first, self._without_first_task.popleft())
        elif queue.waiting and not self._is_stopping:
            late = [rank for rank in queue.waiting if rank in self._starting and self._is_late(rank)]
            if self._vacant:
                self._start_workers(queue.units + sum(len(queue.waiting[rank]) for rank in late))
            stands_in_for = self._stand_ins(late) if late else {}
            for worker in list(self._idle.values()):
                self._assign(worker, stands_in_for)
            for worker in list(self._with_one_task.values()) if queue.waiting else ():
                if not (queue.waiting and self._wants_second_tasks()):
                    break
                self._assign(worker, stands_in_for)

    def _remaining(self) -> int | None:
        return None if self.unsubmitted_units is None else self.unsubmitted_units + self._queue.units

    def _wants_second_tasks(self) -> bool:
        if not self._with_one_task:
            return False
        if self.prefetches:
            # A second task would wait behind a slow first one, while a worker that is still starting could take it.
            return all(map(self._is_late, self._starting))
        return self.sizer.worth_queueing(self._remaining())

    def _is_late(self, rank: int) -> bool:
        """Tell whether a worker has been starting for so long that others should do its share."""
        late_at = self._late_at
        return late_at is not None and time.monotonic() > max(late_at, self._starting[rank].quiet_since + _LATE_SECONDS)

    def _stand_ins(self, late: list[int]) -> dict[int, list[int]]:
        """Share out the ranks of workers that may never start. Each stays with one worker, where its file is open."""
        ready = sorted(worker.rank for worker in self._pool.workers.values() if worker.ready)
        return {own: [rank for rank in late if rank % len(ready) == index] for index, own in enumerate(ready)}

    def _start_workers(self, units: int) -> None:
        """Fill the vacant ranks that have a task of their own, and as many more as these units can keep busy."""
        lacking = units - len(self._idle) - sum(not self._is_late(rank) for rank in self._starting)
        ranks = [rank for rank in self._vacant if rank in self._queue.waiting]
        ranks += [rank for rank in self._vacant if rank not in self._queue.waiting][: max(lacking, 0)]
        if ranks:
            self._pool.check_hazards()
        for rank in ranks:
            self._vacant.remove(rank)
            self._classify(self._pool.start_worker(rank))

    def _classify(self, worker: WorkerHandle) -> None:
        """Put a worker in the group that it now belongs to."""
        for group in (self._starting, self._idle, self._with_one_task):
            group.pop(worker.rank, None)
        if worker.slot not in self._pool.workers:
            self._vacant.appendleft(worker.rank)
        elif not worker.ready:
            self._starting[worker.rank] = worker
        elif not worker.assigned:
            self._idle[worker.rank] = worker
        # A worker that asks questions or pauses must find the answer next in its queue, and not another task.
        elif len(worker.assigned) == 1 and self.num_workers and worker.shares_disk and not self._job.pauses:
            self._with_one_task[worker.rank] = worker

    def _assign(self, worker: WorkerHandle, stands_in_for: dict[int, list[int]]) -> None:
        """Send a worker the next task that it may run, if there is one."""
        ranks = worker.rank, *stands_in_for.get(worker.rank, ())
        while self._queue.waiting and (future := self._queue.take(ranks, self.task_size())):
            task = future.task(self.sizer.budget(future.units))
            future.attempt_id = next(self._attempt_ids)
            body = future.attempt_id, task.start, task.stop, task.items, task.skip, task.budget, task.done
            try:
                future.sent_bytes = self._pool.send(worker, messages.RUN, body)
            except Exception as cause:
                if task.items is None:
                    raise
                self._unsendable(future, cause)
            else:
                worker.assigned.append(future)
                self._classify(worker)
                return

    def _unsendable(self, future: Future, cause: Exception) -> None:
        """Halve a task until the item that cannot travel is alone."""
        if future.units > 1:
            self._queue.put(future.split((future.start + future.stop) // 2))
            self._queue.put(future)
        else:
            self._fail(future, f"{self._job.span(future.task())} cannot be sent to a worker: {cause}", cause)

    def _fail(self, future: Future, text: str, cause: Exception) -> None:
        error = SerializationError(text)
        error.__cause__ = cause
        self._queue.finish(future, error=error)

    def _receive(self, worker: WorkerHandle, reply: Any) -> None:
        try:
            tag, body, size = self._pool.decode(reply)
        except Exception as cause:
            if not worker.assigned:
                raise
            future = worker.assigned.popleft()
            self._fail(future, f"a result for {self._job.span(future.task())} cannot be unpickled: {cause!r}", cause)
            return
        if tag == messages.DONE:
            self._finish(worker, size, *body)
        elif tag == messages.READY:
            self._became_ready(worker, shares_disk=body)
        elif tag == messages.QUESTION:
            self._pool.send(worker, messages.ANSWER, self._job.answer(body))
        elif tag == messages.UNLOADABLE:
            self._pool.reload(worker, body.rebuild())
        elif worker.assigned:
            self._queue.finish(worker.assigned.popleft(), error=body.rebuild())
        else:
            raise body.rebuild()

    def _finish(self, worker: WorkerHandle, size: int, reached: int, result: Any, seconds: float) -> None:
        future = worker.assigned[0]
        future.nbytes, future.seconds = future.nbytes + size, future.seconds + seconds
        own = result.result if isinstance(result, Stopped | Partial) else result
        self._faults.call_retries += getattr(own, "call_retries", 0)
        if isinstance(result, Partial):
            self._go_on(worker, future, own)
            return
        worker.assigned.popleft()
        if not future.start < reached <= future.stop:
            raise RuntimeError(f"a task for units {future.start} to {future.stop} claims to have reached {reached}")
        units = reached - future.start
        future.nbytes += future.sent_bytes * units // future.units
        self.sizer.record(units, future.seconds, future.nbytes)
        self._faults.succeeded(worker, future.seconds / units)
        if isinstance(result, Stopped):
            error = result.error.rebuild() if isinstance(result.error, Failure) else result.error
            self._queue.finish(future.split(reached), error=error)
            result = result.result
        elif reached < future.stop:
            self._queue.put(future.split(reached))
        self._queue.finish(future, result)

    def _go_on(self, worker: WorkerHandle, future: Future, result: Any) -> None:
        """Take in a part of a paused task, and send the worker back to it."""
        future.history.done.update(result.finished)
        part = Future(future.number, future.start, future.start, None, None, is_partial=True)
        part.is_cancelled = future.is_cancelled
        self._queue.finish(part, result)
        budget = 0 if self._is_stopping or future.is_cancelled else math.inf
        self._pool.send(worker, messages.RUN, (future.attempt_id, future.start, future.stop, None, {}, budget))

    def _became_ready(self, worker: WorkerHandle, *, shares_disk: bool) -> None:
        worker.ready, worker.shares_disk = True, shares_disk
        self._ranks_that_ran.add(worker.rank)
        if self._late_at is None:
            self._late_at = worker.quiet_since + max(_LATE_SECONDS, worker.quiet_since - self._began)
            if warning := self._pool.serializer_warning():
                warn(warning, RuntimeWarning)

    def _watch(self, now: float) -> None:
        """Look at the workers that have been quiet for a while."""
        interval = self._faults.interval
        self._next_watch = now + min(interval, _TICK_SECONDS) / 2
        if now > self._make_room_at:
            self._make_room_at = now + _LATE_SECONDS
            self._pool.make_room()
        for worker in list(self._pool.workers.values()):
            if worker.pending and now - max(worker.quiet_since, worker.checked_at) >= interval:
                self._faults.check(worker, now)
                if worker.slot not in self._pool.workers:
                    self._classify(worker)
