"""Runs a job's tasks in one process, for maps, loads, `imap` and streams alike.

    Runner ──step──► Processor   gets some units ready, and yields their calls
       └────run────► Caller      makes the calls, and the processor goes on with what they gave

The runner keeps a task to its budget, gathers its failures, records what was used, and asks whether the functions
changed their state.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from parmap.execution.interface.job import Job, Stopped, Task, TaskResult, Worker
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
        """

    def finish(self, result: Any) -> None:  # noqa: B027
        """Make the result ready to be sent."""

    def close(self) -> None:  # noqa: B027
        """Release what it holds."""


class Runner:
    """What `Job.open` returns for each of parmap's jobs."""

    def __init__(self, job: Job, worker: Worker, make_processor: Callable[[Any, Worker], Processor]) -> None:
        self._recorder, worker.async_limit = job.recorder.fresh(), job.async_limit()
        with self._recorder:
            self._processor = make_processor(job, worker)  # Its callers run the user's setup.
        self._shortcut = None if job.call_shortcut is None else job.call_shortcut.open()

    def __call__(self, task: Task) -> tuple[int, TaskResult | Stopped]:
        processor, deadline = self._processor, perf_counter() + task.budget
        result, error = processor.begin(task), None
        with self._recorder, self._shortcut or nullcontext():
            while result.stop < task.stop and error is None:
                for calls in processor.step(task, result, deadline):
                    calls.caller.run(calls)
                    result.errors += [(calls.marks[offset], cause) for offset, cause in calls.failures.items()]
                    error = calls.error
                if processor.is_full or perf_counter() > deadline:
                    break
        if error is not None and result.stop == task.start:
            raise error
        result.errors.sort()
        result.reasons += self._shortcut.reasons if self._shortcut else ()
        states = (caller.watch.changed(failed=error is not None) for caller in processor.callers if caller.watch)
        result.state, result.used = next(filter(None, states), None), self._recorder.take()
        processor.finish(result)
        return result.stop, result if error is None else Stopped(result, error)

    def close(self) -> None:
        if self._shortcut:
            self._shortcut.close()
        for caller in self._processor.callers:
            caller.close()
        self._processor.close()
