"""Finding the rows of a JSON file: its lines, the items of its array, or those of the array under `field`."""

import codecs
import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any

import pyarrow as pa

from parmap.alerts import warn
from parmap.files import DataFile
from parmap.files.opening import open_content
from parmap.formats.base import BLOCK_BYTES, PART_BYTES, Block, ByteRanges, Columns, FileFormat, check_choice
from parmap.formats.chunks import MOST_COLUMNS, Anywhere, Chunk, FileLine, Lines
from parmap.formats.encodings import Decoding
from parmap.formats.json import declared, documents
from parmap.formats.json.documents import KEY_COLUMN, Record
from parmap.formats.json.exact import JsonCursor
from parmap.formats.json.fast import read_lines
from parmap.formats.pieces import refuse_undeclared, to_pieces
from parmap.formats.textfiles import open_text, plain_head, was_misread
from parmap.keywords import accept_defaults
from parmap.table.convert.type_stats import MAX_FIELDS
from parmap.table.features import Features, Json, Value, contains

_LACKING = {"newlines_in_values": None}
_TUNING = ("chunksize", "block_size", "use_threads", "parse_agent_traces")
_SPACE = b" \t\r\n"
_AS_TEXT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_MOST_CELLS = 1 << 23


@dataclass
class _ArrowRows:
    """Lines that Arrow has read."""

    table: pa.Table
    chunk: Chunk

    def __len__(self) -> int:
        return len(self.table)

    def place(self, row: int) -> FileLine:
        numbers = [number for number, line in enumerate(self.chunk.data.splitlines()) if line]
        return self.chunk.place.after(numbers[row])


class _JsonRecords(Lines):
    """Cuts at lines, unless the text turns out to be one array or document, which may be a single line."""

    too_long = "If the file is one object that holds a list of rows, name that with field=."

    def __init__(self, by_line: bool | None) -> None:
        self.by_line = by_line

    def last_end(self, data: bytes) -> int:
        if self.by_line is None and (first := data.lstrip(_SPACE)[:1]):
            self.by_line = first != b"["
        return Anywhere().last_end(data) if self.by_line is False else super().last_end(data)


