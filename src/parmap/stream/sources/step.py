"""The leaf of a plan. It decides in what order blocks are read; a `BlockReader` knows what is in them."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from parmap.stream.core.cursor import Cursor, RowRun, State
from parmap.stream.core.plan import Context, Step
from parmap.stream.core.randomness import permutation
from parmap.stream.core.reader import BlockReader, ChunkConverter, OpenBlock
from parmap.stream.core.round_robin import RoundRobinCursor
from parmap.table.features import Features


@dataclass(frozen=True, eq=False)
class SourceStep(Step):
    reader: BlockReader
    picked: range | None = None
    """The blocks that a shard keeps."""

    @property
    def blocks(self) -> range:
        return range(self.reader.num_blocks) if self.picked is None else self.picked

    def describe(self) -> str:
        picked = self.picked
        part = "" if picked is None else f", blocks {picked.start}:{picked.stop}:{picked.step}"
        return self.reader.describe() + part

    def features(self, peek: bool) -> Features | None:
        return self.reader.features(peek)

    @property
    def has_media(self) -> bool:
        return self.reader.has_media

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    @property
    def is_separable(self) -> bool:
        return True

    def open(self, context: Context, state: State) -> Cursor:
        return _SourceCursor(self, None, context, state)


@dataclass(frozen=True, eq=False)
class SourcePart(SourceStep):
    """Some rows of some blocks. It is made when a plan is opened, and is in none that is stored."""

    rows: Mapping[int, range] = field(kw_only=True)

    def open(self, context: Context, state: State) -> Cursor:
        return _SourceCursor(self, self.rows, context, state)


class _SourceCursor(Cursor):
    def __init__(self, step: SourceStep, rows: Mapping[int, range] | None, context: Context, state: State) -> None:
        super().__init__(state)
        self._step, self._rows, self._context, self._state = step, rows, context, state
        self._converter = step.reader.converter(state and state.get("types"))
        self._blocks: RoundRobinCursor | None = None

    def _open_blocks(self) -> RoundRobinCursor:
        reader, order, engine = self._step.reader, self._context.block_order, self._context.engine
        blocks: Sequence[int] = self._step.blocks if self._rows is None else list(self._rows)
        ahead = engine.num_workers if reader.runs_on_workers and not self._context.is_peek else 0
        if order is None:
            return RoundRobinCursor(blocks, self._open_block, self._state, ahead=ahead)
        blocks = [blocks[index] for index in permutation(len(blocks), order.seed, order.key)]
        max_open = max(1, min(order.max_open, len(blocks)))
        turn = max(1, order.window // max_open)
        return RoundRobinCursor(
            blocks, self._open_block, self._state, max_open=max_open, turn=lambda _: turn, ahead=ahead
        )

    def _open_block(self, block: int, state: State) -> Cursor:
        rows = range(sys.maxsize) if self._rows is None else self._rows[block]
        rows = range(state or rows.start, rows.stop)
        chunks = self._context.engine.open_block(self._step.reader, block, rows.start, self._context.epoch)
        return _BlockCursor(chunks, self._converter, block, rows, state)

    async def _produce(self, want: int) -> RowRun | None:
        self._blocks = self._blocks or self._open_blocks()
        if not (run := await self._blocks.pull(want)) or (types := self._converter.saved()) is None:
            return run
        after = run.after
        return RowRun(run.rows, lambda count: {**after(count), "types": types})

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()


class _BlockCursor(Cursor):
    """Its state is the number of the block's next row."""

    def __init__(self, chunks: OpenBlock, converter: ChunkConverter, block: int, rows: range, state: State) -> None:
        super().__init__(state)
        self._chunks, self._converter, self._block = chunks, converter, block
        self._row, self._stop = rows.start, rows.stop

    async def _produce(self, want: int) -> RowRun | None:
        if self._row == self._stop or (chunk := await self._chunks.pull(want)) is None:
            return None
        first = self._row
        rows = self._converter.rows(chunk, is_first=self._block == first == 0)
        if len(rows) > self._stop - first:
            rows = rows[: self._stop - first]
        self._row += len(rows)
        return RowRun(rows, lambda count: first + count)

    def close(self) -> None:
        self._chunks.close()
