"""The leaf of a plan. It decides in what order blocks are read; a `Reader` knows what is in them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from parmap.stream.core.cursor import Cursor, Span, State
from parmap.stream.core.loaders import outside_loader
from parmap.stream.core.plan import Context, Step
from parmap.stream.core.randomness import permutation
from parmap.stream.core.round_robin import RoundRobinCursor
from parmap.stream.core.rows import Rows
from parmap.table.codecs.media import has_media
from parmap.table.features import Features


class Reader(ABC):
    """An ordered list of blocks, each of which opens on its own."""

    runs_on_workers: ClassVar[bool] = True

    @property
    @abstractmethod
    def num_blocks(self) -> int: ...

    @abstractmethod
    def read(self, block: int, start: int, epoch: int, want: Callable[[], int]) -> Generator[Any, None, None]:
        """Yield a block's rows from `start` on, in chunks that are not empty. `want()` is a good length for the next.

        Raise `DataFileError` if the block ends before `start`.
        """

    @abstractmethod
    def describe(self) -> str: ...

    def identity(self) -> dict[str, str]:
        """Return a digest for each thing that must be unchanged at a resume, by a name that a message can use."""
        return {}

    def features(self, peek: bool) -> Features | None:
        return None

    @property
    def has_media(self) -> bool:
        return any(map(has_media, (self.features(False) or {}).values()))

    def roots(self) -> dict[str, object]:
        """The user's objects in it."""
        return {}

    def needs_disk(self, block: int) -> bool:
        """Whether only a process that sees the caller's disk should read this block."""
        return True

    def paths(self) -> list[str]:
        """A few local files, by which a worker can tell that it sees the caller's disk."""
        return []

    def typing(self, saved: Any) -> "Typing":
        return Typing()


class Typing:
    """Turns one iteration's chunks into rows, in the consumer's process. This one is for chunks that are rows."""

    def rows(self, chunk: Any, is_first: bool) -> Rows:
        """`is_first` marks the start of the reader's first block."""
        rows: Rows = chunk
        return rows

    def saved(self) -> Any:
        return None


@dataclass(frozen=True, eq=False)
class Source(Step):
    reader: Reader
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
        return _SourceCursor(self, context, state)


class _SourceCursor(Cursor):
    def __init__(self, step: Source, context: Context, state: State) -> None:
        super().__init__(state)
        self._step, self._context, self._state = step, context, state
        self._typing = step.reader.typing(state and state.get("types"))
        self._lanes: RoundRobinCursor | None = None

    def _open_lanes(self) -> RoundRobinCursor:
        reader, order, engine = self._step.reader, self._context.block_order, self._context.engine
        blocks: Sequence[int] = self._step.blocks
        ahead = engine.num_workers if reader.runs_on_workers and not self._context.is_peek else 0
        if order is None:
            return RoundRobinCursor(blocks, self._open_block, self._state, ahead=ahead)
        blocks = [blocks[index] for index in permutation(len(blocks), order.seed, order.key)]
        lanes = max(1, min(order.lanes, len(blocks)))
        turn = max(1, order.window // lanes)
        return RoundRobinCursor(blocks, self._open_block, self._state, lanes=lanes, turn=lambda _: turn, ahead=ahead)

    def _open_block(self, block: int, state: State) -> Cursor:
        chunks = self._context.engine.open_block(self._step.reader, block, state or 0, self._context.epoch)
        return _BlockCursor(chunks, self._typing, block, state)

    async def _produce(self, want: int) -> Span | None:
        self._lanes = self._lanes or self._open_lanes()
        if not (span := await self._lanes.pull(want)) or (types := self._typing.saved()) is None:
            return span
        after = span.after
        return Span(span.rows, lambda count: {**after(count), "types": types})

    def close(self) -> None:
        if self._lanes:
            self._lanes.close()


class Chunks(ABC):
    """One open block."""

    @abstractmethod
    async def pull(self, want: int) -> Any:
        """Return the next chunk, or None at the end."""

    @abstractmethod
    def close(self) -> None: ...


class LocalChunks(Chunks):
    def __init__(self, reader: Reader, block: int, start: int, epoch: int) -> None:
        # In a list and not on self: the generator would keep this object, and so its own file, alive in a cycle.
        wanted = self._wanted = [1]
        self._chunks = reader.read(block, start, epoch, lambda: wanted[0])

    async def pull(self, want: int) -> Any:
        return self.next(want)

    def next(self, want: int) -> Any:
        self._wanted[0] = want
        with outside_loader():
            return next(self._chunks, None)

    def close(self) -> None:
        self._chunks.close()


class _BlockCursor(Cursor):
    """Its state is the number of rows that it has handed out."""

    def __init__(self, chunks: Chunks, typing: Typing, block: int, state: State) -> None:
        super().__init__(state)
        self._chunks, self._typing, self._block = chunks, typing, block
        self._row: int = state or 0

    async def _produce(self, want: int) -> Span | None:
        if (chunk := await self._chunks.pull(want)) is None:
            return None
        first = self._row
        rows = self._typing.rows(chunk, is_first=self._block == first == 0)
        self._row += len(rows)
        return Span(rows, lambda count: first + count)

    def close(self) -> None:
        self._chunks.close()
