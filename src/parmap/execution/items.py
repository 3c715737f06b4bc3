"""`imap` and `explain`: the engine for plain objects."""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, Self

from parmap.alerts import warn
from parmap.errors import SerializationError
from parmap.execution.interface.executor import Executor
from parmap.execution.interface.report import Report, RowError
from parmap.execution.options import RunOptions
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.scheduler.results import completed, item_tasks
from parmap.execution.scheduler.scheduler import Scheduler
from parmap.execution.scheduler.worker_pool import WorkerPool
from parmap.execution.worker.item_job import ItemJob, describe_item
from parmap.introspect import state_warning


class Results(Iterator[Any]):
    """What `imap` returns. The workers end when it is exhausted, closed or dropped."""

    def __init__(self, job: ItemJob, scheduler: Scheduler, items: Iterator[Any]) -> None:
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
    job: ItemJob, scheduler: Scheduler, items: Iterator[Any], errors: list[RowError]
) -> Generator[Any, None, None]:
    warned_of_state = False
    with scheduler:
        for task, result in completed(scheduler, item_tasks(items, scheduler.task_size), ordered=True):
            outputs, skipped = result.outputs, [RowError(*error) for error in result.errors]
            if skipped and not errors:
                text = f"{describe_item(skipped[0].index)} was skipped: {skipped[0].message}"
                warn(f"{text}\n.report.errors lists all skipped items.", RuntimeWarning)
            errors += skipped
            if result.state and not warned_of_state and (warning := state_warning(result.state)):
                warned_of_state = True
                warn(warning, RuntimeWarning)
            if isinstance(outputs, bytes):
                try:
                    outputs = pickle.loads(outputs)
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
    job = ItemJob(function, setup, seed, on_error, timeout, watches_state=options.workers() > 1)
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
    pool = WorkerPool(ItemJob(function, setup), options, plan)
    return Report(plan.backend, plan.start_method, pool.serializer, plan.workers, pool.reasons)
