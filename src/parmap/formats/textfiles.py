"""Opening a block of a text file at its first record, and reading it as chunks of UTF-8."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.opening import FIRST_READ, Content, Readable, open_content, open_stored
from parmap.formats.base import BLOCK_BYTES, Block
from parmap.formats.chunks import OVERHANG, Chunk, FileLine, Lines, cut
from parmap.formats.encodings import Decoding, name_encoding
from parmap.formats.signatures import refuse_other_formats

# Up to here in a local file, even a valid chunk is checked against the file's encoding. Beyond, it is not worth a scan.
_CHECKED_BYTES = 16 << 20
_ONE_BYTE = re.compile(r"ascii|iso8859-\d+|cp125\d|cp437|cp85\d|cp866|cp874|koi8-\w|mac-\w+")
_ASCII = bytes(range(128))
# Starts that are UTF-8 in no ordinary file. Anything else is read as UTF-8 for as long as that works.
_ODD_START = re.compile(rb"[\xfe\xff]{2}|[^\n]*\0")


class TextBlock:
    """An open block. Its codec is None until a byte beyond ASCII comes."""

    def __init__(
        self, stream: Readable, place: FileLine, owned: int | None, codec: str | None, decoding: Decoding, warns: bool
    ) -> None:
        self._stream, self._place, self._owned = stream, place, owned
        self._codec, self._decoding, self._warns = codec, decoding, warns
        self.offset = place.start
        """Where the next chunk starts."""

    def chunks(self, records: Lines) -> Iterator[Chunk]:
        for chunk in cut(self._stream, records, self._place, self._owned):
            data = self._to_utf8(chunk)
            self.offset += len(chunk.data)
            yield Chunk(data, chunk.place)

    def _to_utf8(self, chunk: Chunk) -> bytes:
        data, file = chunk.data, chunk.place.file
        if self._codec is None:
            if data.isascii() or (not (file.is_local and self.offset < _CHECKED_BYTES) and _is_utf8(data)):
                return data
            self._codec = _codec(file, self._decoding)
        codec = self._codec or "utf-8"
        if codec == "utf-8" and _is_utf8(data):
            return data
        if codec != "utf-8" and self._decoding.encoding is None and not data.isascii():
            # In the other code pages some pairs of letters happen to be valid UTF-8.
            if _utf8_share(data) > (0 if codec == "cp1252" else 0.5):
                raise chunk.at(len(data) - len(data.lstrip(_ASCII))).error(
                    f"the file mixes UTF-8 with another encoding, perhaps {codec}. Convert its parts to one "
                    f'encoding. If all of it is {codec}, pass encoding="{codec}". With encoding_errors="replace" '
                    "it is read as UTF-8, and the other letters are lost."
                )
            if self._warns and 0 <= (_encoding_of(file)[1] or 0) - self.offset < len(data):
                _announce(file, codec)
        try:
            return data.decode(codec, self._decoding.errors).encode(errors="replace")
        except UnicodeDecodeError as error:
            raise _undecodable(chunk.at(error.start), error, codec) from None


@contextmanager
def open_text(
    block: Block,
    decoding: Decoding,
    start: int | None = None,
    *,
    lines: Lines | None = None,
    may_be_html: bool = False,
    warns: bool = True,
) -> Iterator[TextBlock]:
    """Open a block at its first record, which begins at `start`, or else with the first of its `lines`."""
    file, lines = block.file, lines or Lines()
    if block.start and block.stop is not None:
        before = max(block.start - lines.end_size, 0)
        with open_stored(file, before if start is None else start, block.stop + OVERHANG) as stored:
            content = Content(stored, is_plain=True)
            if start is None:
                start = before + _pass_line(content, lines, block.stop - before)
            yield TextBlock(content, FileLine(file, start), block.stop - start, decoding.encoding, decoding, warns)
        return
    with open_content(file, block.stop) as content:
        head = content.peek(FIRST_READ)
        refuse_other_formats(file, head, may_be_html=may_be_html)
        codec = _codec(file, decoding, head)
        if codec is not None and not _keeps_ascii(codec):
            if warns and decoding.encoding is None and not codec.startswith("utf"):
                _announce(file, codec)
            transcoded = _Transcoded(content, codec, decoding.errors, file)
            yield TextBlock(transcoded, FileLine(file), None, "utf-8", decoding, warns)
            return
        has_mark = decoding.drops_mark and head.startswith(codecs.BOM_UTF8)
        mark = len(content.read(3)) if has_mark else 0
        owned = None if block.stop is None else block.stop - mark
        text = TextBlock(content, FileLine(file, mark if block.stop else 0), owned, codec, decoding, warns)
        text.offset = mark
        yield text


def _pass_line(content: Content, lines: Lines, most: int) -> int:
    """Read up to the start of the next line, or `most` bytes, and return their number."""
    passed, size = 0, OVERHANG
    while passed < most:
        ahead = content.peek(size + 1)
        end = lines.first_end(ahead)
        passed += len(content.read(end or size))
        if end or len(ahead) <= size:
            return min(passed, most) if end else most
        size = min(4 * size, BLOCK_BYTES)
    return most


def plain_head(file: DataFile, decoding: Decoding) -> bytes | None:
    """Return a file's first bytes, or None if compression or its encoding rules out reading it from the middle."""
    with open_content(file) as content:
        head = content.peek(FIRST_READ)
        return head if content.is_plain and _keeps_ascii(_codec(file, decoding, head)) else None


