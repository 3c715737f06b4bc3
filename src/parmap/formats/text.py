"""Plain text: a row for each line, paragraph or file."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa

from parmap.files import DataFile
from parmap.formats.base import BLOCK_BYTES, PART_BYTES, Block, ByteRanges, Columns, Format, check_choice
from parmap.formats.chunks import LONGEST_RECORD, Anywhere, Chunk, FileLine, Lines
from parmap.formats.encodings import Decoding
from parmap.formats.pieces import strings, to_pieces
from parmap.formats.textfiles import open_text, plain_head
from parmap.keywords import accept_defaults
from parmap.table.features import Features


class TextFormat(Format):
    def __init__(
        self,
        features: Features | None,
        *,
        sample_by: str = "line",
        keep_linebreaks: bool = False,
        encoding: str | None = None,
        encoding_errors: str | None = None,
        chunksize: int | None = None,
        **others: object,
    ) -> None:
        accept_defaults("load_dataset", others, {})
        check_choice("sample_by", sample_by, ("line", "paragraph", "document"))
        if features is not None and len(features) != 1:
            raise ValueError(f"A text file has one column, but features= has {list(features)}")
        self._column = next(iter(features or ["text"]))
        self._sample_by, self._keep_linebreaks = sample_by, keep_linebreaks
        self._decoding = Decoding.of(encoding, encoding_errors)
        super().__init__(features, (sample_by, keep_linebreaks, self._decoding))

    def blocks(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return ByteRanges(files, BLOCK_BYTES, self._can_cut)

    def parts(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return ByteRanges(files, PART_BYTES, self._can_cut)

    def _can_cut(self, file: DataFile) -> bool:
        return self._sample_by == "line" and plain_head(file, self._decoding) is not None

    def read(self, block: Block, first_row: int = 0) -> Generator[Columns, None, None]:
        by_line = self._sample_by == "line"
        with open_text(block, self._decoding, may_be_html=True) as text:
            chunks, rows = text.chunks(Lines() if by_line else Anywhere()), 0
            for place, column in self._lines(chunks) if by_line else self._passages(chunks, FileLine(block.file)):
                yield to_pieces({self._column: column}, self.features, first_row + rows, place.after)
                rows += len(column)
            if not rows:
                yield to_pieces({self._column: strings([])}, self.features, 0, FileLine(block.file).after)

    def _lines(self, chunks: Iterator[Chunk]) -> Iterator[tuple[FileLine, pa.Array]]:
        for chunk in chunks:
            data = _with_line_feeds(chunk.data)
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 10)
            unended = not data.endswith(b"\n")
            if self._keep_linebreaks:
                ends += 1
            else:
                ends -= np.arange(len(ends))
                data = data.replace(b"\n", b"")
            offsets = np.concatenate([[0], ends, np.full(int(unended), len(data))]).astype(np.int32)
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
            yield chunk.place, pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)

    def _passages(self, chunks: Iterator[Chunk], place: FileLine) -> Iterator[tuple[FileLine, pa.Array]]:
        """Yield paragraphs, which a blank line ends, or the whole document."""
        rest = bytearray()
        for chunk in chunks:
            searched = max(len(rest) - 1, 0)
            rest += _with_line_feeds(chunk.data)
            if self._sample_by == "paragraph" and rest.find(b"\n\n", searched) >= 0:
                *ended, last = bytes(rest).split(b"\n\n")
                yield place, strings([paragraph for paragraph in ended if paragraph])
                place, rest = place.after(rest.count(b"\n") - last.count(b"\n")), bytearray(last)
            if len(rest) > LONGEST_RECORD:
                raise place.error(
                    f"a {self._sample_by} is longer than the limit of {LONGEST_RECORD >> 20} MiB. "
                    'Pass sample_by="line".'
                )
        if rest or self._sample_by == "document":
            yield place, strings([bytes(rest)])


def _with_line_feeds(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
