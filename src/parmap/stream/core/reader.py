"""What a source of rows implements: a list of blocks, each of which is read in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, ClassVar

from parmap.stream.core.loaders import outside_loader
from parmap.stream.core.rows import Rows
from parmap.table.codecs.media import has_media
from parmap.table.features import Features


class BlockReader(ABC):
    """An ordered list of blocks, each of which opens on its own."""

    runs_on_workers: ClassVar[bool] = True
    commit: str | None = None
    """The commit on the Hub that it reads."""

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

    def block_lengths(self) -> Sequence[int] | None:
        """Return the number of rows in each block, if ranks should each read a part of them."""
        return None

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

    def size(self) -> float:
        """Roughly how many bytes it holds, or 0 if that is not known."""
        return 0

    def paths(self) -> list[str]:
        """A few local files, by which a worker can tell that it sees the caller's disk."""
        return []

    def converter(self, saved: Any) -> "ChunkConverter":
        return ChunkConverter()


class ChunkConverter:
    """Turns one iteration's chunks into rows, in the consumer's process. This one is for chunks that are rows."""

    def rows(self, chunk: Any, is_first: bool) -> Rows:
        """`is_first` marks the start of the reader's first block."""
        rows: Rows = chunk
        return rows

    def saved(self) -> Any:
        return None


class OpenBlock(ABC):
    @abstractmethod
    async def pull(self, want: int) -> Any:
        """Return the next chunk, or None at the end."""

    @abstractmethod
    def close(self) -> None: ...


class LocalBlock(OpenBlock):
    def __init__(self, reader: BlockReader, block: int, start: int, epoch: int) -> None:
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
