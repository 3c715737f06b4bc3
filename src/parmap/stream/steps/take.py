"""`take`: the first rows."""

from dataclasses import dataclass

from parmap.stream.core.cursor import Cursor, OneInputCursor, RowRun, State
from parmap.stream.core.plan import Context, Step


@dataclass(frozen=True, eq=False)
class Take(Step):
    count: int

    def describe(self) -> str:
        return f"take({self.count})"

    def open(self, context: Context, state: State) -> Cursor:
        return _TakeCursor(self, context, state)


class _TakeCursor(OneInputCursor):
    def __init__(self, step: Take, context: Context, state: State) -> None:
        super().__init__(step.inputs[0].open(context.pinned(), state and state["input"]), state)
        self._count = step.count
        self._taken: int = state["taken"] if state else 0
        self._input.expect_at_most(self._count - self._taken)

    async def _produce(self, want: int) -> RowRun | None:
        taken = self._taken
        if taken >= self._count or not (run := await self._input.pull(min(want, self._count - taken))):
            return None
        self._taken += len(run.rows)
        after = run.after
        return RowRun(run.rows, lambda count: {"taken": taken + count, "input": after(count)})