class JsonFormat(FileFormat):
    _has_advised = False

    def __init__(
        self,
        features: Features | None,
        *,
        field: str | None = None,
        encoding: str | None = None,
        encoding_errors: str | None = None,
        on_mixed_types: str | None = "use_json",
        **others: object,
    ) -> None:
        accept_defaults("load_dataset", {key: others[key] for key in others if key not in _TUNING}, _LACKING)
        check_choice("on_mixed_types", on_mixed_types, ("use_json", None))
        self._field, self.on_mixed_types = field, on_mixed_types
        self._decoding = Decoding.of(encoding, encoding_errors)
        self._texts = [name for name, feature in (features or {}).items() if feature == Value("string")]
        super().__init__(features, (field, self._decoding, on_mixed_types))

    def reads_as_released(self, files: Sequence[DataFile]) -> bool:
        misread = any(map(declared.was_misread, (self.features or {}).values()))
        return not misread and not any(was_misread(file, self._decoding) for file in files)

    def blocks(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return ByteRanges(files, BLOCK_BYTES, self._can_cut)

    def parts(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return ByteRanges(files, PART_BYTES, self._can_cut)

    def _can_cut(self, file: DataFile) -> bool:
        """Tell whether the file starts as JSON Lines."""
        head = None if self._field is not None else plain_head(file, self._decoding)
        if head is None or not head.removeprefix(codecs.BOM_UTF8).lstrip(_SPACE).startswith(b"{"):
            return False
        if not re.search(rb"\S\s*[\r\n]", head):
            with open_content(file) as content:
                head = content.peek(PART_BYTES)
        lines = head.removeprefix(codecs.BOM_UTF8).lstrip(_SPACE).splitlines()
        try:
            return len(lines) > 1 and isinstance(json.loads(lines[0].decode(errors="replace")), dict)
        except (ValueError, RecursionError):
            return False

    def read(self, block: Block, first_row: int = 0) -> Generator[Columns, None, None]:
        return self._read(block, first_row, as_tables=False)

    def read_tables(self, block: Block) -> Generator[Columns | pa.Table, None, None]:
        return self._read(block, 0, as_tables=self.features is None)

    def _read(self, block: Block, first_row: int, as_tables: bool) -> Generator[Any, None, None]:
        # A chunk's length is that of its columns, so objects without keys borrow a column from a neighbour.
        name = next(iter(self.features or ()), None)
        keyless: list[Record] = []
        for rows in self._rows(block):
            if isinstance(rows, list) and all(value == {} for value, _ in rows):
                keyless += rows
                continue
            start = first_row + len(keyless)
            if isinstance(rows, list):
                columns = self._from_values(rows, start)
            else:
                columns = rows.table if as_tables else self._from_table(rows, start)
            name = columns.column_names[0] if isinstance(columns, pa.Table) else next(iter(columns))
            if keyless:
                yield self._from_values([({name: None}, position) for _, position in keyless], first_row)
            yield columns
            first_row, keyless = start + len(rows), []
        if keyless and name is None:
            raise keyless[0][1].place().error("the objects have no keys. Name the columns with features=.")
        if keyless:
            yield self._from_values([({name: None}, position) for _, position in keyless], first_row)

    def locate(self, block: Block, row: int) -> str:
        for rows in self._rows(block):
            if row < len(rows):
                return str(rows[row][1].place() if isinstance(rows, list) else rows.place(row))
            row -= len(rows)
        return block.file.name

    def _rows(self, block: Block) -> Iterator[list[Record] | _ArrowRows]:
        ends = _JsonRecords(False if self._field is not None else True if block.stop else None)
        with open_text(block, self._decoding) as text:
            chunks = text.chunks(ends)
            first = next((chunk for chunk in chunks if not chunk.data.isspace()), None)
            if first is None:
                return
            chunks = chain([first], chunks)
            cursor = JsonCursor(chunks, first.place, bool(ends.by_line))
            if not ends.by_line:
                yield from _in_groups(documents.records(cursor, self._field, self._warn_once))
                return
            groups = self._lines(chunks, cursor)
            ahead = list(islice(groups, 1))
            if block.stop is None and sum(map(len, ahead)) == 1:
                ahead += islice(groups, 1)
                if len(ahead) == 1:
                    (only,) = ahead
                    self._check_lone_object(
                        only[0][0] if isinstance(only, list) else json.loads(only.chunk.data), first.place
                    )
            while ahead:
                yield ahead.pop(0)
            yield from groups

    def _check_lone_object(self, document: dict[str, Any], place: FileLine) -> None:
        """A file that is one object is one row. Say so where that is hardly what the caller wants."""
        fits = self.features is None or document.keys() <= self.features.keys()
        if (fits and self.features is not None) or not (advice := documents.field_advice(document)):
            return
        if not fits or len(document) > MAX_FIELDS:
            raise place.error(f"the file is one object, whose {len(document):,} keys would be the columns. {advice}")
        self._warn_once(f"{place.file.name} is one JSON object, so it is read as one row. {advice}")

    def _warn_once(self, message: str) -> None:
        """The other files of a load are most likely alike."""
        if not self._has_advised:
            self._has_advised = True
            warn(message)

    def _lines(self, chunks: Iterator[Chunk], cursor: JsonCursor) -> Iterator[list[Record] | _ArrowRows]:
        for chunk in chunks:
            table = read_lines(chunk.data)
            if table is not None and self._fits(table):
                yield _ArrowRows(table, chunk)
            else:
                cursor.start_at(chunk)
                yield from _in_groups(_objects(cursor))

    def _fits(self, table: pa.Table) -> bool:
        """Tell whether the declared features can be applied without a look at single rows."""
        if self.features is None:
            return True
        return all(
            field.name in self.features
            and not (field.name in self._texts and pa.types.is_struct(field.type))
            # Arrow makes a float of an integer among floats, and Json would show that.
            and not ("double" in str(field.type) and contains(self.features[field.name], lambda f: isinstance(f, Json)))
            for field in table.schema
        )

    def _from_table(self, rows: _ArrowRows, first_row: int) -> Columns:
        columns = dict(zip(rows.table.column_names, rows.table.columns, strict=True))
        return self._typed(columns, first_row, rows.place)

    def _from_values(self, rows: list[Record], first_row: int) -> Columns:
        values = [value for value, _ in rows]
        if type(values[0]) is dict:
            names = dict.fromkeys(chain.from_iterable(values))
            if self.features is not None and KEY_COLUMN not in self.features and (self._field or "").endswith("*"):
                names.pop(KEY_COLUMN, None)
            refuse_undeclared(names, self.features, lambda name: next(at for row, at in rows if name in row).place())
            if len(names) > MOST_COLUMNS:
                raise rows[0][1].place().error(f"there are {len(names):,} columns, and the limit is {MOST_COLUMNS:,}.")
            if broken := [name for name in names if name.encode(errors="replace").decode() != name]:
                place = next(position for row, position in rows if broken[0] in row).place()
                raise place.error(f"the key {broken[0]!a} holds half of a surrogate pair, so it cannot name a column.")
            columns = {name: [row.get(name) for row in values] for name in names}
            for name in columns.keys() & self._texts:
                columns[name] = [_AS_TEXT(value) if type(value) is dict else value for value in columns[name]]
        else:
            columns = {next(iter(self.features or ["text"])): values}
        return self._typed(columns, first_row, lambda row: rows[row][1].place())

    def _typed(self, columns: dict[str, Any], first_row: int, where: Callable[[int], FileLine]) -> Columns:
        for name, feature in (self.features or {}).items():
            if name in columns and (convert := declared.reader_for(feature)):
                values = columns[name]
                if isinstance(values, list):
                    columns[name] = list(map(convert, values))
                # Arrow's cast reads instants from text by itself, and sooner.
                elif not (values.type == pa.string() and getattr(feature, "dtype", "").startswith("timestamp")):
                    columns[name] = list(map(convert, values.to_pylist()))
        return to_pieces(columns, self.features, first_row, where)


def _objects(cursor: JsonCursor) -> Iterator[Record]:
    """Yield the objects that start in the cursor's chunk."""
    while cursor.peek(read_on=False):
        position, value = cursor.position(), cursor.value()
        if type(value) is not dict:
            raise documents.not_an_object(value, position)
        yield value, position


def _in_groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Gather the rows of each chunk of text, in several groups if their columns would take far more room than it."""
    for _, group in groupby(records, lambda record: id(record[1].text)):
        rows = list(group)
        objects = [row for row, _ in rows] if type(rows[0][0]) is dict else []
        keys = len(set(chain.from_iterable(objects)))
        if keys > MAX_FIELDS and 100 * sum(map(len, objects)) < keys * len(rows):
            start = rows[0][1].place()
            raise start.error(
                f"the {len(rows):,} objects from here on have {keys:,} different keys, and each has only a few of "
                "them. As columns they would be almost all None. Put each object under one key, as in "
                '{"row": {...}}, or call load_dataset("text", ...) and parse the lines in a map.'
            )
        step = max(1, _MOST_CELLS // max(1, keys))
        yield from (rows[start : start + step] for start in range(0, len(rows), step))
