"""What a format offers to `load_dataset` and to streams."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self, overload

import pyarrow as pa
import xxhash

from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.threads import concurrently
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Features

# Both decide the order of a shuffled stream and what a saved position means. Changing one needs a new `_VERSION`.
BLOCK_BYTES = 1 << 20
_VERSION = 1
PART_BYTES = 4 << 20

Columns = Mapping[str, TypedArray]
Facts = dict[str, Any]
"""What a format notes of a part that it has read, in a form that JSON takes."""
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Block(NamedTuple):
    """A run of a file's rows that opens on its own: those that start in a range of bytes, or a range of row groups."""

    file: DataFile
    start: int = 0
    stop: int | None = None
    """None for the whole file."""
    num_rows: int | None = None
    context: Any = None
    """What the format learnt from other parts of the files, such as the types of a CSV file's columns."""


class NeedsSurveyError(DataFileError):
    """The first rows misled about the rest. A stream ends here; a load starts over with `FileFormat.surveyed_parts`."""


class FileFormat(ABC):
    """`settings` are the keywords that affect the rows. With `features`, each column that is read has its feature."""

    on_mixed_types: str | None = "use_json"
    reads_empty_markers = True
    """An empty file such as Spark's _SUCCESS gives no rows and no error, and saved states count it as a block."""
    counts_rows = False
    """Its blocks say how many rows they have, unless a filter hides that."""
    skips_much = False
    """Its keywords may leave most of a file unread, so that a digest of the file would cost more than the load."""

    def __init__(self, features: Features | None, settings: object) -> None:
        self.features = features
        described = [type(self).__name__, _VERSION, repr(settings), features and features.to_dict()]
        self.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(described, default=repr).encode())

    @property
    def file_fingerprint(self) -> str:
        """Like `fingerprint`, for the rows of any one file. Adding another file mostly leaves it as it is."""
        return self.fingerprint

    def for_files(self, files: Sequence[DataFile]) -> Self:
        """Return the reader for these files, if their names bear on the rows. It is asked before the cache is."""
        return self

    def reads_as_released(self, files: Sequence[DataFile]) -> bool:
        """Tell whether release 0.1 read these files as this one does, so that its cache entry may be used."""
        return True

    @abstractmethod
    def blocks(self, files: Sequence[DataFile]) -> Sequence[Block]:
        """Cut the files into a stream's blocks. Each file has at least one, and only its first starts at 0."""

    @abstractmethod
    def read(self, block: Block, first_row: int = 0) -> Generator[Columns, None, None]:
        """Yield a block's rows in chunks of bounded size. A chunk may have no rows, or lack columns.

        The columns' statistics, which name the first row of each value type, number the rows from `first_row`.
        """

    def read_tables(self, block: Block) -> Generator[Columns | pa.Table, None, None]:
        """Like `read`, but a chunk whose Arrow types say all about it may come as a table, which is cheaper."""
        return self.read(block)

    def locate(self, block: Block, row: int) -> str:
        """Say for a message where a block's row is."""
        return block.file.name

    def parts(self, files: Sequence[DataFile]) -> Sequence[Block]:
        """Cut the files for a load, which reads all rows once and so gains from larger blocks."""
        return self.blocks(files)

    def surveyed_parts(
        self, files: Sequence[DataFile], mapper: Mapper, known: Callable[[Block], Facts | None]
    ) -> Sequence[Block]:
        """Like `parts`, after a pass with `mapper` over all rows not `known`. These raise no `NeedsSurveyError`."""
        return self.parts(files)

    def read_part(self, part: Block, first_row: int, facts: Facts) -> Generator[Columns, None, None]:
        """Like `read`. A format whose rows depend on the other files notes in `facts` what `would_repeat` needs."""
        return self.read(part, first_row)

    def would_repeat(self, part: Block, facts: Facts) -> bool:
        """Tell whether a part would give the chunks that it gave with these facts, or raise `NeedsSurveyError`."""
        return True

    def stored_features(self, files: Sequence[DataFile]) -> Features | None:
        """Return the features that were given or that the first file declares, without reading rows."""
        return self.features


class ByteRanges(Sequence[Block]):
    """The blocks of text files, made when asked for: a terabyte has a million."""

    def __init__(
        self, files: Sequence[DataFile], size: int, can_cut: Callable[[DataFile], bool], context: object = None
    ) -> None:
        def count(file: DataFile) -> int:
            large = file.size is not None and file.size > size and file.seekable and file.member is None
            return -(-(file.size or 0) // size) if large and can_cut(file) else 1

        self._files, self._size, self._context = list(files), size, context
        counts = concurrently(count, files, when=not all(file.is_local for file in files))
        self._firsts = [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    @overload
    def __getitem__(self, index: int) -> Block: ...

    @overload
    def __getitem__(self, index: slice) -> list[Block]: ...

    def __getitem__(self, index: int | slice) -> Block | list[Block]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        number = bisect_right(self._firsts, index) - 1
        file, first = self._files[number], self._firsts[number]
        if self._firsts[number + 1] == first + 1:
            return Block(file, context=self._context)
        start = (index - first) * self._size
        return Block(file, start, start + self._size, context=self._context)


def check_choice(keyword: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{keyword} must be one of {', '.join(map(repr, choices))}, not {value!r}")
