"""Which bytes of a Parquet file a read needs, and fetching those in few requests."""

import pickle
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from parmap.files import DataFile
from parmap.files.datafile import PositionedReader
from parmap.files.opening import open_stored
from parmap.files.threads import concurrently
from parmap.formats.typed import is_direct

_MARK = b"PAR1"
_LONGEST_GLANCE = 64 << 10
# With this many row groups, a request for each costs more than the unwanted columns between them.
_MANY_GROUPS, _FREE_GAP = 512, 256 << 10
# Statistics leave NaN out, so they cannot rule out a row group for a condition that NaN may meet.
_MAY_HOLD_FOR_NAN = re.compile(r"!=|invert|nan|is_in", re.IGNORECASE)


def _read_range(file: DataFile, start: int, stop: int) -> bytes:
    with open_stored(file, start, until=0) as stored:
        return stored.read(stop - start)


def _read_footer(file: DataFile) -> bytes:
    """Return the file's end from the start of its footer. Arrow would fetch 64 KiB, which may be most of the file."""
    size = file.size or 0
    tail = _read_range(file, max(0, size - min(size // 64 + 8, _LONGEST_GLANCE)), size)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(_MARK) and len(tail) < length <= size:
        tail = _read_range(file, size - length, size - len(tail)) + tail
    return tail[-length:]


# A stream needs each footer to count its blocks, and again to read them.
_remote_footer = lru_cache(maxsize=256)(_read_footer)


def _footer_bytes(file: DataFile) -> pa.BufferReader:
    return pa.BufferReader(_read_footer(file) if file.is_local else _remote_footer(file))


@lru_cache(maxsize=32)
def footer(file: DataFile) -> pq.FileMetaData:
    return pq.read_metadata(_footer_bytes(file))


def is_plain(file: DataFile) -> bool:
    """Like `is_direct`, without a request for the first bytes where the name and the last ones agree."""
    is_named = not file.is_local and file.seekable and file.name.endswith(".parquet") and file.member is None
    return (is_named and _remote_footer(file).endswith(_MARK)) or is_direct(file)


def matching_groups(file: DataFile, groups: range, filter: Any) -> Sequence[int]:
    """Leave out the row groups whose statistics show that no row passes the filter."""
    # An expression has no hash, and each block of a file asks the same.
    kept = _matching_groups(file, pickle.dumps(filter))
    return groups if kept is None else [group for group in groups if group in kept]


@lru_cache(maxsize=32)
def _matching_groups(file: DataFile, pickled: bytes) -> frozenset[int] | None:
    from pyarrow.dataset import ParquetFileFormat

    filter = pickle.loads(pickled)
    text, schema = str(filter), footer(file).schema
    floats = (column for column in schema if column.physical_type in ("FLOAT", "DOUBLE"))
    if _MAY_HOLD_FOR_NAN.search(text) and any(column.name in text for column in floats):
        return None
    # A filter that does not fit the file is reported when it meets the rows.
    with suppress(pa.ArrowException):
        fragment = ParquetFileFormat().make_fragment(_footer_bytes(file)).subset(filter)
        return frozenset(group.id for group in fragment.row_groups)
    return None


class Prefetched(PositionedReader):
    """Arrow reads each column of a row group apart. This fetches neighbours together, up to `most` bytes at a time."""

    def __init__(self, file: DataFile, most: int) -> None:
        super().__init__(file)
        self._most = most
        self._starts: list[int] = []
        self._ranges: list[bytes] = []

    def fetching(self, groups: Sequence[int], columns: Sequence[str] | None) -> Iterator[list[int]]:
        """Yield runs of the row groups, each when its bytes are here. One that is too large is read piece by piece."""
        run: list[int] = []
        chunks: list[tuple[int, int]] = []
        size = 0
        for group in groups:
            own = list(self._chunks(group, columns))
            own_size = sum(stop - start for start, stop in own)
            if run and size + own_size > self._most:
                self._fetch(chunks if size <= self._most else [])
                yield run
                run, chunks, size = [], [], 0
            run.append(group)
            chunks += own
            size += own_size
        if run:
            self._fetch(chunks if size <= self._most else [])
            yield run

    def _chunks(self, index: int, columns: Sequence[str] | None) -> Iterator[tuple[int, int]]:
        group = footer(self.file).row_group(index)
        wanted = None if columns is None else tuple(f"{name}." for name in columns)
        for chunk in map(group.column, range(group.num_columns)):
            if wanted is None or f"{chunk.path_in_schema}.".startswith(wanted):
                start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
                yield start, start + chunk.total_compressed_size

    def _fetch(self, chunks: list[tuple[int, int]]) -> None:
        # Some writers leave a little between two columns.
        spare, ranges = sum(stop - start for start, stop in chunks) // 32, list[list[int]]()
        free = _FREE_GAP if footer(self.file).num_row_groups > _MANY_GROUPS else 0
        for start, stop in sorted(chunks):
            if ranges and (gap := start - ranges[-1][1]) <= max(spare, free) and stop - ranges[-1][0] <= 2 * self._most:
                spare -= gap
                ranges[-1][1] = stop
            else:
                ranges.append([start, stop])
        self._starts, self._ranges = [start for start, _ in ranges], []
        self._ranges = concurrently(lambda ends: _read_range(self.file, *ends), ranges)

    def _read_some(self, size: int) -> bytes:
        position = self._position
        index = bisect_right(self._starts, position) - 1
        held = index >= 0 and self._ranges[index][(offset := position - self._starts[index]) : offset + size]
        return held or _read_range(self.file, position, position + size)