def was_misread(file: DataFile, decoding: Decoding) -> bool:
    """Tell whether the first release, which took any code page for Windows-1252, may have given other letters."""
    codec, offset = _encoding_of(file) if decoding == Decoding() else ("", None)
    return offset is not None and codec != "cp1252"


def _codec(file: DataFile, decoding: Decoding, head: bytes | None = None) -> str | None:
    """With `head`, the file's first bytes, return None if only later ones can tell."""
    if decoding.encoding is not None:
        return decoding.encoding
    if head is not None and not _ODD_START.match(head) and _utf8_share(head) > 0.99:  # The last letter may be cut.
        return None if head.isascii() else "utf-8"
    codec, _ = _encoding_of(file)
    # Whoever says what to do with bad bytes takes the file for Unicode.
    return codec if decoding.errors == "strict" or codec.startswith("utf") else "utf-8"


@lru_cache(maxsize=1024)
def _encoding_of(file: DataFile) -> tuple[str, int | None]:
    """Return the codec for every block and process, and, unless the file is Unicode, where its ASCII ends."""
    with open_content(file) as content:
        offset, data = 0, content.read(FIRST_READ)
        if _ODD_START.match(data):
            return name_encoding(data), None
        while data and data.isascii():
            offset, data = offset + len(data), content.read(FIRST_READ)
        data += content.read(FIRST_READ)
        data += content.peek(OVERHANG).partition(b"\n")[0]
    # Damaged UTF-8 is refused at its line. chardet would name a code page for it.
    if _utf8_share(data) > 0.5 or re.search(rb"\A[\0-\x7f]*+[\xc2\xc3]\Z|\n\xff\xfe", data):
        return "utf-8", None
    # A table's numbers and English words would drown the few that matter.
    words = b" %s " % b" ".join(word for word in dict.fromkeys(re.split(rb'[\s,;"]', data)) if not word.isascii())
    codec = name_encoding(words)
    # chardet takes the Polish letter of "Gdańsk" for an ñ, which only a vowel follows. Such a file is refused.
    is_wrong = codec == "cp1252" and re.search(rb"\xf1[ b-df-hj-np-tv-z]", words)
    return "utf-8" if is_wrong else codec, offset + len(data) - len(data.lstrip(_ASCII))


def _keeps_ascii(codec: str | None) -> bool:
    """Tell whether a byte below 128 is always that ASCII character, so that the stored bytes can be cut at lines."""
    return codec in (None, "utf-8") or bool(_ONE_BYTE.fullmatch(codec or ""))


def _is_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _utf8_share(data: bytes) -> float:
    """Return the share of the bytes beyond ASCII that are valid UTF-8."""
    invalid = len(data) - len(data.decode(errors="ignore").encode())
    return 1 - invalid / len(data.translate(None, _ASCII)) if invalid else 1


class _Transcoded:
    """UTF-8 from an encoding whose bytes cannot be searched for line ends."""

    def __init__(self, stream: Readable, codec: str, errors: str, file: DataFile) -> None:
        self._stream, self._codec, self._place = stream, codec, FileLine(file)
        self._decoder = codecs.getincrementaldecoder(codec)(errors)
        self._at_start = True

    def read(self, size: int) -> bytes:
        while True:
            raw = self._stream.read(size)
            try:
                text = self._decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(error.encoding, "replace")
                raise _undecodable(self._place.after(before.count("\n")), error, self._codec) from None
            except UnicodeError as error:
                raise self._place.error(f'{error}. Pass encoding="{self._codec}-le" or "{self._codec}-be".') from None
            if self._at_start and text:
                text, self._at_start = text.removeprefix("\ufeff"), False
            if text or not raw:
                self._place = self._place.after(text.count("\n"))
                return text.encode(errors="replace")


def _announce(file: DataFile, codec: str) -> None:
    name = codec.replace("cp125", "Windows-125")
    warn(
        f"{file.name} is not UTF-8, and was read as {name}, which is a guess. Check its letters, "
        f'and pass encoding="{codec}" to confirm that, or name its true encoding.'
    )


def _undecodable(place: FileLine, error: UnicodeDecodeError, codec: str) -> DataFileError:
    what = f"byte 0x{error.object[error.start]:02x}"
    return place.error(
        f'{what} is not valid {codec.upper()}. Name the file\'s encoding, as in encoding="cp1252" or "cp1250", '
        'or pass encoding_errors="replace" to lose such bytes and read on.'
    )
