"""Runs a job's tasks in one process, for maps, loads, `imap` and streams alike.

    Runner ──step──► Processor   gets some units ready, and yields their calls
       └────run────► Caller      makes the calls, and the processor goes on with what they gave

The runner keeps a task to its budget, gathers its failures, records what was used, and asks whether the functions
changed their state. Where async calls pause, it hands over what has finished, and goes on at its next call.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from parmap.execution.interface.job import Job, Partial, Stopped, Task, TaskResult, Worker
from parmap.execution.worker.calls import Caller, Calls


class Processor(ABC):
    """The part of a task that differs between jobs: where the arguments come from, and where the outputs go."""

    callers: Sequence[Caller] = ()
    """The user's functions. The runner closes them."""
    is_full = False
    """The task's result is large enough, so the rest of its units are left for another task."""

    def begin(self, task: Task) -> TaskResult:
        """Return the empty result of a task. This one object is filled in, and goes to the caller."""
        return TaskResult(task.start, task.start)

    @abstractmethod
    def step(self, task: Task, result: Any, deadline: float) -> Iterable[Calls]:
        """Do some units from `result.stop` on, and move `result.stop` past them.

        Calls that are yielded have been made when the next item is asked for. `deadline` is on `perf_counter`'s clock.
        Calls that are `paused` are yielded again, once their outputs are in the result and its `finished`.
        """

    def finish(self, result: Any) -> None:  # noqa: B027
        """Make the result ready to be sent."""

    def close(self) -> None:  # noqa: B027
        """Release what it holds."""


class Runner:
    """What `Job.open` returns for each of parmap's jobs."""

    def __init__(self, job: Job, worker: Worker, make_processor: Callable[[Any, Worker], Processor]) -> None:
        worker.count, worker.retries, worker.async_limit = job.num_workers, job.retries, job.async_limit()
        self._recorder = job.recorder.fresh(worker.mark, shares_disk=worker.shares_disk)
        with self._recorder:
            self._processor = make_processor(job, worker)  # Its callers run the user's setup.
        self._shortcut = None if job.call_shortcut is None else job.call_shortcut.open()
        self._paused: tuple[Task, TaskResult, Iterator[Calls], Calls | None] | None = None
        self._error: BaseException | None = None
        self._loads = 0

    def __call__(self, task: Task) -> tuple[int, TaskResult | Stopped | Partial]:
        processor, paused, self._paused = self._processor, self._paused, None
        if paused is None:
            self._error, result, calls = None, processor.begin(task), None
            pending = self._calls(task, result)
        else:
            must_stop, (task, result, pending, calls) = not task.budget, paused
            if must_stop and calls and calls.paused:
                calls.paused.stop(CancelledError("another task has failed"))
        with self._recorder, self._shortcut or nullcontext():
            calls = calls or next(pending, None)
            while calls is not None:
                calls.caller.run(calls)
                result.errors += [(calls.marks[offset], cause) for offset, cause in calls.failures.items()]
                self._error = calls.error
                if self._recorder.unclaimed:
                    self._recorder.claim(calls.marks[offset] for offset in calls.succeeded()[0])
                if (calls := next(pending, None)) and calls.paused:
                    break
        error = self._error
        if error is not None and not result.finished and (result.stop == task.start or result.finished is not None):
            raise error
        result.errors.sort()
        result.reasons += self._shortcut.reasons if self._shortcut else ()
        for caller in processor.callers:
            if caller.pacing is not None:
                result.call_retries, caller.pacing.repeats = result.call_retries + caller.pacing.repeats, 0
        states = (caller.watch.changed(failed=error is not None) for caller in processor.callers if caller.watch)
        result.state = next(filter(None, states), None)
        processor.finish(result)
        loads, self._loads = self._loads, sum(caller.watch.loads for caller in processor.callers if caller.watch)
        if loads != self._loads or not processor.callers:
            self._recorder.claim(None)  # Even a call that failed may have loaded something for the others.
        result.used = self._recorder.take(is_paused=calls is not None)
        if calls is None and not (error is not None and result.finished):
            return result.stop, result if error is None else Stopped(result, error)
        # The step goes on with the same object. An error is raised at the next call, once this part is safe.
        part, self._paused = copy.copy(result), (task, result, pending, calls)
        vars(result).update(vars(processor.begin(task)), stop=part.stop, finished=[])
        return task.start, Partial(part)

    def _calls(self, task: Task, result: TaskResult) -> Iterator[Calls]:
        processor, deadline = self._processor, perf_counter() + task.budget
        while result.stop < task.stop and self._error is None:
            yield from processor.step(task, result, deadline)
            if processor.is_full or perf_counter() > deadline:
                return

    def close(self) -> None:
        if self._shortcut:
            self._shortcut.close()
        for caller in self._processor.callers:
            caller.close()
        self._processor.close()
