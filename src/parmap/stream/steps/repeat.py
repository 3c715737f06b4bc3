"""`repeat`: the same sequence several times, or without end."""

from dataclasses import dataclass

from parmap.stream.core.cursor import Cursor, OneInputCursor, RowRun, State
from parmap.stream.core.plan import Context, Step


@dataclass(frozen=True, eq=False)
class Repeat(Step):
    times: int | None

    shards_by_block = True

    def describe(self) -> str:
        return f"repeat({self.times})"

    @property
    def is_separable(self) -> bool:
        # Without an end, the rows of a small part would come round more often than those of a large one.
        return self.times is not None

    def open(self, context: Context, state: State) -> Cursor:
        return _RepeatCursor(self, context, state)


class _RepeatCursor(OneInputCursor):
    def __init__(self, step: Repeat, context: Context, state: State) -> None:
        super().__init__(step.inputs[0].open(context, state and state["input"]), state)
        self._step, self._context = step, context
        self._round: int = state["round"] if state else 0
        self._has_rows = state is not None

    async def _produce(self, want: int) -> RowRun | None:
        while self._round != self._step.times:
            if run := await self._input.pull(want):
                self._has_rows = True
                return self._labelled(run)
            self._round += 1
            if not self._has_rows or self._round == self._step.times:
                break
            self._input.close()
            self._input, self._has_rows = self._step.inputs[0].open(self._context, None), False
        return None

    def _labelled(self, run: RowRun) -> RowRun:
        number, after = self._round, run.after
        return RowRun(run.rows, lambda count: {"round": number, "input": after(count)})
