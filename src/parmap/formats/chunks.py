"""Cutting a text file's bytes into chunks of whole records, and naming the line of any byte in them.

A block owns the records that start within its range of bytes, so the last may reach beyond it.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.opening import FIRST_READ, Readable, open_stored
from parmap.formats.base import BLOCK_BYTES

LONGEST_RECORD = 256 << 20
MOST_COLUMNS = 100_000
OVERHANG = 8 << 10
_LINE_END = re.compile(rb"\r\n?|\n")
_COUNT_REMOTE_LINES_UP_TO = 256 << 20


def count_lines(data: bytes) -> int:
    array = np.frombuffer(data, np.uint8)
    count = int(np.count_nonzero(array == 10))
    if b"\r" in data:
        returns = np.flatnonzero(array == 13)
        count += int(np.count_nonzero(array.take(returns + 1, mode="clip") != 10))
    return count


@dataclass(frozen=True)
class FileLine:
    """A line, counted from where reading began. Its number in the file is worked out only for a message."""

    file: DataFile
    start: int = 0
    lines: int = 0

    def after(self, lines: int) -> "FileLine":
        return FileLine(self.file, self.start, self.lines + lines)

    def __str__(self) -> str:
        if not self.file.is_local and self.start > _COUNT_REMOTE_LINES_UP_TO:
            return f"{self.file.name}, line {self.lines + 1} after byte {self.start}"
        before, last = 0, b""
        with open_stored(self.file, until=self.start) as stored:
            while data := stored.read(min(4 << 20, self.start - stored.tell())):
                before += count_lines(data) - (last + data[:1] == b"\r\n")
                last = data[-1:]
        return f"{self.file.name}, line {before + self.lines + 1}"

    def error(self, cause: str) -> DataFileError:
        return DataFileError(f"{self}: {cause}")


@dataclass(frozen=True)
class Chunk:
    data: bytes
    place: FileLine

    def at(self, offset: int) -> FileLine:
        return self.place.after(count_lines(self.data[:offset]))


class Lines:
    """Where records end. Here a record is a line."""

    too_long = "Check that the file has line breaks."
    chunk_bytes = 0
    """How much to read at once, if more than usual."""
    end_size = 1
    """How many bytes before a record show that it starts there."""

    def last_end(self, data: bytes) -> int:
        """Return the offset after the last whole record, or 0. A final CR may yet be followed by LF."""
        feed = data.rfind(b"\n")
        return max(feed, data.rfind(b"\r", feed + 1, -1)) + 1

    def first_end(self, data: bytes) -> int:
        match = _LINE_END.search(data)
        return match.end() if match and (match.end() < len(data) or data.endswith(b"\n")) else 0


class LinesEndedBy(Lines):
    """Lines with one kind of ending. The other kinds are text."""

    too_long = "Check that the file has the line breaks that newline= names."

    def __init__(self, ending: bytes) -> None:
        self._ending, self.end_size = ending, len(ending)

    def last_end(self, data: bytes) -> int:
        return 0 if (index := data.rfind(self._ending)) < 0 else index + self.end_size

    def first_end(self, data: bytes) -> int:
        return 0 if (index := data.find(self._ending)) < 0 else index + self.end_size


class Anywhere(Lines):
    """Cuts between any two characters, for a reader that joins chunks itself."""

    def last_end(self, data: bytes) -> int:
        for end in range(len(data) - 1, max(len(data) - 4096, 0), -1):
            if data[end] < 128 and data[end - 1] != 13:
                return end
        return next((end for end in range(len(data) - 1, 0, -1) if data[end] & 0xC0 != 0x80 and data[end] != 10), 0)


def cut(stream: Readable, records: Lines, place: FileLine, owned: int | None = None) -> Iterator[Chunk]:
    """Yield the records that start in the next `owned` bytes. Reads double while a record lasts, to stay linear."""
    _keep_freed_memory()
    usual = records.chunk_bytes or BLOCK_BYTES
    size, rest = usual if place.start > len(codecs.BOM_UTF8) else FIRST_READ, b""
    while owned is None or owned > 0:
        wanted = _next_read(size, rest)
        more = stream.read(wanted if owned is None else min(wanted, owned))
        data = rest + more
        end = records.last_end(data) if more else len(data)
        if (end or len(data)) > LONGEST_RECORD and not 0 < records.first_end(data) <= LONGEST_RECORD:
            raise _too_long(place, records)
        owned = None if owned is None else owned - len(more)
        if owned == 0 and end < len(data):
            yield Chunk(data + _overhang(stream, records, Chunk(data, place), end), place)
            return
        if end:
            chunk = Chunk(data[:end], place)
            yield chunk
            # A range is of stored bytes, whose lines can be counted later if a message needs them.
            place = place.after(count_lines(chunk.data)) if owned is None else FileLine(place.file, place.start + end)
        if not more:
            return
        size, rest = usual, data[end:]


def _overhang(stream: Readable, records: Lines, chunk: Chunk, start: int) -> bytes:
    """Read the rest of the record that starts in the chunk at `start`."""
    record = chunk.data[start:]
    while len(record) <= LONGEST_RECORD:
        more = stream.read(_next_read(OVERHANG, record))
        record += more
        if (end := records.first_end(record)) or not more:
            return record[len(chunk.data) - start : end or len(record)]
    raise _too_long(chunk.at(start), records)


def _next_read(usual: int, begun: bytes) -> int:
    return max(usual, min(len(begun), LONGEST_RECORD + 2 - len(begun)))


def _too_long(place: FileLine, records: Lines) -> DataFileError:
    return place.error(f"a record is longer than the limit of {LONGEST_RECORD >> 20} MiB. {records.too_long}")


@cache
def _keep_freed_memory() -> None:
    """glibc hands each freed buffer back to the kernel, and faults it in again, until it has seen a larger one go."""
    np.empty(16 * BLOCK_BYTES, np.uint8)
