"""`imap` and `explain`: the engine for plain objects."""

import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, Self, cast

from parmap.alerts import warn
from parmap.errors import SerializationError
from parmap.execution.interface.job import Task, TaskResult
from parmap.execution.interface.policy import CallPolicy, RetryOn
from parmap.execution.interface.report import Report, RowError
from parmap.execution.options import Backend, RunOptions
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.scheduler.results import completed, item_tasks
from parmap.execution.scheduler.scheduler import Scheduler, workers_for
from parmap.execution.worker.item_job import ItemJob, describe_item
from parmap.introspect import state_warning
from parmap.progress import Progress

# Iterating these takes no time and no new memory, so their tasks can be large.
_IN_MEMORY, _MOST_ITEMS = (list, tuple, range), 16_384


class Results(chain[Any]):
    """What `imap` returns. The workers end when it is exhausted, closed or dropped."""

    _scheduler: Scheduler
    _errors: list[RowError]
    _outputs: Generator[list[Any], None, None]

    def __new__(cls, job: ItemJob, scheduler: Scheduler, tasks: Iterator[Task], bar: Callable[[], Any]) -> Self:
        errors: list[RowError] = []
        # The generator holds no reference to this object, so dropping it ends the workers without a collection.
        outputs = _outputs(job, scheduler, tasks, errors, bar)
        # A `__next__` in Python would cost more than a light function does.
        self = cast(Self, cls.from_iterable(outputs))
        self._scheduler, self._errors, self._outputs = scheduler, errors, outputs
        return self

    @property
    def report(self) -> Report:
        """How it has run so far. For example, `results.report.errors` lists the items that were skipped."""
        return replace(self._scheduler.report(), errors=list(self._errors))

    def close(self) -> None:
        """End the workers now, as in `first = next(results); results.close()`. A `with` block does the same."""
        self._outputs.close()
        deque(self, 0)  # The rest of the last task's results.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _outputs(
    job: ItemJob, scheduler: Scheduler, tasks: Iterator[Task], errors: list[RowError], open_bar: Callable[[], Any]
) -> Generator[list[Any], None, None]:
    warned_of_state = False
    in_order = _InOrder() if job.pauses and job.ordered else None
    with scheduler, open_bar() as bar:
        tick = bar and (lambda: bar.update(0))
        for task, result in completed(scheduler, tasks, ordered=job.ordered, tick=tick):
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
            if bar is not None:
                bar.update(len(outputs) + len(skipped))
            yield outputs if in_order is None else list(in_order.add(result, outputs))


class _InOrder:
    """Holds back the outputs of async calls that ended before an earlier one."""

    def __init__(self) -> None:
        self._early: dict[int, list[Any]] = {}
        self._next = 0

    def add(self, result: TaskResult, outputs: list[Any]) -> Iterator[Any]:
        """Take a result in, and yield the outputs whose turn has come."""
        skipped, values = dict(result.errors), iter(outputs)
        self._early |= {index: [] if index in skipped else [next(values)] for index in result.finished or ()}
        while self._next in self._early:
            self._next += 1
            yield from self._early.pop(self._next - 1)


def imap(
    function: Callable[..., Any],
    iterable: Iterable[Any],
    *,
    num_proc: int | Literal["auto"] | None = None,
    backend: Backend = None,
    start_method: str | None = None,
    serializer: str | None = None,
    setup: Callable[..., Any] | None = None,
    retries: int = 2,
    timeout: float | None = None,
    on_error: str = "raise",
    seed: int | None = None,
    retry_on: RetryOn = None,
    max_concurrency: int | None = None,
    rate_limit: float | None = None,
    ordered: bool = True,
    desc: str | None = None,
) -> Results:
    """Yield `function(item)` for each item, computed on `num_proc` workers: in order, or else as they finish.

    It is lazy and bounded: workers start at the first `next`, and stay a few chunks ahead, so the iterable may be
    endless. Behind a slow item, up to 128 MB of later ones may wait. `desc` shows a progress bar with that label.
    The other keywords are those of `Dataset.map`. The iterator has a `.report` and a `.close()`.

        for length in parmap.imap(lambda path: len(open(path).read()), paths, num_proc=4):
            print(length)
    """
    policy = CallPolicy.of(retry_on, max_concurrency, rate_limit)
    options = RunOptions(num_proc, backend, start_method, serializer, retries, timeout, on_error, policy=policy)
    job = ItemJob(function, setup, seed, on_error, timeout, not options.is_one_sequence(), policy, ordered)
    units, items, is_slow = _length(iterable), iter(iterable), type(iterable) not in _IN_MEMORY
    job.max_units = job.max_units if is_slow else max(job.max_units, _MOST_ITEMS)
    bar = nullcontext if desc is None else lambda: Progress(units, desc, unit="items")
    scheduler = Scheduler(job, options, units, eager=True)
    return Results(job, scheduler, item_tasks(items, scheduler.task_size, may_be_slow=is_slow), bar)


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, OverflowError):  # A torch loader has __len__ even where it has no length.
        return None


def explain(
    function: Callable[..., Any],
    *,
    num_proc: int | Literal["auto"] | None = None,
    backend: Backend = None,
    start_method: str | None = None,
    serializer: str | None = None,
    setup: Callable[..., Any] | None = None,
    timeout: float | None = None,
) -> Report:
    """Tell which backend, start method and serializer a map would use, and why. It starts and calls nothing.

    A function that cannot travel raises the same `SerializationError` as the map would.

        print(parmap.explain(clean, num_proc=4))
    """
    options = RunOptions(num_proc, backend, start_method, serializer, timeout=timeout)
    plan = make_plan(options)
    pool = workers_for(ItemJob(function, setup), options, plan)
    return Report(plan.backend, plan.start_method, pool.serializer, plan.workers, pool.reasons)
