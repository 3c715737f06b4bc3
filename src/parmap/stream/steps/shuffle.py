"""`shuffle`: the sources permute their blocks and read several at once, and this step permutes each window of rows.

Windows do not overlap, unlike HF's rolling buffer. That is what lets a state be the start of one window and an offset.
"""

from dataclasses import dataclass, replace

from parmap.stream.core.cursor import Cursor, OneInputCursor, RowRun, State, shorter_than_before
from parmap.stream.core.plan import BlockOrder, Context, Step
from parmap.stream.core.randomness import Seed, permutation
from parmap.stream.core.rows import as_dicts

_BLOCKS, _WINDOWS = 0, 1


@dataclass(frozen=True, eq=False)
class Shuffle(Step):
    seed: Seed
    window: int
    max_open: int

    is_separable = True

    def describe(self) -> str:
        return f"shuffle(seed={self.seed}, buffer_size={self.window}, max_buffer_input_shards={self.max_open})"

    def open(self, context: Context, state: State) -> Cursor:
        if context.is_peek:
            return self.inputs[0].open(context, None)
        order = BlockOrder(self.seed.value, (context.epoch, _BLOCKS), self.max_open, self.window)
        source = self.inputs[0].open(replace(context, block_order=order), state and state["input"])
        return _ShuffleCursor(self, source, context.epoch, state)


class _ShuffleCursor(OneInputCursor):
    def __init__(self, step: Shuffle, source: Cursor, epoch: int, state: State) -> None:
        super().__init__(source, state)
        self._step, self._epoch = step, epoch
        self._number: int = state["window"] if state else 0
        self._offset: int = state["offset"] if state else 0

    async def _produce(self, want: int) -> RowRun | None:
        number, offset, start = self._number, self._offset, self._input.bookmark
        if not (run := await self._input.pull(self._step.window, unit=self._step.window)):
            return None
        rows, end = as_dicts(run.rows), self._input.bookmark
        size = len(rows)
        if size <= offset:
            raise shorter_than_before("a shuffle's window")
        order = permutation(size, self._step.seed.value, (self._epoch, _WINDOWS, number))
        self._number, self._offset = number + 1, 0

        def after(count: int) -> State:
            if offset + count == size:
                return {"window": number + 1, "offset": 0, "input": end()}
            return {"window": number, "offset": offset + count, "input": start()}

        return RowRun([rows[index] for index in order[offset:]], after)
