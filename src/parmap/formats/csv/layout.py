"""Working out, from a file's first records, its separator, its header, and what lies above the header.

Each guess needs evidence. Without it the file is refused, with the keyword that settles the matter.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, pairwise

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.formats.base import BLOCK_BYTES, Block
from parmap.formats.chunks import Chunk, FileLine, Lines
from parmap.formats.csv.dialect import Dialect, Record
from parmap.formats.csv.options import CsvOptions
from parmap.formats.csv.values import NA_WORDS
from parmap.formats.textfiles import open_text

_SEPARATORS = (b",", b"\t", b";", b"|")
_SAMPLE_RECORDS = 100
_LONGEST_TITLE = 20
_NUMBER = re.compile(rb"\s*[+-]?(?:\d[\d.,]*|\.\d+)(?:[eE][+-]?\d+)?\s*")
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n"])"?[\r\n]')

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: tuple[str, ...]
    """Empty for a file without records."""
    width: int = 0
    """The number of fields in a record. Those past the names are empty."""
    header: tuple[bytes, ...] = ()
    above: int = 0
    """How many records come before the first row."""
    body_offset: int = 0


@lru_cache(maxsize=64)
def layout_of(file: DataFile, options: CsvOptions) -> Layout:
    with open_text(Block(file), options.decoding) as text:
        text.warns = False
        data = b""
        for chunk in text.chunks(Lines()):
            data += chunk.data
            head = _Head(Chunk(data, FileLine(file)), options, whole=text.bytes_used == file.size)
            if head.is_enough():
                return head.layout()
    return _Head(Chunk(data, FileLine(file)), options, whole=True).layout()


class _Reading:
    """The first records as one separator splits them."""

    def __init__(self, dialect: Dialect, data: bytes, skipped: Sequence[int], options: CsvOptions, whole: bool) -> None:
        self.dialect = dialect
        wanted = _SAMPLE_RECORDS + len(skipped) + (options.header if isinstance(options.header, int) else 0)
        records = list(islice(dialect.records(data), wanted))
        self.is_full = len(records) == wanted
        if records and not whole and records[-1].end == len(data) and records[-1].fault:
            del records[-1]
        elif whole and options.skipfooter and not self.is_full:
            del records[-options.skipfooter :]
        kept = [(number, record) for number, record in enumerate(records) if number not in skipped]
        filled = [pair for pair in kept if any(field.strip() for field in pair[1].fields) or pair[1].fault]
        self.numbers = [number for number, _ in filled]
        self.rows = [record for _, record in filled]
        # pandas counts a row of bare separators, but no blank line.
        counted = [number for number, record in kept if record.fields]
        above = counted[: options.header] if isinstance(options.header, int) else []
        self.start = len(set(above).intersection(self.numbers))
        self.is_doubtful = False
        widths = Counter(len(row.fields) for row in self.rows[self.start :])
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)
        self.titled = options.header == "infer" and options.names is None and self._pass_title()

    def _pass_title(self) -> bool:
        """Start at the header, if what is above it is narrower than the table and the evidence is good."""
        last_width = len(self.rows[-1].fields) if self.rows else 0
        for width in dict.fromkeys((self.width, last_width)):
            start = next((i for i, row in enumerate(self.rows) if self._spans(row, width)), 0)
            if 0 < start <= _LONGEST_TITLE and self._is_title(self.rows[:start], start, width):
                self.start, self.width = start, width
                return True
        return False

    def _spans(self, row: Record, width: int) -> bool:
        """A spreadsheet pads a title with empty fields to the table's width."""
        used = _used(row.fields)
        return len(row.fields) >= width and used > 1 and (used > 2 or width < 5)

    def _is_title(self, above: list[Record], start: int, width: int) -> bool:
        header, *body = (row.fields for row in self.rows[start:])
        header = header[: _used(header)]
        if not body or sum(len(fields) in (width, len(header)) for fields in body) < 0.9 * len(body):
            return False
        if not all(header[1:]) or _NUMBER.fullmatch(header[0]):
            return False
        before, this, after = self.numbers[start - 1 : start + 2]
        worded = not any(map(_NUMBER.fullmatch, header))
        apart = worded and this - before > after - this
        over_numbers = any(not _NUMBER.fullmatch(header[i]) for i in _numeric_columns(body, len(header)))
        labels = not any(name.startswith(b" ") or name.endswith((b".", b"!", b"?")) for name in header)
        alone = all(_used(row.fields) == 1 or row.fields[0].endswith(b":") for row in above)
        prose = all(b" " in row.fields[0].strip() or row.fields[0].endswith(b":") for row in above)
        remarks = all(row.fields[0].startswith((b"#", b"//")) for row in above)
        if remarks or (labels and (over_numbers or apart)):
            return True
        self.is_doubtful = labels and worded and alone and prose and len(body) > 1
        return self.is_doubtful

    @property
    def header(self) -> list[bytes]:
        return self.rows[self.start].fields if self.start < len(self.rows) else []

    @property
    def agreement(self) -> float:
        """The share of records that are well formed and as wide as the first."""
        rows, width, used = self.rows[self.start :], len(self.header), _used(self.header)
        sound = [not row.fault and _used(row.fields) <= width and len(row.fields) >= used for row in rows]
        return sum(sound) / max(len(rows), 1)


