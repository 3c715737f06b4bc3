"""Plain text: a row for each line, paragraph or file."""

import re
from collections.abc import Generator, Iterator, Sequence
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.files import DataFile
from parmap.formats.base import BLOCK_BYTES, PART_BYTES, Block, ByteRanges, Columns, FileFormat, check_choice
from parmap.formats.chunks import LONGEST_RECORD, Anywhere, Chunk, FileLine, Lines, LinesEndedBy
from parmap.formats.encodings import Decoding
from parmap.formats.pieces import strings, to_pieces
from parmap.formats.textfiles import open_text, plain_head, was_misread
from parmap.keywords import accept_defaults
from parmap.table.features import Features

# By the value of `newline`. With None, each ending has become LF by then.
_LINE_ENDS = {None: b"\n", "": b"(?>\r\n?|\n)", "\n": b"\n", "\r": b"\r", "\r\n": b"\r\n"}


class TextFormat(FileFormat):
    _newline: str | None = None  # A pickle may lack it.

    def __init__(
        self,
        features: Features | None,
        *,
        sample_by: str = "line",
        keep_linebreaks: bool = False,
        newline: str | None = None,
        encoding: str | None = None,
        encoding_errors: str | None = None,
        chunksize: int | None = None,
        **others: object,
    ) -> None:
        accept_defaults("load_dataset", others, {})
        check_choice("sample_by", sample_by, ("line", "paragraph", "document"))
        check_choice("newline", newline, list(_LINE_ENDS))
        if features is not None and len(features) != 1:
            raise ValueError(f"A text file has one column, but features= has {list(features)}")
        self._column = next(iter(features or ["text"]))
        self._sample_by, self._keep_linebreaks, self._newline = sample_by, keep_linebreaks, newline
        self.reads_empty_markers = sample_by != "document"
        self._decoding = Decoding.of(encoding, encoding_errors)
        settings = (sample_by, keep_linebreaks, self._decoding)
        super().__init__(features, settings if newline is None else (*settings, newline))

    def blocks(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return ByteRanges(files, BLOCK_BYTES, self._can_cut)

    def parts(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return ByteRanges(files, PART_BYTES, self._can_cut)

    def _can_cut(self, file: DataFile) -> bool:
        return self._sample_by == "line" and plain_head(file, self._decoding) is not None

    def read(self, block: Block, first_row: int = 0) -> Generator[Columns, None, None]:
        lines, rows = LinesEndedBy(self._newline.encode()) if self._newline else Lines(), 0
        with open_text(block, self._decoding, lines=lines, may_be_html=True) as text:
            columns: Iterator[tuple[FileLine, pa.Array]]
            if self._sample_by == "line":
                columns = ((chunk.place, self._lines(chunk.data)) for chunk in text.chunks(lines))
            else:
                columns = self._passages(text.chunks(Anywhere()), FileLine(block.file))
            for place, column in columns:
                yield to_pieces({self._column: column}, self.features, first_row + rows, place.after)
                rows += len(column)
            if not rows:
                yield to_pieces({self._column: strings([])}, self.features, 0, FileLine(block.file).after)

    def reads_as_released(self, files: Sequence[DataFile]) -> bool:
        return not any(was_misread(file, self._decoding) for file in files)

    def _translated(self, data: bytes) -> bytes:
        if self._newline is not None or b"\r" not in data:
            return data
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _lines(self, data: bytes) -> pa.Array:
        data = self._translated(data)
        if self._newline in ("\r", "\r\n") or (self._newline == "" and b"\r" in data):
            *parts, last = re.split(b"(%s)" % _LINE_ENDS[self._newline], data)
            lines = list(map(add, parts[::2], parts[1::2])) if self._keep_linebreaks else parts[::2]
            return strings([*lines, last] if last else lines)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 10)
        unended = not data.endswith(b"\n")
        if self._keep_linebreaks:
            ends += 1
        else:
            ends -= np.arange(len(ends))
            data = data.replace(b"\n", b"")
        offsets = np.concatenate([[0], ends, np.full(int(unended), len(data))]).astype(np.int32)
        return pa.Array.from_buffers(pa.string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])

    def _passages(self, chunks: Iterator[Chunk], place: FileLine) -> Iterator[tuple[FileLine, pa.Array]]:
        """Yield paragraphs, which a blank line ends, or the whole document."""
        rest, blank_line = bytearray(), re.compile(_LINE_ENDS[self._newline] * 2)
        for chunk in chunks:
            searched = max(len(rest) - 3, 0)
            rest += self._translated(chunk.data)
            if self._sample_by == "paragraph" and blank_line.search(rest, searched):
                *ended, last = blank_line.split(bytes(rest))
                yield place, strings([paragraph for paragraph in ended if paragraph])
                place, rest = place.after(rest.count(b"\n") - last.count(b"\n")), bytearray(last)
            if len(rest) > LONGEST_RECORD:
                raise place.error(
                    f"a {self._sample_by} is longer than the limit of {LONGEST_RECORD >> 20} MiB. "
                    'Pass sample_by="line".'
                )
        if rest or self._sample_by == "document":
            yield place, strings([bytes(rest)])


class VerbatimTextFormat(TextFormat):
    """Text as HF reads it: always UTF-8, with a byte order mark as part of the first row."""

    def __init__(self, features: Features | None, **keywords: Any) -> None:
        super().__init__(features, encoding="utf-8", **keywords)
        self._decoding = _KeepingMark("utf-8")


class _KeepingMark(Decoding):
    drops_mark = False
