"""`imap` and `explain`: the engine for plain objects."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from parmap.alerts import warn
from parmap.errors import SerializationError
from parmap.execution.interface.executor import Executor
from parmap.execution.interface.job import Job, Stopped, Task, Worker
from parmap.execution.interface.report import Report, RowError
from parmap.execution.options import RunOptions
from parmap.execution.protocol.messages import dumps_value, loads_value
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.scheduler.results import completed, item_tasks
from parmap.execution.scheduler.scheduler import Scheduler
from parmap.execution.scheduler.worker_pool import WorkerPool
from parmap.execution.worker.calls import Caller, Calls, is_async
from parmap.introspect import StateWatch

_ASYNC_ITEMS = 128


class _Chunk(NamedTuple):
    outputs: Any
    """A list, which comes from a worker as bytes, so that a result that cannot travel is known by its item."""
    errors: list[RowError]
    changed: str | None = None


@dataclass
class _ItemJob(Job):
    function: Callable[..., Any]
    setup: Callable[[], Any] | None = None
    seed: int | None = None
    on_error: str = "raise"
    timeout: float | None = None
    watches_state: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"the function must be callable, not {type(self.function).__name__}")
        if self.setup is not None and not callable(self.setup):
            raise TypeError(f"setup must be callable, not {type(self.setup).__name__}")
        if self.seed is not None and (isinstance(self.seed, bool) or not hasattr(self.seed, "__index__")):
            raise TypeError(f"seed must be None or a whole number, not {self.seed!r}")
        self.min_units = _ASYNC_ITEMS if is_async(self.function) and self.seed is None else 1

    def roots(self) -> Mapping[str, object]:
        return {"function": self.function} | ({} if self.setup is None else {"setup": self.setup})

    def open(self, worker: Worker) -> "_ItemRunner":
        return _ItemRunner(self, worker)

    def locate(self, task: Task, mark: int) -> str:
        return _describe(mark)

    def span(self, task: Task) -> str:
        return _describe(task.start) if task.stop - task.start == 1 else f"items {task.start:,}-{task.stop - 1:,}"


def _describe(index: int) -> str:
    return f"item {index:,}"


class _ItemRunner:
    def __init__(self, job: _ItemJob, worker: Worker) -> None:
        self._job = job
        self._sends = worker.rank is not None
        self._caller = Caller(
            job.function, worker, setup=job.setup, seed=job.seed, on_error=job.on_error, timeout=job.timeout
        )
        self._watch = StateWatch({"function": job.function}) if job.watches_state else None

    def __call__(self, task: Task) -> tuple[int, _Chunk | Stopped]:
        assert task.items is not None
        marks, deadline = range(task.start, task.stop), time.perf_counter() + task.budget
        calls = self._caller.run(
            marks, [task.items], describe=_describe, skip=task.skip, deadline=deadline, holds_error=True
        )
        if calls.error is not None and not calls.outputs:
            raise calls.error
        chunk = self._pack(task, calls)
        return task.start + len(calls.outputs), chunk if calls.error is None else Stopped(chunk, calls.error)

    def _pack(self, task: Task, calls: Calls) -> _Chunk:
        outputs: Any = _without(calls.outputs, calls.failures)
        if self._sends:
            try:
                outputs = dumps_value(outputs)
            except SerializationError:
                self._drop_unsendable(task.start, calls.outputs, calls.failures)
                outputs = dumps_value(_without(calls.outputs, calls.failures))
        errors = [RowError(task.start + offset, message) for offset, message in sorted(calls.failures.items())]
        return _Chunk(outputs, errors, None if self._watch is None else self._watch.changed())

    def close(self) -> None:
        self._caller.close()

    def _drop_unsendable(self, start: int, outputs: list[Any], failures: dict[int, str]) -> None:
        for offset, output in enumerate(outputs):
            try:
                dumps_value(output)
            except SerializationError as error:
                text = f"the result for {_describe(start + offset)} cannot be sent from the worker. {error}"
                if self._job.on_error != "skip":
                    raise SerializationError(text) from error
                failures[offset] = f"SerializationError: {text}"


def _without(outputs: list[Any], failures: Mapping[int, str]) -> list[Any]:
    return [output for offset, output in enumerate(outputs) if offset not in failures] if failures else outputs


class Results(Iterator[Any]):
    """What `imap` returns. The workers end when it is exhausted, closed or dropped."""

    def __init__(self, job: _ItemJob, scheduler: Scheduler, items: Iterator[Any]) -> None:
        self._scheduler = scheduler
        self._errors: list[RowError] = []
        # The generator holds no reference to this object, so dropping it ends the workers without a collection.
        self._outputs = _outputs(job, scheduler, items, self._errors)

    def __next__(self) -> Any:
        return next(self._outputs)

    @property
    def report(self) -> Report:
        """How it has run so far. For example, `results.report.errors` lists the items that were skipped."""
        return replace(self._scheduler.report(), errors=list(self._errors))

    def close(self) -> None:
        """End the workers now, as in `first = next(results); results.close()`. A `with` block does the same."""
        self._outputs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _outputs(
    job: _ItemJob, scheduler: Scheduler, items: Iterator[Any], errors: list[RowError]
) -> Generator[Any, None, None]:
    warned_of_state = False
    with scheduler:
        for task, (outputs, skipped, changed) in completed(
            scheduler, item_tasks(items, scheduler.task_size), ordered=True
        ):
            if skipped and not errors:
                text = f"{_describe(skipped[0].index)} was skipped: {skipped[0].message}"
                warn(f"{text}\n.report.errors lists all skipped items.", RuntimeWarning)
            errors += skipped
            if changed and not warned_of_state:
                warned_of_state = True
                text = f"the function changes {changed}. Each worker has its own copy, so results depend on num_proc."
                warn(text, RuntimeWarning)
            if isinstance(outputs, bytes):
                try:
                    outputs = loads_value(outputs)
                except Exception as error:
                    raise SerializationError(f"a result for {job.span(task)} cannot be unpickled: {error!r}") from error
            yield from outputs


def imap(
    function: Callable[..., Any],
    iterable: Iterable[Any],
    *,
    num_proc: int | Literal["auto"] | None = None,
    backend: str | Executor | None = None,
    start_method: str | None = None,
    serializer: str | None = None,
    setup: Callable[[], Any] | None = None,
    retries: int = 2,
    timeout: float | None = None,
    on_error: str = "raise",
    seed: int | None = None,
) -> Results:
    """Yield `function(item)` for each item, in order, computed on `num_proc` workers.

    It is lazy and bounded: workers start at the first `next`, and stay a few chunks ahead, so the iterable may be
    endless. The keywords are those of `Dataset.map`. The iterator has a `.report` and a `.close()`.

        for length in parmap.imap(lambda path: len(open(path).read()), paths, num_proc=4):
            print(length)
    """
    options = RunOptions(num_proc, backend, start_method, serializer, retries, timeout, on_error)
    job = _ItemJob(function, setup, seed, on_error, timeout, watches_state=options.workers() > 1)
    units, items = _length(iterable), iter(iterable)
    return Results(job, Scheduler(job, options, units, eager=True), items)


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, OverflowError):  # A torch loader has __len__ even where it has no length.
        return None


def explain(
    function: Callable[..., Any],
    *,
    num_proc: int | Literal["auto"] | None = None,
    backend: str | Executor | None = None,
    start_method: str | None = None,
    serializer: str | None = None,
    setup: Callable[[], Any] | None = None,
    timeout: float | None = None,
) -> Report:
    """Tell which backend, start method and serializer a map would use, and why. It starts and calls nothing.

    A function that cannot travel raises the same `SerializationError` as the map would.

        print(parmap.explain(clean, num_proc=4))
    """
    options = RunOptions(num_proc, backend, start_method, serializer, timeout=timeout)
    plan = make_plan(options)
    crew = WorkerPool(_ItemJob(function, setup), options, plan)
    return Report(plan.backend, plan.start_method, crew.serializer, plan.workers, crew.reasons)
