"""Finding the rows of a JSON file: its lines, the items of its array, or those of the array under `field`."""

import codecs
import json
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa

from parmap.files import DataFile
from parmap.files.opening import open_content
from parmap.formats.base import BLOCK_BYTES, PART_BYTES, Block, ByteRanges, Columns, FileFormat, check_choice
from parmap.formats.chunks import Anywhere, Chunk, FileLine, Lines
from parmap.formats.encodings import Decoding
from parmap.formats.json.exact import JsonCursor, TextPosition
from parmap.formats.json.fast import FastReader
from parmap.formats.pieces import refuse_undeclared, to_pieces
from parmap.formats.textfiles import open_text, plain_head
from parmap.keywords import accept_defaults
from parmap.table.features import Features, Value

_LACKING = {"newlines_in_values": None}
_TUNING = ("chunksize", "block_size", "use_threads", "parse_agent_traces")
_SPACE = b" \t\r\n"
_AS_TEXT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_KINDS = {list: "a list", str: "a string", bool: "a boolean", type(None): "null"}

_Values = list[tuple[Any, TextPosition]]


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
        name, keyless = next(iter(self.features or ()), None), _Values()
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
                yield self._from_values([({name: None}, mark) for _, mark in keyless], first_row)
            yield columns
            first_row, keyless = start + len(rows), []
        if keyless and name is None:
            raise keyless[0][1].place().error("the objects have no keys. Name the columns with features=.")
        if keyless:
            yield self._from_values([({name: None}, mark) for _, mark in keyless], first_row)

    def locate(self, block: Block, row: int) -> str:
        for rows in self._rows(block):
            if row < len(rows):
                return str(rows[row][1].place() if isinstance(rows, list) else rows.place(row))
            row -= len(rows)
        return block.file.name

    def _rows(self, block: Block) -> Iterator[_Values | _ArrowRows]:
        records = _JsonRecords(False if self._field is not None else True if block.stop else None)
        with open_text(block, self._decoding) as text:
            chunks = text.chunks(records)
            first = next((chunk for chunk in chunks if not chunk.data.isspace()), None)
            if first is None:
                return
            chunks = chain([first], chunks)
            cursor = JsonCursor(chunks, first.place, bool(records.by_line))
            if records.by_line:
                yield from self._lines(chunks, cursor)
                return
            yield from _array(cursor) if self._field is None else _under_field(cursor, self._field)
            if cursor.peek():
                raise cursor.error(
                    "more follows the file's first value. With field= a file is one object; without, it is one array, "
                    'or an object on each line. To get lines as they are, call load_dataset("text", ...).'
                )

    def _lines(self, chunks: Iterator[Chunk], cursor: JsonCursor) -> Iterator[_Values | _ArrowRows]:
        fast = FastReader()
        for chunk in chunks:
            table = fast.read(chunk.data)
            if table is not None and self._fits(table):
                yield _ArrowRows(table, chunk)
                continue
            cursor.start_at(chunk)
            rows: _Values = []
            while cursor.peek(read_on=False):
                mark = cursor.mark()
                if rows and mark.text is not rows[0][1].text:
                    yield rows
                    rows = []
                rows.append((value := cursor.value(), mark))
                if not isinstance(value, dict):
                    raise _not_an_object(value, mark)
            if rows:
                yield rows

    def _fits(self, table: pa.Table) -> bool:
        """Tell whether the declared features can be applied without a look at single rows."""
        return self.features is None or all(
            field.name in self.features and not (field.name in self._texts and pa.types.is_struct(field.type))
            for field in table.schema
        )

    def _from_table(self, rows: _ArrowRows, first_row: int) -> Columns:
        columns = dict(zip(rows.table.column_names, rows.table.columns, strict=True))
        return to_pieces(columns, self.features, first_row, rows.place)

    def _from_values(self, rows: _Values, first_row: int) -> Columns:
        values = [value for value, _ in rows]
        if type(values[0]) is dict:
            names = list(dict.fromkeys(chain.from_iterable(values)))
            refuse_undeclared(names, self.features, lambda name: next(at for row, at in rows if name in row).place())
            if broken := [name for name in names if name.encode(errors="replace").decode() != name]:
                place = next(mark for row, mark in rows if broken[0] in row).place()
                raise place.error(f"the key {broken[0]!a} holds half of a surrogate pair, so it cannot name a column.")
            columns = {name: [row.get(name) for row in values] for name in names}
            for name in columns.keys() & self._texts:
                columns[name] = [_AS_TEXT(value) if type(value) is dict else value for value in columns[name]]
        else:
            columns = {next(iter(self.features or ["text"])): values}
        return to_pieces(columns, self.features, first_row, lambda row: rows[row][1].place())


def _array(cursor: JsonCursor) -> Iterator[_Values]:
    """Yield an array's items, which are all objects or all plain values, a chunk at a time."""
    rows: _Values = []
    of_objects = None
    for _ in cursor.items("[]"):
        mark = cursor.mark()
        if rows and mark.text is not rows[0][1].text:
            yield rows
            rows = []
        value = cursor.value()
        if of_objects is None:
            of_objects = type(value) is dict
        if type(value) is dict and not of_objects:
            raise mark.place().error("an object follows plain values in the array, so it is not clear what a row is.")
        if of_objects and type(value) is not dict:
            raise _not_an_object(value, mark)
        rows.append((value, mark))
    if rows:
        yield rows


def _under_field(cursor: JsonCursor, field: str) -> Iterator[_Values]:
    if cursor.peek() == "[":
        raise cursor.error(f"the file is an array, so it has no field {field!r}. Leave out field=.")
    start, keys = cursor.mark().place(), []
    for key in cursor.members():
        if key == field and key in keys:
            raise cursor.error(f"the key {field!r} comes twice, so it is not clear which field= means.")
        keys.append(key)
        if key == field:
            yield from _array(cursor) if cursor.peek() == "[" else _by_column(cursor, field)
        elif cursor.peek() == "[":
            for _ in cursor.items("[]"):
                cursor.value()
        else:
            cursor.value()
    if field not in keys:
        raise start.error(f"there is no field {field!r}. Pass one of {keys[:20]} as field=.")


def _by_column(cursor: JsonCursor, field: str) -> Iterator[_Values]:
    """Read an object of columns, each a list or, as pandas writes them, an object keyed by row."""
    mark, columns = cursor.mark(), cursor.value()
    values = list(columns.values()) if isinstance(columns, dict) else []
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    elif values and all(isinstance(value, dict) for value in values):
        labels = dict.fromkeys(chain.from_iterable(values))
        rows = [{name: column.get(label) for name, column in columns.items()} for label in labels]
    else:
        raise mark.place().error(f"field={field!r} holds neither a list of rows nor columns of one length.")
    if rows:
        yield [(row, mark) for row in rows]


def _not_an_object(value: object, mark: TextPosition) -> Exception:
    return mark.place().error(
        f"a row must be an object, but this is {_KINDS.get(type(value), 'a number')}. "
        'To get lines as they are, call load_dataset("text", ...).'
    )
