"""One pass over a plan, and its position."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any

from parmap.alerts import warn
from parmap.contexts import contextmanager
from parmap.execution import RunOptions, TaskSizer
from parmap.execution.interface.policy import CallPolicy
from parmap.execution.interface.shortcut import ShortcutError
from parmap.stream.core.cursor import MOST_ROWS, TASK_SECONDS, Cursor, State
from parmap.stream.core.plan import Context, Step, rewrite, walk
from parmap.stream.core.rows import Rows
from parmap.stream.runtime.engine import IterationLog, PlanEngine
from parmap.stream.runtime.splitting import for_loader_worker, repeated_functions
from parmap.stream.runtime.stage import Apply, Share, applied, open_last
from parmap.stream.runtime.state import Checkpoint
from parmap.stream.steps.decode import Decode
from parmap.stream.steps.function import FunctionOperation


class StreamPosition:
    """How far an iterator has come. The stream keeps this and not the iterator, so dropping that ends the workers."""

    __slots__ = ("_after", "_earlier", "count", "is_finished", "loader", "log", "start")

    def __init__(self, start: Checkpoint) -> None:
        self.start, self.loader = start, start.loader
        self.log = IterationLog()
        self.count = 0
        """How many rows of the current run are handed out."""
        self.is_finished = start.is_finished
        self._after: Callable[[int], State] | None = None
        self._earlier: tuple[Callable[[int], State] | None, int] = None, 0

    def enter(self, after: Callable[[int], State]) -> None:
        if self.count:
            self._earlier = self._after, self.count
        self.count, self._after = 0, after

    def checkpoint(self) -> Checkpoint:
        after, count = (self._after, self.count) if self.count else self._earlier
        if after is None:
            return replace(self.start, is_finished=self.is_finished)
        return Checkpoint(self.start.epoch, after(count), self.is_finished, self.loader)


class Iteration:
    """`share` is the index and number of the torch loader's workers, inside one of them."""

    def __init__(
        self, plan: Step, options: RunOptions, progress: StreamPosition, share: tuple[int, int] | None
    ) -> None:
        self._progress, self._options = progress, options
        self._plan = self._within_limits(self._part(plan, share if share and share[1] > 1 else None), share or (0, 1))

    def _within_limits(self, plan: Step, share: tuple[int, int]) -> Step:
        """Give each function this process's part of its limits, and have no more workers than any of them allows."""
        limited = {
            operation: replace(operation, policy=operation.policy.for_loader_worker(*share))
            for step in walk(plan)
            if isinstance(step, Apply)
            and isinstance(operation := step.operation, FunctionOperation)
            and operation.policy
        }
        retry_on = tuple(error for operation in limited for error in operation.policy.retry_on)  # For timeouts.
        most = min(filter(None, (operation.policy.max_concurrency for operation in limited.values())), default=None)
        self._options = replace(self._options, policy=CallPolicy(retry_on, most))

        def with_part(step: Step) -> Step:
            if isinstance(step, Apply) and isinstance(step.operation, FunctionOperation):
                return replace(step, operation=limited.get(step.operation, step.operation))
            return step

        return rewrite(plan, with_part) if limited and share[1] > 1 else plan

    def _part(self, plan: Step, share: tuple[int, int] | None) -> Step:
        start = self._progress.start
        if start.loader and start.loader[:2] != share:
            now = f"worker {share[0]} of {share[1]}" if share else "the whole stream"
            raise ValueError(
                f"This state is from worker {start.loader[0]} of a DataLoader with {start.loader[1]} workers, and "
                f"cannot resume {now}. Use the same num_workers. With with_workers instead, the number may change."
            )
        if share is None:
            return plan
        # A position in the whole sequence means nothing to a part of the plan, so then only the last stage is split.
        resumes_whole = start.position is not None and start.loader is None
        is_late = resumes_whole or bool(start.loader and start.loader[2])
        self._progress.loader = *share, is_late
        plan = Share((plan,), *share, resumes_whole) if is_late else for_loader_worker(plan, *share)
        if share[0] == 0 and (repeated := repeated_functions(plan)):
            warn(
                f"Each of the DataLoader's {share[1]} workers runs {', '.join(repeated)} on all rows, because there "
                "are too few shards or a later step depends on position. Unless it gives the same rows in each, rows "
                f"are lost and repeated. Use stream.with_workers({share[1]}) and num_workers=0 instead.",
                RuntimeWarning,
            )
        if workers := self._options.workers():
            self._options = replace(self._options, num_proc=-(-workers // share[1]))
        return plan

    @contextmanager
    def _opened(
        self, opener: Callable[[Step, Context, State], Cursor], decodes: bool, is_peek: bool = False
    ) -> Iterator[tuple[PlanEngine, Cursor]]:
        """Open the plan after the last row that was handed out.

        If a shortcut proves wrong, this ends the `with` block quietly. The rows that were made ahead go with the
        cursor, and the caller opens the plan again.
        """
        plan, start = self._plan, self._progress.checkpoint()
        plan = applied(plan, Decode()) if decodes and plan.has_media else plan
        engine = PlanEngine(plan, self._options, start.epoch, self._progress.log)
        try:
            with engine, closing(opener(plan, Context(engine, start.epoch, is_peek=is_peek), start.position)) as cursor:
                yield engine, cursor
        except ShortcutError as error:
            engine.give_up_shortcut(error)
            self._options = replace(self._options, shortcuts=False)
        else:
            self._progress.is_finished = True

    def rows(
        self, present: Callable[[Any], Any] | None = None, *, decodes: bool = True, peeked: int = 0
    ) -> Generator[Any, None, None]:
        # Long runs are fast. Short ones keep a slow step from holding back the rows that it has done.
        progress, sizer = self._progress, TaskSizer(TASK_SECONDS, max_units=MOST_ROWS, growth=2)
        while not progress.is_finished:
            with self._opened(open_last, decodes, peeked > 0) as (engine, cursor):
                if peeked:
                    cursor.expect_at_most(peeked)
                while True:
                    want, began = sizer.units(), perf_counter()
                    if not (pulled := engine.run(cursor.pull_dicts(want))):
                        break
                    sizer.record(want, perf_counter() - began)
                    rows, after = pulled
                    progress.enter(after)
                    # Not map(), which would take a StopIteration from a transform for the end of the run.
                    for progress.count, row in enumerate((present(row) for row in rows) if present else rows, 1):
                        yield row
                    # Freed now, the values' memory is still in the processor's cache when the next ones need it.
                    del rows, pulled

    def batches(
        self, size: int, drops_last: bool, present: Callable[[Rows], Any], *, decodes: bool = True
    ) -> Generator[Any, None, None]:
        progress = self._progress
        # Without workers, `present` decodes the media, and so fetches those of a whole batch together.
        decodes = decodes and self._options.workers() > 0
        while not progress.is_finished:
            with self._opened(lambda plan, context, state: plan.open(context, state), decodes) as (engine, cursor):
                while (run := engine.run(cursor.pull(size, unit=size))) and not (drops_last and len(run.rows) < size):
                    batch = present(run.rows)
                    progress.enter(run.after)
                    progress.count = len(run.rows)
                    yield batch
