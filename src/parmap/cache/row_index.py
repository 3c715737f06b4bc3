"""The hashes of an entry's input rows, in sorted order, and the search for equal rows in another entry's.

Whatever has an item for each row lies in a mapped file once it is large, and is worked through a block at a time.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from parmap.cache.entry import INDEX, Entry
from parmap.cache.records import Blob
from parmap.files.scratch import Scratch
from parmap.table.arrow.hashing import Cells, row_hashes
from parmap.table.storage.stores import Positions
from parmap.table.table import Table

BLOCK_ROWS = 1 << 18
_ROWS_IN_MEMORY = 1 << 21
# Sorted as bytes, equal rows come together in the order of their numbers.
_RECORD = np.dtype([("hash", "S16"), ("row", ">i8")])
_BYTES = np.dtype("S24")


def blocks(count: int, size: int | None = None) -> Iterator[slice]:
    size = size or BLOCK_ROWS
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def filled(count: int, value: int) -> Positions:
    """Return an array with a number for each row, which takes no memory that the system could not reclaim."""
    if count <= _ROWS_IN_MEMORY:
        return np.full(count, value, np.int64)
    scratch = Scratch()
    # Written first, since a full disk kills the process that finds out through a mapping.
    with (scratch.path / "numbers").open("w+b") as file:
        for block in blocks(count):
            file.write(np.full(block.stop - block.start, value, np.int64).data)
        array: Any = np.memmap(file, np.int64, "r+")
    array.scratch = scratch
    return np.asarray(array)


def where(values: Positions, test: Callable[[Positions], NDArray[np.bool_]]) -> Positions:
    """Return the positions of the values that pass a test."""
    found, count = filled(sum(int(test(values[block]).sum()) for block in blocks(len(values))), 0), 0
    for block in blocks(len(values)):
        part = np.flatnonzero(test(values[block])) + block.start
        found[count : count + len(part)] = part
        count += len(part)
    return found


def hashes_of(table: Table, count: int, batch_rows: int) -> Iterator[Cells]:
    """Yield the hashes of the first rows. With batches of more than one, each row gets that of its whole batch."""
    for block in blocks(count, max(1, BLOCK_ROWS // batch_rows) * batch_rows):
        hashes, start = np.zeros((block.stop - block.start, 2), np.uint64), 0
        for part in table.select(range(block.start, block.stop)).batches():
            hashes[start : start + len(part)] = row_hashes(part.columns)
            start += len(part)
        for batch in blocks(len(hashes), batch_rows) if batch_rows > 1 else ():
            hashes[batch] = np.frombuffer(xxhash.xxh3_128_digest(hashes[batch].data), np.uint64)
        yield hashes


def write_index(folder: Path, hashes: Iterable[Cells]) -> Blob:
    """Store the hashes of one or more rows."""
    count = 0
    with (folder / INDEX).open("x+b") as file:
        for part in hashes:
            records = np.empty(len(part), _RECORD)
            records["hash"], records["row"] = part.view("S16")[:, 0], np.arange(count, count + len(part))
            file.write(records.data)
            count += len(part)
        index = np.memmap(file, _BYTES, "r+")
    index.sort()
    return Blob([], INDEX, 0, index.nbytes, xxhash.xxh3_64_hexdigest(index.view(np.uint8).data))


def _read_index(path: Path) -> NDArray[Any]:
    # One that is being written, or is damaged, only gives matches that its checksum then refutes.
    count = path.stat().st_size // _RECORD.itemsize
    return np.asarray(np.memmap(path, _RECORD, "r", shape=count)) if count else np.zeros(1, _RECORD)


def _first_with(hashes: NDArray[Any], index: NDArray[Any]) -> Positions:
    return index.view(_BYTES).searchsorted(hashes.astype(_BYTES)).astype(np.int64, copy=False)


@dataclass(frozen=True)
class Family:
    """The entries that have an index of the rows which one function was given. An empty file names each."""

    cache: Path
    digest: str

    @property
    def _path(self) -> Path:
        return self.cache / "rows" / self.digest

    def add(self, entry: Entry) -> None:
        # Cleaning may remove the folder while it is empty. That costs only the reuse of this entry.
        with contextlib.suppress(FileNotFoundError):
            self._path.mkdir(parents=True, exist_ok=True)
            (self._path / f"{entry.id}-{entry.path.parent.name}").touch()

    def entries(self) -> Iterator[Entry]:
        """Newest first. Those that are gone are forgotten."""
        for mark in sorted(self._path.glob("*-*"), reverse=True):
            entry_id, _, key = mark.name.partition("-")
            if ((path := self.cache / "entries" / key / entry_id) / INDEX).exists():
                yield Entry(path)
            else:
                with contextlib.suppress(OSError):
                    mark.unlink()

    @classmethod
    def forget_gone(cls, cache: Path) -> None:
        """Remove the marks of entries that are gone, in all families."""
        for path in (cache / "rows").glob("*"):
            if not list(cls(cache, path.name).entries()):
                with contextlib.suppress(OSError):
                    path.rmdir()

    def clear(self) -> None:
        for mark in self._path.glob("*-*"):
            mark.unlink(missing_ok=True)


class RowSearch:
    """Looks for the rows of one index in others. The k-th copy of a row matches only the k-th copy there."""

    def __init__(self, path: Path) -> None:
        self._index = _read_index(path)
        self._wanted = filled(len(self._index), 0)
        """The places in the index of the rows that are not found yet."""
        for block in blocks(len(self._wanted)):
            self._wanted[block] = np.arange(block.start, block.stop)

    @property
    def is_done(self) -> bool:
        return not len(self._wanted)

    def matches(self, path: Path) -> Iterator[tuple[Positions, Positions]]:
        """Yield wanted rows that another index has too, with their numbers there."""
        index, other = self._index, _read_index(path)
        for block in blocks(len(self._wanted)):
            places = self._wanted[block]
            records = index[places]
            hashes, theirs = records["hash"], _first_with(records["hash"], other)
            is_copy = (index["hash"][places - 1] == hashes) & (places > 0)
            theirs[is_copy] += places[is_copy] - _first_with(hashes[is_copy], index)
            found = other[np.minimum(theirs, len(other) - 1)]
            if (is_same := (theirs < len(other)) & (found["hash"] == hashes)).any():
                yield records["row"][is_same].astype(np.int64), found["row"][is_same].astype(np.int64)

    def keep(self, is_wanted: Callable[[Positions], NDArray[np.bool_]]) -> None:
        """Stop looking for the rows that fail a test."""
        count = 0
        for block in blocks(len(self._wanted)):
            places = self._wanted[block]
            places = places[is_wanted(self._index["row"][places])]
            self._wanted[count : count + len(places)] = places
            count += len(places)
        self._wanted = self._wanted[:count]
