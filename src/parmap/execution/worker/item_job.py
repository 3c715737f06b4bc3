"""The job of `imap`: a function of plain objects, which travel with their tasks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from parmap.errors import SerializationError
from parmap.execution.interface.job import Job, Task, TaskResult, Worker, check_call_keywords
from parmap.execution.protocol.messages import dumps_value
from parmap.execution.worker.calls import Caller, Calls, is_async
from parmap.execution.worker.runner import Processor, Runner

_ASYNC_ITEMS = 128


def describe_item(index: int) -> str:
    return f"item {index:,}"


@dataclass
class ItemJob(Job):
    """A task's `outputs` are a list. From a worker they come as bytes, so that one that cannot travel can be named."""

    function: Callable[..., Any]
    setup: Callable[[], Any] | None = None
    seed: int | None = None
    on_error: str = "raise"
    timeout: float | None = None
    watches_state: bool = False

    def __post_init__(self) -> None:
        check_call_keywords(self.function, self.setup, self.seed)
        self.min_units = _ASYNC_ITEMS if is_async(self.function) and self.seed is None else 1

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
        self._skips_errors, self._sends = job.on_error == "skip", worker.rank is not None
        caller = Caller(
            job.function,
            worker,
            setup=job.setup,
            seed=job.seed,
            on_error=job.on_error,
            timeout=job.timeout,
            watched=job.roots() if job.watches_state else None,
        )
        self.callers = [caller]

    def step(self, task: Task, result: TaskResult, deadline: float) -> Iterator[Calls]:
        assert task.items is not None
        calls = Calls(self.callers[0], range(task.start, task.stop), [task.items], describe_item, task.skip, deadline)
        yield calls
        result.stop += len(calls.outputs)
        result.outputs = calls.succeeded()
        if self._sends:
            try:
                result.outputs = dumps_value(result.outputs)
            except SerializationError:
                self._drop_unsendable(calls, result)
                result.outputs = dumps_value(calls.succeeded())

    def _drop_unsendable(self, calls: Calls, result: TaskResult) -> None:
        for offset, output in enumerate(calls.outputs):
            try:
                dumps_value(output)
            except SerializationError as error:
                index = calls.marks[offset]
                text = f"the result for {describe_item(index)} cannot be sent from the worker. {error}"
                if not self._skips_errors:
                    raise SerializationError(text) from error
                calls.failures[offset] = f"SerializationError: {text}"
                result.errors.append((index, calls.failures[offset]))