class _Head:
    def __init__(self, chunk: Chunk, options: CsvOptions, whole: bool) -> None:
        self.chunk, self.options = chunk, options
        hint = _EXCEL_HINT.match(chunk.data)
        skipped = options.skiprows if isinstance(options.skiprows, tuple) else range(options.skiprows or bool(hint))
        given = options.sep.encode() if options.sep is not None else hint and hint[1]
        present = [sep for sep in _SEPARATORS if sep == b"," or sep in chunk.data]
        self.readings = []
        for sep in [given] if given else present:
            reading = _Reading(_dialect(sep, options), chunk.data, skipped, options, whole)
            if options.skipinitialspace is None and _is_spaced(reading):
                reading = _Reading(replace(reading.dialect, skips_spaces=True), chunk.data, skipped, options, whole)
            self.readings.append(reading)
        self.whole = whole

    def is_enough(self) -> bool:
        if self.whole or any(len(reading.rows) > reading.start + 10 for reading in self.readings):
            return True
        return len(self.chunk.data) > BLOCK_BYTES and any(len(r.rows) > r.start for r in self.readings)

    def layout(self) -> Layout:
        reading, options = self._choose(), self.options
        if not reading.header and not reading.rows[reading.start :]:
            return Layout(reading.dialect, options.names or (), len(options.names or ()), above=1 << 62)
        record, number = reading.rows[reading.start], reading.numbers[reading.start]
        if record.fault:
            raise quoting_error(self.chunk.at(record.start), record.fault)
        if b"\0" in self.chunk.data[record.start : record.end]:
            raise self.chunk.at(record.start).error(
                'there are NUL bytes, so this is not text. If it is UTF-16, pass encoding="utf-16-le" or "utf-16-be".'
            )
        if options.header is None or (options.header == "infer" and options.names is not None):
            names = options.names or tuple(map(str, range(len(record.fields))))
            return Layout(reading.dialect, names, len(names), tuple(map(str.encode, options.names or ())), number)
        if options.header == "infer":
            self._check_header(reading)
            self._warn_of_second_header(reading)
        if reading.is_doubtful:
            warn(
                f"{self.chunk.at(record.start)} was read as the header, and what is above it as a title. "
                f"Pass skiprows={number} to confirm that, or header=0 if the first line is the header."
            )
        elif reading.titled:
            _logger.info("%s: what is above this line was taken for a title.", self.chunk.at(record.start))
        used = max(_used(row.fields) for row in reading.rows[reading.start :])
        header = record.fields[: max(used, 1)]
        names = options.names or _names(header)
        width = max(len(record.fields), len(names))
        return Layout(reading.dialect, names, width, tuple(header), number + 1, record.end)

    def _choose(self) -> _Reading:
        readings = self.readings
        if self.options.names is not None:
            readings = [reading for reading in readings if len(reading.header) == len(self.options.names)] or readings
        splitting = [reading for reading in readings if len(reading.header) > 1]
        if not splitting:
            if len(self.readings) > 1:
                self._refuse_hidden_table(readings[0])
            return readings[0]
        best = max((reading.agreement, not reading.titled) for reading in splitting)
        tied = [reading for reading in splitting if (reading.agreement, not reading.titled) == best]
        tabbed = [reading for reading in tied if reading.dialect.sep == b"\t"]
        if tabbed and re.search(r"\.(tsv|tab)(\.|$)", self.chunk.place.file.name.lower()):
            return tabbed[0]
        # A comma before a space is punctuation.
        tied = [reading for reading in tied if not (reading.dialect.skips_spaces and len(tied) > 1)] or tied
        if len(tied) > 1 and best[0] == 1:
            choices = " or ".join(f"sep={reading.dialect.sep.decode()!r}" for reading in tied)
            raise self._at(tied[0]).error(f"more than one separator splits the rows evenly. Pass {choices}.")
        return tied[0]

    def _refuse_hidden_table(self, single: _Reading) -> None:
        """One column whose values all split evenly may be a table under a title."""
        for reading in self.readings:
            body = [len(row.fields) for row in reading.rows[reading.start + 1 :]]
            if reading is not single and len(body) > 1 and len(set(body)) == 1 and body[0] > 1:
                raise self._at(reading).error(
                    f"this line has one field, but each below it has {body[0]} if {reading.dialect.sep.decode()!r} "
                    'separates them. If it is a title, pass skiprows=1. If the file has one column, pass sep=",".'
                )

    def _check_header(self, reading: _Reading) -> None:
        """Refuse a first row that is more likely data or a title than names."""
        header, *body = (row.fields for row in reading.rows[reading.start :])
        numeric = _numeric_columns(body, len(header))
        cells = [header[index].strip() for index in numeric if header[index]]
        if (
            cells
            and all(map(_NUMBER.fullmatch, cells))
            and not _are_labels(cells, len(cells) == sum(map(bool, header)))
        ):
            raise self._at(reading).error(
                f"this looks like a row and not a header, because {cells[0].decode()!r} stands above a column of "
                "numbers. If the file has no header, pass header=None or column_names=[...]. If it has, pass header=0."
            )
        if len(body) < 2 or not all(body[0][1 : _used(body[0])]) or any(map(_NUMBER.fullmatch, body[0])):
            return
        this, following = reading.numbers[reading.start : reading.start + 2]
        gaps = not all(header[1 : _used(body[0])])
        over_numbers = any(index < _used(body[0]) for index in _numeric_columns(body[1:], len(header)))
        if (over_numbers and (gaps or following > this + 1)) or (gaps and _used(header) == 1 and header[0]):
            raise self._at(reading).error(
                "this may be a title or a row of group names, since the next row looks like the header. "
                f"If so, pass skiprows={following}. If this line is the header, pass header=0."
            )

    def _warn_of_second_header(self, reading: _Reading) -> None:
        """A title as wide as the table looks like a header above units, or above a row with a word for a number."""
        if (word := _name_above_numbers([row.fields for row in reading.rows[reading.start + 1 :]])) is not None:
            following = reading.numbers[reading.start + 1]
            warn(
                f"{self._at(reading)} was read as the header, but the next row has {word.decode()[:40]!r} above a "
                f"column of numbers. If that row is the header, pass skiprows={following}; "
                f"if it holds units, skiprows=[{following}]; if it is a row like the others, header=0."
            )

    def _at(self, reading: _Reading) -> FileLine:
        return self.chunk.at(reading.rows[reading.start].start)


