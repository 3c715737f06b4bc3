"""Opening a block of a text file at its first record, and reading it as chunks of UTF-8."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.opening import FIRST_READ, Content, Readable, open_content, open_stored
from parmap.formats.base import BLOCK_BYTES, Block
from parmap.formats.chunks import OVERHANG, Chunk, FileLine, Lines, cut
from parmap.formats.encodings import Decoding, as_windows_1252, is_utf8, keeps_ascii
from parmap.formats.signatures import refuse_other_formats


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

    def __init__(self, stream: Readable, place: FileLine, owned: int | None, codec: str, decoding: Decoding) -> None:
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
def open_text(
    block: Block, decoding: Decoding, start: int | None = None, *, may_be_html: bool = False
) -> Iterator[Text]:
    """Open a block at its first record, which begins at `start`, or else with the first line."""
    file = block.file
    if block.start and block.stop is not None:
        with open_stored(file, block.start - 1 if start is None else start, block.stop + OVERHANG) as stored:
            content = Content(stored, is_plain=True)
            if start is None:
                start = block.start - 1 + _pass_line(content, block.stop - block.start + 1)
            yield Text(content, FileLine(file, start), block.stop - start, decoding.encoding or "utf-8", decoding)
        return
    with open_content(file, block.stop) as content:
        head = content.peek(FIRST_READ)
        refuse_other_formats(file, head, may_be_html=may_be_html)
        codec = decoding.codec(head)
        if not keeps_ascii(codec):
            yield Text(_Transcoded(content, codec, decoding.errors, file), FileLine(file), None, "utf-8", decoding)
            return
        mark = len(content.read(3)) if codec == "utf-8" and head.startswith(codecs.BOM_UTF8) else 0
        text = Text(
            content,
            FileLine(file, mark if block.stop else 0),
            None if block.stop is None else block.stop - mark,
            codec,
            decoding,
        )
        text.bytes_used = mark
        yield text


def plain_head(file: DataFile, decoding: Decoding) -> bytes | None:
    """Return a file's first bytes, or None if compression or its encoding rules out reading it from the middle."""
    with open_content(file) as content:
        head = content.peek(FIRST_READ)
        return head if content.is_plain and keeps_ascii(decoding.codec(head)) else None


class _Transcoded:
    """UTF-8 from an encoding whose bytes cannot be searched for line ends."""

    def __init__(self, stream: Readable, codec: str, errors: str, file: DataFile) -> None:
        self._stream, self._codec, self._place = stream, codec, FileLine(file)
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


def _undecodable(place: FileLine, error: UnicodeError, codec: str) -> DataFileError:
    what = f"byte 0x{error.object[error.start]:02x}" if isinstance(error, UnicodeDecodeError) else "the text"
    return place.error(
        f'{what} is not valid {codec.upper()}. Name the file\'s encoding, as in encoding="cp1252" or "utf-16", '
        'or pass encoding_errors="replace" to read on past such bytes.'
    )
