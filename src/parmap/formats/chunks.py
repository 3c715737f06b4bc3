"""Reading a block of a text file as chunks of UTF-8 that hold whole records.

A block owns the records that start within its range of bytes, so the last may reach beyond it.
"""

import codecs
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.opening import FIRST_READ, Content, Readable, open_content, open_stored
from parmap.formats.base import BLOCK_BYTES, Block
from parmap.formats.encodings import Decoding, as_windows_1252, is_utf8, keeps_ascii
from parmap.formats.signatures import refuse_other_formats

LONGEST_RECORD = 256 << 20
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
class Place:
    """A line, counted from where reading began. Its number in the file is worked out only for a message."""

    file: DataFile
    start: int = 0
    lines: int = 0

    def after(self, lines: int) -> "Place":
        return Place(self.file, self.start, self.lines + lines)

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
    place: Place

    def at(self, offset: int) -> Place:
        return self.place.after(count_lines(self.data[:offset]))


class Lines:
    """Where records end. Here a record is a line."""

    too_long = "Check that the file has line breaks."
    chunk_bytes = 0
    """How much to read at once, if more than usual."""

    def last_end(self, data: bytes) -> int:
        """Return the offset after the last whole record, or 0. A final CR may yet be followed by LF."""
        feed = data.rfind(b"\n")
        return max(feed, data.rfind(b"\r", feed + 1, -1)) + 1

    def first_end(self, data: bytes) -> int:
        match = _LINE_END.search(data)
        return match.end() if match and (match.end() < len(data) or data.endswith(b"\n")) else 0


class Anywhere(Lines):
    """Cuts between any two characters, for a reader that joins chunks itself."""

    def last_end(self, data: bytes) -> int:
        for end in range(len(data) - 1, max(len(data) - 4096, 0), -1):
            if data[end] < 128 and data[end - 1] != 13:
                return end
        return next((end for end in range(len(data) - 1, 0, -1) if data[end] & 0xC0 != 0x80 and data[end] != 10), 0)


def cut(stream: Readable, records: Lines, place: Place, owned: int | None = None) -> Iterator[Chunk]:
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
            place = place.after(count_lines(chunk.data)) if owned is None else Place(place.file, place.start + end)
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


def _too_long(place: Place, records: Lines) -> DataFileError:
    return place.error(f"a record is longer than the limit of {LONGEST_RECORD >> 20} MiB. {records.too_long}")


@cache
def _keep_freed_memory() -> None:
    """glibc hands each freed buffer back to the kernel, and faults it in again, until it has seen a larger one go."""
    np.empty(16 * BLOCK_BYTES, np.uint8)


def _pass_line(content: Content, most: int) -> int:
    """Read up to the start of the next line, or `most` bytes, and return their number."""
    passed, size = 0, OVERHANG
    while passed < most:
        ahead = content.peek(size + 1)
        end = Lines().first_end(ahead)
        passed += len(content.read(end or size))
        if end or len(ahead) <= size:
            return min(passed, most) if end else most
        size = min(4 * size, BLOCK_BYTES)
    return most


class Text:
    """An open block."""

    def __init__(self, stream: Readable, place: Place, owned: int | None, codec: str, decoding: Decoding) -> None:
        self._stream, self._place, self._owned = stream, place, owned
        self._codec, self._decoding = codec, decoding
        self.bytes_used = 0
        self.warns = True

    def chunks(self, records: Lines) -> Iterator[Chunk]:
        for chunk in cut(self._stream, records, self._place, self._owned):
            self.bytes_used += len(chunk.data)
            yield Chunk(self._to_utf8(chunk), chunk.place)

    def _to_utf8(self, chunk: Chunk) -> bytes:
        data = chunk.data
        if self._codec == "utf-8" and is_utf8(data):
            return data
        try:
            text = data.decode(self._codec, self._decoding.errors)
        except UnicodeDecodeError as error:
            western = as_windows_1252(data) if self._decoding.encoding is None else None
            if western is None:
                raise _undecodable(chunk.at(error.start), error, self._codec) from None
            text = western
            if self.warns:
                warn(
                    f"{chunk.place.file.name} is not UTF-8, and was read as Windows-1252. "
                    'Pass encoding="cp1252" to confirm that, or name its true encoding.'
                )
        return text.encode(errors="replace")


@contextmanager
def open_text(block: Block, decoding: Decoding, start: int | None = None, *, web_pages: bool = True) -> Iterator[Text]:
    """Open a block at its first record, which begins at `start`, or else with the first line."""
    file = block.file
    if block.start and block.stop is not None:
        with open_stored(file, block.start - 1 if start is None else start, block.stop + OVERHANG) as stored:
            content = Content(stored, is_plain=True)
            if start is None:
                start = block.start - 1 + _pass_line(content, block.stop - block.start + 1)
            yield Text(content, Place(file, start), block.stop - start, decoding.encoding or "utf-8", decoding)
        return
    with open_content(file, block.stop) as content:
        head = content.peek(FIRST_READ)
        refuse_other_formats(file, head, web_pages=web_pages)
        codec = decoding.codec(head)
        if not keeps_ascii(codec):
            yield Text(_Transcoded(content, codec, decoding.errors, file), Place(file), None, "utf-8", decoding)
            return
        mark = len(content.read(3)) if codec == "utf-8" and head.startswith(codecs.BOM_UTF8) else 0
        text = Text(
            content,
            Place(file, mark if block.stop else 0),
            None if block.stop is None else block.stop - mark,
            codec,
            decoding,
        )
        text.bytes_used = mark
        yield text


def read_chunks(block: Block, decoding: Decoding, records: Lines) -> Generator[Chunk, None, None]:
    with open_text(block, decoding, web_pages=False) as text:
        yield from text.chunks(records)


def plain_head(file: DataFile, decoding: Decoding) -> bytes | None:
    """Return a file's first bytes, or None if compression or its encoding rules out reading it from the middle."""
    with open_content(file) as content:
        head = content.peek(FIRST_READ)
        return head if content.is_plain and keeps_ascii(decoding.codec(head)) else None


class _Transcoded:
    """UTF-8 from an encoding whose bytes cannot be searched for line ends."""

    def __init__(self, stream: Readable, codec: str, errors: str, file: DataFile) -> None:
        self._stream, self._codec, self._place = stream, codec, Place(file)
        self._decoder = codecs.getincrementaldecoder(codec)(errors)
        self._at_start = True

    def read(self, size: int) -> bytes:
        while True:
            raw = self._stream.read(size)
            state = self._decoder.getstate()
            try:
                text = self._decoder.decode(raw, final=not raw)
            except UnicodeError as error:
                raise _undecodable(
                    self._place.after(self._lines_before_fault(state, raw)), error, self._codec
                ) from None
            if self._at_start and text:
                text, self._at_start = text.removeprefix("\ufeff"), False
            if text or not raw:
                self._place = self._place.after(text.count("\n"))
                return text.encode(errors="replace")

    def _lines_before_fault(self, state: tuple[bytes, int], raw: bytes) -> int:
        self._decoder.setstate(state)
        self._decoder.errors = "replace"
        try:
            return self._decoder.decode(raw).partition("\ufffd")[0].count("\n")
        except UnicodeError:
            return 0


def _undecodable(place: Place, error: UnicodeError, codec: str) -> DataFileError:
    what = f"byte 0x{error.object[error.start]:02x}" if isinstance(error, UnicodeDecodeError) else "the text"
    return place.error(
        f'{what} is not valid {codec.upper()}. Name the file\'s encoding, as in encoding="cp1252" or "utf-16", '
        'or pass encoding_errors="replace" to read on past such bytes.'
    )
