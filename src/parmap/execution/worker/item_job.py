"""The job of `imap`: a function of plain objects, which travel with their tasks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parmap.errors import SerializationError
from parmap.execution.interface.job import Job, Task, TaskResult, Worker, check_call_keywords
from parmap.execution.interface.policy import CallPolicy
from parmap.execution.protocol.messages import dumps_value
from parmap.execution.worker.calls import Caller, Calls, overlaps
from parmap.execution.worker.runner import Processor, Runner

_ASYNC_ITEMS = 128


def describe_item(index: int) -> str:
    return f"item {index:,}"


@dataclass
class ItemJob(Job):
    """A task's `outputs` are a list. From a worker they come as bytes, so that one that cannot travel can be named."""

    function: Callable[..., Any]
    setup: Callable[..., Any] | None = None
    seed: int | None = None
    on_error: str = "raise"
    timeout: float | None = None
    watches_state: bool = False
    policy: CallPolicy = CallPolicy()  # noqa: RUF009
    ordered: bool = True

    def __post_init__(self) -> None:
        check_call_keywords(self.function, self.setup, self.seed)
        if overlaps(self.function, self.seed):
            self.min_units = max(_ASYNC_ITEMS, 2 * (self.policy.max_concurrency or 0))
            self.max_units = max(self.max_units, self.min_units)
            # A paused call waits for the consumer, which its timeout would count.
            self.pauses = (bool(self.policy) or not self.ordered) and self.timeout is None

    def roots(self) -> Mapping[str, object]:
        return {"function": self.function} | ({} if self.setup is None else {"setup": self.setup})

    def open(self, worker: Worker) -> Runner:
        return Runner(self, worker, _ItemProcessor)

    def locate(self, task: Task, mark: int) -> str:
        return describe_item(mark)

    def span(self, task: Task) -> str:
        return describe_item(task.start) if task.stop - task.start == 1 else f"items {task.start:,}-{task.stop - 1:,}"


class _ItemProcessor(Processor):
    def __init__(self, job: ItemJob, worker: Worker) -> None:
        self._skips_errors, self._sends = job.on_error == "skip", worker.rank is not None and not worker.is_thread
        self._pauses = job.pauses
        caller = Caller(
            job.function,
            worker,
            setup=job.setup,
            seed=job.seed,
            on_error=job.on_error,
            timeout=job.timeout,
            policy=job.policy,
            watched=job.roots() if job.watches_state else None,
        )
        self.callers = [caller]

    def step(self, task: Task, result: TaskResult, deadline: float) -> Iterator[Calls]:
        assert task.items is not None
        marks: Sequence[int] = range(task.start, task.stop)
        items = task.items
        if task.done:
            marks = [mark for mark in marks if mark not in task.done]
            items = [items[mark - task.start] for mark in marks]
        calls = Calls(self.callers[0], marks, [items], describe_item, task.skip, deadline, pauses=self._pauses)
        while True:
            yield calls
            result.finished = [marks[offset] for offset in calls.offsets] if self._pauses else None
            result.outputs = self._sendable(calls, result) if self._sends else calls.succeeded()[1]
            if not calls.paused:
                break
        result.stop = task.stop if self._pauses else task.start + len(calls.outputs)

    def _sendable(self, calls: Calls, result: TaskResult) -> bytes:
        with contextlib.suppress(SerializationError):
            return dumps_value(calls.succeeded()[1])
        for offset, output in zip(calls.offsets, calls.outputs, strict=True):
            try:
                dumps_value(output)
            except SerializationError as error:
                index = calls.marks[offset]
                text = f"the result for {describe_item(index)} cannot be sent from the worker. {error}"
                if not self._skips_errors:
                    raise SerializationError(text) from error
                calls.failures[offset] = f"SerializationError: {text}"
                result.errors.append((index, calls.failures[offset]))
        return dumps_value(calls.succeeded()[1])
