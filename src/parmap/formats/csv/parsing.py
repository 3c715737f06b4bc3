"""From a block of a CSV file to columns of strings: by Arrow's parser where it is right, else field by field."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from parmap.alerts import warn
from parmap.files import DataFile
from parmap.files.opening import open_stored
from parmap.formats.base import Block
from parmap.formats.chunks import OVERHANG, Chunk, FileLine, cut
from parmap.formats.csv.dialect import QUOTED_EMPTY, Dialect, Record, RecordEnds
from parmap.formats.csv.layout import CsvLayout
from parmap.formats.csv.options import CsvOptions
from parmap.formats.csv.values import lengths, with_nulls
from parmap.formats.pieces import strings
from parmap.formats.textfiles import open_text
from parmap.table.arrow.arrays import numpy_to_arrow

_ONLY_SPACES = re.compile(rb"[\r\n][ \t]+(?:[\r\n]|\Z)")
_HEADERS = 'If it is a header, pass on_bad_lines="skip" to drop it.'


class ParsedChunk:
    """The rows of one chunk, as columns of text. `notes` are warnings that hold for the whole file."""

    def __init__(self, chunk: Chunk, layout: CsvLayout, options: CsvOptions, paired: bool = False) -> None:
        self._chunk, self._layout, self._options = chunk, layout, options
        self.size, self.notes = len(chunk.data), set[str]()
        columns = self._by_arrow() if paired or layout.dialect.suits_arrow(chunk.data) else None
        if columns is None:
            rows = [record.fields for record in self._rows(warns=options.on_bad_lines == "warn")]
            columns = [self._column([row[index] for row in rows]) for index in range(len(layout.names))]
        if options.quoting is None and layout.dialect.sep == b"\t" and layout.width > 1:
            self._check_quotes(len(columns[0]))
        self.columns = dict(zip(layout.names, columns, strict=True))

    def place(self, row: int) -> FileLine:
        return self._chunk.at(next((record.start for record in islice(self._rows(warns=False), row, None)), 0))

    def _column(self, cells: list[bytes]) -> pa.Array:
        if not self._layout.quotes_empty_text:
            return strings(cells)
        return with_nulls(strings(cells), np.array([not cell and cell is not QUOTED_EMPTY for cell in cells], np.bool_))

    def _note_bare_rows(self) -> None:
        self.notes.add(
            f"{self._chunk.place.file.name} has lines with nothing but separators, which were dropped. "
            "To keep them as rows of None, pass features=, or skip_blank_lines=False, which keeps blank lines too."
        )

    def _check_quotes(self, rows: int) -> None:
        """Many tab-separated files use no quoting. Two stray quotes in one would swallow all rows between them."""
        data, dialect, tabs = self._chunk.data, self._layout.dialect, self._layout.width - 1
        if not dialect.quote or dialect.quote not in data or data.count(b"\t") <= rows * tabs:
            return
        for record in dialect.records(data):
            lines = [line for line in data[record.start : record.end].splitlines() if line]
            # A line that starts with a tab is more likely indented text than a row.
            if len(lines) > 1 and all(line.count(b"\t") == tabs and line[:1] != b"\t" for line in lines):
                advice = "If quotes are plain text here, pass quoting=3. If they enclose fields, pass quoting=0."
                if not self._options.declared:
                    cause = f"quotes join {len(lines):,} lines into one row, but each of them looks like a row"
                    raise self._chunk.at(record.start).error(f"{cause} of its own. {advice}")
                self.notes.add(f"In {self._chunk.place.file.name}, quotes join lines that look like rows. {advice}")

    def _by_arrow(self) -> list[pa.Array] | None:
        data, layout, dialect = self._chunk.data, self._layout, self._layout.dialect
        if data.startswith(codecs.BOM_UTF8) or data.endswith(b"\x1a"):
            return None
        if layout.width == 1 and _ONLY_SPACES.search(b"\n" + data):
            return None
        numbers = list(map(str, range(layout.width)))
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=numbers),
                arrow_csv.ParseOptions(
                    delimiter=dialect.sep.decode(),
                    quote_char=dialect.quote.decode() or False,
                    double_quote=dialect.doublequote,
                    newlines_in_values=True,
                    ignore_empty_lines=self._options.skip_blank_lines,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(numbers, pa.string()),
                    check_utf8=False,
                    null_values=[""],
                    strings_can_be_null=layout.quotes_empty_text,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not len(table):
            return None
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        columns, padding = columns[: len(layout.names)], columns[len(layout.names) :]
        if any(lengths(column).any() for column in padding) or self._may_repeat_header(columns):
            return None
        if layout.width == 1 or self._options.declared or not self._options.skip_blank_lines:
            return columns
        empty = np.ones(len(table), np.bool_)
        for column in columns:
            empty &= lengths(column) == 0
            if not empty.any():
                return columns
        self._note_bare_rows()
        return [column.filter(numpy_to_arrow(~empty)) for column in columns]

    def _may_repeat_header(self, columns: list[pa.Array]) -> bool:
        # The first field is left out: where files were joined, a byte order mark comes before it.
        named = list(zip(self._layout.header, columns, strict=False))[1:]
        return bool(named) and all(column.index(strings([name])[0]).as_py() >= 0 for name, column in named if name)

    def _rows(self, warns: bool) -> Iterator[Record]:
        layout, options, chunk = self._layout, self._options, self._chunk
        count, header = len(layout.names), list(layout.header)
        name, quote = b"".join(header[:1]), layout.dialect.quote
        first_names = (name, codecs.BOM_UTF8 + name, codecs.BOM_UTF8 + quote + name + quote)
        for record in layout.dialect.records(chunk.data):
            fields = record.fields
            if record.fault:
                raise chunk.at(record.start).error(record.fault)
            if not any(fields) and not (len(fields) == layout.width and (layout.width == 1 or options.declared)):
                line = chunk.data[record.start : record.end].rstrip(b"\r\n")
                if options.declares_text and line.isspace() and line.count(layout.dialect.sep) + 1 == layout.width:
                    yield record._replace(fields=line.split(layout.dialect.sep))
                elif not options.skip_blank_lines:
                    if not (layout.dialect.comment and line.startswith(layout.dialect.comment)):
                        yield record._replace(fields=[b""] * count)
                elif fields:
                    self._note_bare_rows()
                continue
            short, long = len(fields) < count, any(field.strip() for field in fields[count:])
            if short or long:
                cause = f"this row has {len(fields)} field{'s' * (len(fields) > 1)}, and not {count}"
            elif len(header) > 1 and fields[1:count] == header[1:] and fields[0] in first_names:
                cause = "this row repeats the names of the columns"
                if options.on_bad_lines == "error" and options.is_stated:
                    advice = "If that is the first line, pass header=0." if options.lacks_header else _HEADERS
                    self.notes.add(f"{chunk.place.file.name} has a row that names the columns. It was kept. {advice}")
                    yield record
                    continue
            else:
                yield record
                continue
            if options.on_bad_lines == "error":
                advice = self._advice(long) if short or long else f"{_HEADERS} If it is data, pass header=0."
                raise chunk.at(record.start).error(f"{cause}. {advice}")
            if warns:
                fate = "filled up with None" if short else "skipped"
                warn(f"{chunk.at(record.start)}: {cause}. It was {fate}.")
            if short:
                yield record._replace(fields=fields + [b""] * (count - len(fields)))

    def _advice(self, long: bool) -> str:
        if not long:
            return (
                'Pass on_bad_lines="warn" to fill short rows up with None (it drops long ones, and names each), '
                "or skipfooter= if a footer starts here."
            )
        sep = self._layout.dialect.sep.decode()
        if len(self._layout.names) == 1:
            unused = "\x1f" if b"\t" in self._chunk.data else "\t"
            return (
                f"If the file has one column, and {sep!r} is text in it, pass sep={unused!r}. "
                "If a title comes before the header, pass skiprows=."
            )
        return (
            f"A field may hold {sep!r} without quotes; quote it in the file. Pass sep= if that is not the separator, "
            "or skiprows= if a title comes before the header. To keep every field, pass header=0, column_names=[...] "
            'with a name for each, and on_bad_lines="warn", which fills up shorter rows but loses longer ones.'
        )


def parse_block(
    block: Block, layout: CsvLayout, options: CsvOptions, chunk_bytes: int, warns: bool
) -> Iterator[ParsedChunk]:
    starts = _known_starts(block.file, layout.dialect)
    start = _record_start(block, layout.dialect) if block.start else 0
    with open_text(block, options.decoding, start, warns=warns) as text:
        records = RecordEnds(layout.dialect)
        records.chunk_bytes = chunk_bytes
        chunks = _below_header(text.chunks(records), layout.dialect, 0 if block.start else layout.above)
        if options.counts_rows:
            yield from (ParsedChunk(chunk, layout, options) for chunk in _counted(chunks, layout, options))
        else:
            for chunk in chunks:
                paired = records.were_paired()
                if chunk.data:
                    yield ParsedChunk(chunk, layout, options, paired)
        if block.stop is not None:
            starts[block.stop] = text.offset


@lru_cache(maxsize=4096)
def _known_starts(file: DataFile, dialect: Dialect) -> dict[int, int]:
    """For offsets in a file, where the first record at or after each starts."""
    return {}


def _record_start(block: Block, dialect: Dialect) -> int:
    """Scan from the last known record, because only what precedes a line break shows whether it is within quotes."""
    starts, size = _known_starts(block.file, dialect), (block.stop or 0) - block.start
    offset = next((offset for offset in range(block.start, 0, -size) if offset in starts), 0)
    position = starts.get(offset, 0)
    if not offset:
        with open_stored(block.file) as stored:
            position = 3 * (stored.read(3) == codecs.BOM_UTF8)
    while offset < block.start:
        offset += size
        with open_stored(block.file, position, offset + OVERHANG) as stored:
            chunks = cut(stored, RecordEnds(dialect), FileLine(block.file, position), offset - position)
            starts[offset] = position = position + sum(len(chunk.data) for chunk in chunks)
    return position


def _below_header(chunks: Iterator[Chunk], dialect: Dialect, above: int) -> Iterator[Chunk]:
    for chunk in chunks:
        end = 0
        for record in islice(dialect.records(chunk.data), above):
            end, above = record.end, above - 1
        yield Chunk(chunk.data[end:], chunk.at(end)) if end else chunk


def _counted(chunks: Iterator[Chunk], layout: CsvLayout, options: CsvOptions) -> Iterator[Chunk]:
    """Apply `skiprows`, `skipfooter` and `nrows` before parsing, since what they leave out need not be well formed."""
    skipped = set(options.skiprows) if isinstance(options.skiprows, tuple) else set()
    held: deque[tuple[Chunk, Record]] = deque()
    number, left = layout.above, options.nrows
    for chunk in chunks:
        runs: list[tuple[Chunk, int, int]] = []
        for record in layout.dialect.records(chunk.data):
            if record.fault and record.end == len(chunk.data) and left != 0 and b"\n" in chunk.data[record.start : -1]:
                raise chunk.at(record.start).error(record.fault)
            if number not in skipped:
                held.append((chunk, record))
            number += 1
            if len(held) > options.skipfooter and left != 0:
                owner, (start, end, fields, _) = held.popleft()
                if runs and runs[-1][0] is owner and runs[-1][2] == start:
                    start = runs.pop()[1]
                runs.append((owner, start, end))
                is_empty_row = len(fields) == layout.width and (layout.width == 1 or options.declared)
                if left is not None and (any(fields) or is_empty_row or not options.skip_blank_lines):
                    left -= 1
            if left == 0:
                break
        yield from (Chunk(owner.data[start:end], owner.at(start)) for owner, start, end in runs)
        if left == 0:
            return
