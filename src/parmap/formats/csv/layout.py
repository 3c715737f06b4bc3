"""Working out, from a file's first records, its separator, its header, and what lies above the header.

The plain reading wins where it fits what the caller stated. A guess that drops a line or changes a cell leaves a note
for the user. Without evidence for a guess the file is refused, with the keyword that settles the matter.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, pairwise

from parmap.files import DataFile
from parmap.formats.base import BLOCK_BYTES, Block
from parmap.formats.chunks import Chunk, FileLine, Lines
from parmap.formats.csv.dialect import Dialect
from parmap.formats.csv.options import CsvOptions
from parmap.formats.csv.values import NA_WORDS
from parmap.formats.textfiles import open_text

ROW_NAMES = "__index_level_0__"
"""What HF calls a first column that the header leaves out, as R writes it."""

_SEPARATORS = (b",", b"\t", b";", b"|")
_SAMPLE_RECORDS = 100
_LONGEST_TITLE = 20
_NO_WORDS = {*NA_WORDS, "inf", "-inf"}
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n"])"?[\r\n]')
_is_number = re.compile(rb"\s*[+-]?(?:\d[\d.,]*|\.\d+)(?:[eE][+-]?\d+)?\s*").fullmatch
_splits_number = re.compile(rb";[\d.-]+,\d|^[\d.-]+,\d+;").search

_Fields = Sequence[bytes]


@dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    names: tuple[str, ...]
    """Empty for a file without records."""
    width: int = 0
    """The number of fields in a record. Those past the names are empty."""
    header: tuple[bytes, ...] = ()
    above: int = 0
    """How many records come before the first row."""
    body_offset: int = 0
    notes: tuple[str, ...] = ()
    """The warnings about what was guessed."""
    quotes_empty_text: bool = False
    """Whether `""` is empty text, and only a bare empty cell is None."""
    is_as_released: bool = True
    """False if the first release may have split the rows in another way."""


@lru_cache(maxsize=64)
def layout_of(file: DataFile, options: CsvOptions) -> CsvLayout:
    with open_text(Block(file), options.decoding, warns=False) as text:
        data = b""
        for chunk in text.chunks(Lines()):
            data += chunk.data
            samples = _samples(Chunk(data, FileLine(file)), options, whole=text.offset == file.size)
            most_rows = max(len(sample.rows) for sample in samples)
            if text.offset == file.size or most_rows > (0 if len(data) > BLOCK_BYTES else _LONGEST_TITLE):
                return _choose(samples, options).layout()
    return _choose(_samples(Chunk(data, FileLine(file)), options, whole=True), options).layout()


class _Sample:
    """The first records as one separator splits them. `rows` are those with content, from the header on."""

    def __init__(self, dialect: Dialect, chunk: Chunk, skipped: Sequence[int], options: CsvOptions, whole: bool):
        self.dialect, self._chunk, self._options = dialect, chunk, options
        header_row = options.header if isinstance(options.header, int) else 0
        wanted = _SAMPLE_RECORDS + len(skipped) + header_row
        self._records = records = list(islice(dialect.records(chunk.data), wanted))
        if records and not whole and records[-1].end == len(chunk.data) and records[-1].is_unclosed:
            del records[-1]
        elif whole and options.skipfooter and len(records) < wanted:
            del records[-options.skipfooter :]
        self._kept = [number for number in range(len(records)) if number not in skipped]
        # pandas counts a row of bare separators, but no blank line.
        counted = [number for number in self._kept if records[number].fields][header_row:]
        is_filled = len if "" in options.declared else _used
        self._numbers = [number for number in counted if is_filled(records[number].fields) or records[number].fault]
        self.rows = [records[number].fields for number in self._numbers]
        self.is_declared = bool(options.declared) and set(options.declared) <= set(options.names or self._header_names)
        self.title = self._title() if options.header == "infer" and options.names is None else []
        del self._numbers[: len(self.title)], self.rows[: len(self.title)]
        self.header, *self.body = self.rows or [[]]
        self.has_row_names = self._has_row_names()
        width, used = len(self.header) + self.has_row_names, _used(self.header)
        sampled = [records[number] for number in self._numbers]
        sound = [not r.fault and _used(r.fields) <= width and len(r.fields) >= used for r in sampled]
        self.agreement = sum(sound) / max(len(sound), 1)
        """The share of the rows that are well formed and as wide as the first."""

    @property
    def _header_names(self) -> tuple[str, ...]:
        first = self.rows[0] if self.rows else []
        if self._options.lacks_header:
            return tuple(map(str, range(len(first))))
        return _names(first, self._options.declared)

    @property
    def fits_columns(self) -> bool:
        """Tell whether the first row has the columns that the caller named."""
        return len(self.header) == len(self._options.names) if self._options.names else self.is_declared

    @property
    def is_spaced(self) -> bool:
        """Tell whether a space follows each separator, as people type it."""
        first = [field.startswith(b" ") for field in self.header[1:] if field]
        every = [field.startswith(b" ") for row in self.rows for field in row[1:] if field]
        return bool(first) and all(first) and 2 * sum(every) > len(every)

    def place(self, record: int | None = None) -> FileLine:
        return self._chunk.at(self._records[self._numbers[0] if record is None else record].start)

    def _title(self) -> list[int]:
        """Return the numbers of the records above the header, if they are narrower than the table."""
        widths = Counter(map(len, self.rows))
        if not widths or self.is_declared:
            return []
        for width in (max(widths, key=lambda width: (widths[width], width)), len(self.rows[-1])):
            # A spreadsheet pads a title with empty fields to the table's width.
            spans = (len(row) >= width and _used(row) > 1 + (width > 4) for row in self.rows[: _LONGEST_TITLE + 1])
            start = next((index for index, wide in enumerate(spans) if wide), 0)
            if start and self._is_header(start, width):
                return self._numbers[:start]
        return []

    def _is_header(self, start: int, width: int) -> bool:
        above, header, body = self.rows[:start], self.rows[start][: _used(self.rows[start])], self.rows[start + 1 :]
        if not body or sum(len(row) in (width, len(header)) for row in body) < 0.9 * len(body):
            return False
        if not all(header[1:]) or _is_number(header[0]):
            return False
        if all(row[0].startswith((b"#", b"//")) for row in above):
            return True
        if any(name.startswith(b" ") or name.endswith((b".", b"!", b"?")) for name in header):
            return False
        before, this, after = self._numbers[start - 1 : start + 2]
        prose = all(row[0].endswith(b":") or (_used(row) == 1 and b" " in row[0].strip()) for row in above)
        set_apart = this - before > after - this or (prose and len(body) > 1)
        over_numbers = any(not _is_number(header[index]) for index in _numeric_columns(body[:20], len(header)))
        return over_numbers or (set_apart and not any(map(_is_number, header)))

    def _has_row_names(self) -> bool:
        """Tell whether each row starts with a name of its own, and has one field more than the header."""
        names = {row[0] for row in self.body}
        if self._options.lacks_header or self._options.names or len(names) < len(self.body):
            return False
        is_known = self._options.sep is not None or self.dialect.sep == b","
        # A separator before a space is punctuation.
        wider = all(len(row) == len(self.header) + 1 and row[-1][:1] != b" " for row in self.body)
        is_plain = len(self.header) > 1 or (is_known and all(map(bytes.isdigit, names)))
        return wider and is_plain and any(row[-1] for row in self.body)

    def layout(self) -> CsvLayout:
        options, dialect, tells_empty = self._options, self.dialect, self._options.tells_empty_text
        if not self.rows:
            above = self._kept[0] if options.lacks_header and options.names and self._kept else 1 << 62
            names = options.names or ()
            return CsvLayout(dialect, names, len(names), above=above, quotes_empty_text=tells_empty and len(names) > 1)
        number, record = self._numbers[0], self._records[self._numbers[0]]
        text = self._chunk.data[record.start : record.end]
        if record.fault:
            raise self.place().error(record.fault)
        if b"\0" in text and not self.is_declared:
            raise self.place().error(
                'there are NUL bytes, so this is not text. If it is UTF-16, pass encoding="utf-16-le" or "utf-16-be".'
            )
        if options.lacks_header:
            names = options.names or self._header_names
            layout = CsvLayout(dialect, names, len(names), tuple(map(str.encode, options.names or ())), self._kept[0])
        else:
            used = len(self.header) if self.is_declared else max(1, *map(_used, self.rows))
            header, extra = self.header[:used], (ROW_NAMES,) * self.has_row_names
            names = options.names or (*extra, *_names(header, options.declared))
            width = max(len(self.header), len(names))
            layout = CsvLayout(dialect, names, width, (b"",) * len(extra) + tuple(header), number + 1, record.end)
        # A program that quotes all text writes None as "" too.
        quotes_all = any(b'"%s"' % field in text for field in self.header[:8] if re.fullmatch(rb"[\w .-]+", field))
        kept_more = self.has_row_names or (self.is_spaced and options.skipinitialspace is None)
        return replace(
            layout,
            notes=tuple(self._guesses()),
            quotes_empty_text=tells_empty and layout.width > 1 and not quotes_all,
            is_as_released=not kept_more and (options.skip_blank_lines or layout.above >= number),
        )

    def _guesses(self) -> Iterator[str]:
        options, number = self._options, self._numbers[0]
        if self.title:
            is_single = len(self._records[self.title[0]].fields) == 1
            unused = next((sep for sep in (b",", b"\t", b"\x1f") if sep not in self._chunk.data), b"\x1f").decode()
            yield (
                f"{self.place(self.title[0])} starts a title, which was dropped, and line {self.place().lines + 1} "
                f"was read as the header. Pass skiprows={number} to confirm that. If the title is the header"
                + (f" of a single column, pass header=0 and sep={unused!r}." if is_single else ", pass header=0.")
            )
        if self.dialect.skips_spaces and options.skipinitialspace is None:
            yield (
                f"{self.place()}: the spaces after each {self.dialect.sep.decode()!r} were dropped. "
                "Pass skipinitialspace=True to confirm that, or skipinitialspace=False to keep them."
            )
        if options.sep is None and self.dialect.sep == b"," and all(map(_splits_number, map(b",".join, self.rows))):
            yield f"{self.place()} was split at commas, but they may be decimal. Pass sep=';' or sep=','."
        if self.has_row_names and not self.is_declared:
            yield (
                f"{self.place()} has one field less than the rows, so their first was read as the column "
                f"{ROW_NAMES!r}. To name all {len(self.header) + 1} columns, pass header=0 and column_names=[...]."
            )
        elif options.header == "infer" and not options.names and not self.is_declared:
            doubt, is_grave = self._doubt_about_header()
            if is_grave and options.sep is None:
                raise self.place().error(doubt)
            if doubt:
                yield f"{self.place()} was read as the header, but {doubt}"

    def _doubt_about_header(self) -> tuple[str, bool]:
        """Say why the first row may be data or a title, and whether that is more likely than not."""
        header, body = self.header, self.body
        cells = [header[index].strip() for index in _numeric_columns(body[:20], len(header)) if header[index]]
        if cells and all(map(_is_number, cells)) and not _are_labels(cells, len(cells) == sum(map(bool, header))):
            return (
                f"this looks like a row and not a header, because {cells[0].decode()!r} stands above a column of "
                "numbers. If the file has no header, pass header=None or column_names=[...]. If it has, pass header=0."
            ), True
        if len(body) < 2 or any(map(_is_number, body[0])):
            return "", False
        (this, following), second = self._numbers[:2], body[0][: _used(body[0])]
        values = [[b"" if cell.strip().decode() in _NO_WORDS else cell for cell in row] for row in body]
        words = [second[index] for index in _numeric_columns(values[1:], len(second), 2) if values[0][index].strip()]
        gaps = not all(header[1 : len(second)])
        is_grave = all(second[1:]) and bool((words and (gaps or following > this + 1)) or (gaps and _used(header) == 1))
        cause = f"has {words[0].decode()[:40]!r} above a column of numbers" if words else "looks like the header"
        doubt = (
            f"the next row {cause}. If that row is the header, pass skiprows={following}; if it holds units, "
            f"skiprows=[{following}]; if it is a row like the others, header=0."
        )
        return doubt if words or is_grave else "", is_grave


def _samples(chunk: Chunk, options: CsvOptions, whole: bool) -> list[_Sample]:
    """Split the first records by each separator that the file may have, the comma first."""
    hint = None if options.lacks_header and options.declared else _EXCEL_HINT.match(chunk.data)
    skipped = options.skiprows if isinstance(options.skiprows, tuple) else range(options.skiprows or bool(hint))
    given = options.sep.encode() if options.sep is not None else hint and hint[1]
    samples, named = [], given or b","
    for sep in [given] if given else [sep for sep in _SEPARATORS if sep == b"," or sep in chunk.data]:
        sample = _Sample(options.dialect(sep), chunk, skipped, options, whole)
        is_stated = sample.fits_columns if options.names or options.declared else options.is_stated and sep == named
        if options.skipinitialspace is None and sample.is_spaced and not (is_stated and sample.agreement == 1):
            sample = _Sample(replace(sample.dialect, skips_spaces=True), chunk, skipped, options, whole)
        samples.append(sample)
    return samples


def _choose(samples: list[_Sample], options: CsvOptions) -> _Sample:
    def rank(sample: _Sample) -> tuple[float | bool, ...]:
        is_named = sample.dialect.sep == b"\t" and re.search(r"\.(tsv|tab)(\.|$)", sample.place().file.name.lower())
        # A comma before a space is punctuation.
        is_tight = not (sample.is_spaced or sample.dialect.skips_spaces)
        return sample.agreement, not sample.has_row_names, not sample.title, bool(is_named), is_tight

    if fitting := [sample for sample in samples if sample.fits_columns]:
        return max(fitting, key=rank)
    if splitting := [sample for sample in samples if len(sample.header) > 1]:
        best = max(splitting, key=rank)
        tied = [f"sep={sample.dialect.sep.decode()!r}" for sample in splitting if rank(sample) == rank(best)]
        if len(tied) > 1 and best.agreement == 1:
            raise best.place().error(f"more than one separator splits the rows evenly. Pass {' or '.join(tied)}.")
        return best
    for sample in samples[1:] if options.header == "infer" else ():
        if len(sample.body) > 1 and len(widths := set(map(len, sample.body))) == 1 and widths != {1}:
            raise sample.place().error(
                f"this line has one field, but each below it has {widths.pop()} if {sample.dialect.sep.decode()!r}"
                " separates them. If it is a title, pass skiprows=1. If the file has one column, pass header=0."
            )
    return samples[0]


def _used(fields: _Fields) -> int:
    """Count the fields up to the last that is not empty."""
    return next((index for index in range(len(fields), 0, -1) if fields[index - 1].strip()), 0)


def _numeric_columns(rows: Sequence[_Fields], width: int, fewest: int = 1) -> list[int]:
    columns = ([fields[index] for fields in rows if any(fields[index : index + 1])] for index in range(width))
    return [index for index, cells in enumerate(columns) if len(cells) >= fewest and all(map(_is_number, cells))]


def _are_labels(cells: list[bytes], alone: bool) -> bool:
    """Numbers can be names: pandas' 0, 1, 2, or a run of years or levels beside other names."""
    if not all(cell.isdigit() and len(cell) < 10 for cell in cells):
        return False
    numbers = list(map(int, cells))
    if numbers == list(range(len(numbers))):
        return alone or len(numbers) > 1
    years = all(1800 <= number <= 2200 for number in numbers) and numbers == sorted(set(numbers))
    levels = not alone and len(numbers) > 2 and all(b == a + 1 for a, b in pairwise(numbers))
    return len(numbers) > 1 and (years or levels)


def _names(header: _Fields, declared: Sequence[str]) -> tuple[str, ...]:
    """Name unnamed and repeated columns as pandas does."""
    keeps_empty = "" in declared
    given = [field.decode() if field or keeps_empty else f"Unnamed: {index}" for index, field in enumerate(header)]
    names, taken, counts = dict[str, None](), set(given), Counter[str]()
    for name in given:
        unique = name
        while unique in names or (unique != name and unique in taken):
            counts[name] += 1
            unique = f"{name}.{counts[name]}"
        names[unique] = None
    return tuple(names)