def quoting_error(place: FileLine, fault: str) -> DataFileError:
    return place.error(
        f"{fault}. If quotes are plain text in this file, pass quoting=3. "
        'If it writes a quote within a field as \\", pass escapechar="\\\\".'
    )


def _dialect(sep: bytes, options: CsvOptions) -> Dialect:
    quote, escape, comment, terminator = (
        (mark or "").encode()
        for mark in (options.quotechar, options.escapechar, options.comment, options.lineterminator)
    )
    sep = b"\t" if sep == rb"\t" else sep
    if len(sep) > 1:
        try:
            if re.compile(sep).match(b""):
                sep = re.escape(sep)
        except re.error as error:
            raise ValueError(
                f"A sep of several characters is a regular expression, and this is not one: {error}"
            ) from None
    return Dialect(sep, quote, options.doublequote, escape, comment, terminator, bool(options.skipinitialspace))


def _is_spaced(reading: _Reading) -> bool:
    """Tell whether a space follows each separator, as people type it."""
    first = [field.startswith(b" ") for field in reading.header[1:] if field]
    every = [field.startswith(b" ") for row in reading.rows[reading.start :] for field in row.fields[1:] if field]
    return bool(first) and all(first) and 2 * sum(every) > len(every)


def _used(fields: Sequence[bytes]) -> int:
    """Count the fields up to the last that is not empty."""
    return next((index for index in range(len(fields), 0, -1) if fields[index - 1].strip()), 0)


def _numeric_columns(rows: Sequence[Sequence[bytes]], width: int) -> list[int]:
    columns = ([fields[index] for fields in rows[:20] if any(fields[index : index + 1])] for index in range(width))
    return [index for index, cells in enumerate(columns) if cells and all(map(_NUMBER.fullmatch, cells))]


def _name_above_numbers(rows: Sequence[Sequence[bytes]]) -> bytes | None:
    """If the first row has no number, return a word of it that has only numbers below it, two at least."""
    if not rows or any(map(_NUMBER.fullmatch, rows[0])):
        return None
    for index, word in enumerate(rows[0]):
        cells = [fields[index].strip() for fields in rows[1:] if index < len(fields)]
        values = [cell for cell in cells if cell and cell.decode() not in NA_WORDS]
        if word.strip().decode() not in ("", *NA_WORDS) and len(values) > 1 and all(map(_NUMBER.fullmatch, values)):
            return word
    return None


def _are_labels(cells: list[bytes], alone: bool) -> bool:
    """Numbers can be names: pandas' 0, 1, 2, or a run of years or levels beside other names."""
    if not all(cell.isdigit() and len(cell) < 10 for cell in cells):
        return False
    numbers = list(map(int, cells))
    if numbers == list(range(len(numbers))):
        return alone or len(numbers) > 1
    years = all(1800 <= number <= 2200 for number in numbers) and numbers == sorted(set(numbers))
    return len(numbers) > 1 and (
        years or (not alone and len(numbers) > 2 and all(b == a + 1 for a, b in pairwise(numbers)))
    )


def _names(header: Sequence[bytes]) -> tuple[str, ...]:
    """Name unnamed and repeated columns as pandas does."""
    given = [field.decode() or f"Unnamed: {index}" for index, field in enumerate(header)]
    names: dict[str, None] = {}
    for name in given:
        unique, count = name, 0
        while unique in names or (count and unique in given):
            count += 1
            unique = f"{name}.{count}"
        names[unique] = None
    return tuple(names)
