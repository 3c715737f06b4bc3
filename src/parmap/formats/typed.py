"""What Parquet and Arrow files share: they declare their types, and are read from any offset."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from parmap.errors import DataFileError, SchemaError
from parmap.files import DataFile
from parmap.files.opening import compression_of, open_content, open_stored, spooled
from parmap.formats.base import Columns
from parmap.formats.chunks import MOST_COLUMNS
from parmap.formats.pieces import refuse_undeclared, to_pieces
from parmap.formats.signatures import refuse_other_formats
from parmap.table.features import Features


class BadFileError(DataFileError):
    """The bytes are not a whole file of the format."""


def is_direct(file: DataFile) -> bool:
    """Tell whether any part of the file can be read without reading what comes before it."""
    if not file.seekable or file.member is not None:
        return False
    with open_stored(file) as stored:
        return compression_of(stored.read(16)) is None


@contextmanager
def open_seekable(file: DataFile, direct: bool) -> Iterator[Any]:
    if direct:
        with open_stored(file, until=0) as stored:
            yield stored
    else:
        with open_content(file) as content, spooled(content) as copy:
            yield copy


@contextmanager
def naming_damage(file: DataFile, format_name: str, signatures: tuple[bytes, ...], advice: str = "") -> Iterator[None]:
    """Turn Arrow's complaint about the bytes into an error that names the file."""
    try:
        yield
    except (DataFileError, SchemaError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        with open_content(file) as content:
            head = content.peek(512)
        if head.startswith(signatures):
            raise BadFileError(f"{file.name} is damaged or cut short: {str(error).strip()}{advice}") from None
        try:
            refuse_other_formats(file, head)
        except DataFileError as other:
            raise BadFileError(str(other)) from None
        found = f"it starts with {head[:20]!r}" if head else "it is empty"
        raise BadFileError(f"{file.name} is not {format_name} file: {found}.{advice}") from None


def declared_features(file: DataFile, schema: pa.Schema) -> Features:
    if len(schema) > MOST_COLUMNS:
        raise DataFileError(f"{file.name} has {len(schema):,} columns, and the limit is {MOST_COLUMNS:,}.")
    if len(set(schema.names)) < len(schema.names):
        ((twice, _),) = Counter(schema.names).most_common(1)
        raise DataFileError(f"{file.name} has two columns named {twice!r}. Write it again with distinct names.")
    try:
        return Features.from_arrow_schema(schema)
    except SchemaError as error:
        raise DataFileError(f"{file.name}: {error}") from None


def batch_pieces(
    batch: pa.RecordBatch | pa.Table, own: Features, wanted: Features | None, file: DataFile, row: int, first_row: int
) -> Columns:
    """`row` is the batch's place in its file, and `first_row` the number that its pieces give to that row."""
    refuse_undeclared(own, wanted, lambda _: file.name)
    columns = {name: batch[name] for name in own}
    return to_pieces(columns, wanted or own, first_row, lambda index: f"{file.name}, row {row + index:,}", own)


def no_rows(schema: pa.Schema) -> pa.Table:
    # Schema.empty_table would import pandas.
    return pa.Table.from_batches([], schema)
