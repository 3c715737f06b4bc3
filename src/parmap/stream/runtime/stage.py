"""Operations as steps of a plan. Successive ones open as one stage, which runs them here or on the workers.

    input ─► positions ─► [one-to-one operations] ─► [one that batches or drops rows] ─► runs

Each operation has its own layer in a state: the position in its input, and for a batch that is partly handed out, the
batch's start and an offset. So a state does not show which operations shared a stage.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parmap.execution import Future, TaskSizer
from parmap.stream.core.cursor import (
    MOST_ROWS,
    TASK_SECONDS,
    Bookmark,
    Cursor,
    Pause,
    RowRun,
    State,
    resume,
    shorter_than_before,
)
from parmap.stream.core.operation import Operation, OperationResult
from parmap.stream.core.plan import Context, Step
from parmap.stream.core.rows import Row, Rows, each_dict
from parmap.stream.steps.stride_shard import is_among_nodes
from parmap.table.features import Feature, Features

# Slow rows that go to the workers only in batches larger than this would not be spread evenly.
_LARGEST_FUSED_BATCH = 64
_TASKS_AHEAD = 3


@dataclass(frozen=True, eq=False)
class Apply(Step):
    operation: Operation

    def describe(self) -> str:
        return self.operation.describe()

    def features(self, peek: bool) -> Features | None:
        return self.operation.features(self.inputs[0].features(peek))

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return self.operation.carried(before)

    @property
    def has_media(self) -> bool:
        return self.operation.has_media(self.inputs[0].has_media)

    @property
    def is_separable(self) -> bool:
        return not self.operation.uses_position

    @property
    def shards_by_block(self) -> bool:
        return self.operation.allows_block_order

    @property
    def holds_state(self) -> bool:
        return self.operation.holds_state

    @property
    def drops_rows(self) -> bool:
        return self.operation.drops_rows

    def open(self, context: Context, state: State) -> Cursor:
        return StageCursor(*_gather(self, in_small_tasks=context.engine.num_workers > 0), context, state)


@dataclass(frozen=True, eq=False)
class Share(Step):
    """Every `count`-th unit of its input, which a torch loader's worker takes. It has no layer in a state.

    The units are picked before the stage that ends in its input, so that stage's work is split and not repeated.
    """

    index: int
    count: int
    resumes_whole: bool = False
    """It is opened at a state of the whole sequence, and not at one that it made itself."""

    def describe(self) -> str:
        return ""

    def open(self, context: Context, state: State) -> Cursor:
        return StageCursor(*_gather(self.inputs[0]), context, state, self)

    @property
    def repeated(self) -> Step:
        """The part of the plan that each worker runs in full."""
        return _gather(self.inputs[0])[1]


def _gather(step: Step, in_small_tasks: bool = False) -> tuple[list[Operation], Step]:
    """Return the operations of the stage that ends in this step, and its input."""
    operations: list[Operation] = []
    while isinstance(step, Apply) and (not operations or step.operation.is_one_to_one):
        if in_small_tasks and operations and step.operation.is_costly and operations[-1].unit > _LARGEST_FUSED_BATCH:
            break
        operations.insert(0, step.operation)
        step = step.inputs[0]
    return operations, step


def open_last(plan: Step, context: Context, state: State) -> Cursor:
    """Open a plan for `pull_dicts`. In this process, its last row-wise functions see no row before it is asked for."""
    operations: list[Operation] = []
    lazy: list[Operation] = []
    step = below = plan
    while isinstance(step, Apply) and step.operation.is_one_to_one and not step.operation.works_ahead:
        operations.insert(0, step.operation)
        step = step.inputs[0]
        if operations[0].is_costly:
            lazy, below = operations.copy(), step
    if lazy and not context.engine.num_workers:
        return LazyStageCursor(lazy, below, context, state)
    return plan.open(context, state)


def applied(plan: Step, operation: Operation) -> Apply:
    return Apply((plan,), operation)


def before_plain_maps(plan: Step, insert: Callable[[Step], Step]) -> Step:
    """Put a step that picks or repeats rows before the last operations that cannot tell, to spare them work."""
    if isinstance(plan, Apply) and plan.operation.is_one_to_one and not plan.operation.uses_position:
        return replace(plan, inputs=(before_plain_maps(plan.inputs[0], insert),))
    return insert(plan)


@dataclass(frozen=True)
class _Origin:
    """Where a run of rows came from."""

    first: int
    before: Bookmark
    after: Callable[[int], State]

    def state_at(self, position: int) -> State:
        return self.before() if position == self.first else self.after(position - self.first)


@dataclass
class _Work:
    rows: Rows
    positions: range
    origin: _Origin
    future: Future | None = None

    @property
    def is_done(self) -> bool:
        return self.future is not None and self.future.done()


class StageCursor(Cursor):
    def __init__(
        self,
        operations: Sequence[Operation],
        source: Step,
        context: Context,
        state: State,
        share: Share | None = None,
    ) -> None:
        super().__init__(state)
        self._operations, self._engine = operations, context.engine
        self._unit = operations[-1].unit if operations else 1
        self._layers = sum(operation.is_saved for operation in operations)
        self._position: int = state["row"] if state and self._layers else 0
        self._offset: int = state.get("offset", 0) if state and self._layers else 0
        self._stride, self._to_pass = 1, 0
        if share:
            is_own = state is not None and not share.resumes_whole
            self._stride = share.count
            self._to_pass = share.index if not is_own else 0 if self._offset else share.count - 1
            self._offset = 0 if self._to_pass else self._offset
        for _ in range(self._layers):
            state = state and state["input"]
        keeps_order = not all(operation.allows_block_order for operation in operations)
        self._input = source.open(context.in_file_order() if keeps_order else context, state)
        self._is_one_to_one = share is None and all(operation.is_one_to_one for operation in operations)
        self._is_among_nodes = is_among_nodes(source)
        self._workers = self._engine.num_workers if any(operation.is_costly for operation in operations) else 0
        self._queue: deque[_Work] = deque()
        self._end: int | None = None
        self._input_has_ended = False
        self._input_error: Exception | None = None
        self._error: BaseException | None = None
        self._prefetch: Coroutine[Any, Any, _Work | None] | None = None
        """The pull of the next run of input, while it is put off."""
        least = MOST_ROWS // 8 if any(operation.works_ahead for operation in operations) else 1
        self._sizer = TaskSizer(TASK_SECONDS, max_units=MOST_ROWS, min_units=least, growth=4 if self._workers else 2)

    def expect_at_most(self, count: int) -> None:
        if self._is_one_to_one:
            self._end = self._position + count
            self._input.expect_at_most(count)

    async def discard(self, count: int) -> int:
        if not self._is_one_to_one:
            return await super().discard(count)
        passed = await self._input.discard(count)
        self._position += passed
        return passed

    async def _produce(self, want: int) -> RowRun | None:
        while self._error is None:
            await self._fill_queue(want)
            if not self._queue:
                self._error = self._input_error
                break
            while self._workers and not self._queue[0].is_done:
                await Pause.FOR_WORKERS
            work = self._queue.popleft()
            outcome, seconds = self._engine.outcome(self._operations, work.rows, work.positions, work.future)
            self._error = outcome.error
            if self._error is None and outcome.used < len(work.rows):
                rest = _Work(work.rows[outcome.used :], work.positions[outcome.used :], work.origin)
                self._queue.appendleft(self._started(rest))
            # Without workers, the consumer says how many rows it wants. But a strict filter must not crawl through its
            # input at the pace at which its few rows are asked for, so runs grow for as long as they give none.
            if outcome.rows and not self._workers:
                self._sizer.reset()
            elif outcome.used:
                self._sizer.record(outcome.used, seconds)
            if run := self._run_of(work, outcome):
                return run
            await Pause.NO_ROWS_YET
        if self._error is not None:
            raise self._error
        return None

    async def _fill_queue(self, want: int) -> None:
        """Keep the workers busy, or without any, get one run. An error waits until the rows before it are out."""
        queue, workers = self._queue, self._workers
        if workers:
            self._engine.poll()
        while not self._input_has_ended and len(queue) < max(1, _TASKS_AHEAD * workers):
            if len(queue) > workers and queue[0].is_done:
                break
            self._prefetch = self._prefetch or self._cut_work(max(1 if workers else want, self._sizer.units()))
            try:
                work = resume(self._prefetch)
            except Exception as error:
                work, self._input_error = None, error
            if isinstance(work, Pause):
                if queue and queue[0].is_done:
                    break
                await work
                continue
            self._prefetch = None
            if work is None:
                self._input_has_ended = True
            else:
                queue.append(self._started(work))

    def _started(self, work: _Work) -> _Work:
        if self._workers:
            work.future = self._engine.submit(self._operations, work.rows, work.positions)
        return work

    async def _cut_work(self, size: int) -> _Work | None:
        unit, stride = self._unit, self._stride
        if unit > 1:
            while self._to_pass:
                await self._pull(unit, unit)
                self._to_pass -= 1
            # Here, a batch that is mapped before it is needed would be mapped again after a resume.
            work = await self._pull(size if self._workers and stride == 1 else unit, unit)
            self._to_pass = stride - 1
            return work
        if self._end is not None and (size := min(size, self._end - self._position)) <= 0:
            return None
        while work := await self._pull(size * stride, 1):
            passed, self._to_pass = self._to_pass, (self._to_pass - len(work.rows)) % stride
            if stride == 1:
                return work
            if passed < len(work.rows):
                return _Work(work.rows[passed::stride], work.positions[passed::stride], work.origin)
        return None

    async def _pull(self, size: int, unit: int) -> _Work | None:
        first, before = self._position, self._input.bookmark
        if not (run := await self._input.pull(size, unit)):
            return None
        self._position += len(run.rows)
        return _Work(run.rows, range(first, self._position), _Origin(first, before, run.after))

    def _run_of(self, work: _Work, outcome: OperationResult) -> RowRun | None:
        offset, self._offset = self._offset, 0
        if outcome.error is None and offset and (not outcome.totals or offset >= outcome.totals[0]):
            raise shorter_than_before("a batch")
        if self._is_among_nodes and outcome.totals is not None and len(outcome.rows) != outcome.used:
            self._engine.counts_may_differ(self._operations[-1])
        if len(outcome.rows) <= offset:
            return None
        after = _States(work.positions, work.origin, outcome.ends, outcome.totals, self._unit, self._layers, offset)
        return RowRun(outcome.rows[offset:] if offset else outcome.rows, after)

    def close(self) -> None:
        if self._prefetch is not None:
            self._prefetch.close()
        for work in self._queue:
            self._engine.cancel(work.future)
        self._queue.clear()
        self._input.close()


class LazyStageCursor(StageCursor):
    """For one-to-one operations at the end of a plan: works on each row only when the loop reaches it."""

    async def pull_dicts(self, want: int) -> tuple[Iterable[Row], Callable[[int], State]] | None:
        if not (work := await self._pull(want, 1)):
            return None
        rows = self._engine.each(self._operations, each_dict(work.rows), work.positions)
        return rows, _States(work.positions, work.origin, None, None, 1, self._layers, 0)


@dataclass(frozen=True)
class _States:
    """The states within what one run of rows gave. See `OperationResult` for `ends` and `totals`."""

    positions: range
    origin: _Origin
    ends: list[int] | None
    totals: list[int] | None
    unit: int
    layers: int
    dropped: int

    def __call__(self, count: int) -> State:
        count += self.dropped
        index = count - 1 if self.totals is None else bisect_left(self.totals, count)
        last = index if self.ends is None else self.ends[index] - 1
        position, offset = self.positions[last] + 1, 0
        if self.totals is not None and count < self.totals[index]:
            position = self.positions[last // self.unit * self.unit]
            offset = count - (self.totals[index - 1] if index else 0)
        state: Any = self.origin.state_at(position)
        for _ in range(self.layers):
            state = {"row": position, "input": state}
        return {**state, "offset": offset} if offset else state
