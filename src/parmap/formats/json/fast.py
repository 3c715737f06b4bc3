"""Arrow's JSON reader, for each chunk of which it can be shown to have lost nothing.

Left alone it turns dates into timestamps, rounds large integers, and fills objects up with each other's keys.
That last takes quadratic memory where each object has a new key.
"""

import re
from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from parmap.formats.chunks import MOST_COLUMNS
from parmap.table.arrow.arrays import arrow_to_numpy

DEEPEST = 60
"""Arrow's files allow 64 levels."""

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_HEAD_BYTES = 16 << 10
_CELLS_FOR_A_BYTE = 8
_PLAIN_KEY = re.compile(r"\w[\w .-]*", re.ASCII)


def read_lines(data: bytes) -> pa.Table | None:
    """Return the rows, or None if only the exact parser can be trusted with these lines."""
    rows = _count_objects(data)
    if not rows:
        return None
    try:
        table = _like_first_lines(data)
        if table is None:
            if not _has_few_keys(data):
                return None
            table = _parse(data, None)
            if (as_text := _dates_as_text(table.schema)) != table.schema:
                table = _parse(data, as_text)
        table.validate()
    except (pa.ArrowException, UnicodeDecodeError):
        return None
    return table if table.num_rows == rows and table.num_columns and _is_exact(table, data) else None


def depth(data: bytes) -> int:
    """Return how deep the brackets outside strings go."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _OTHER_BYTES).replace(b'""', b""), np.uint8)
    steps = _STEPS[marks]
    steps[np.logical_xor.accumulate(marks == ord('"'))] = 0
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


def _like_first_lines(data: bytes) -> pa.Table | None:
    """Parse lines that have no keys and types but those of the first few. That spares most chunks a count of keys."""
    end = data.rfind(b"\n", 0, _HEAD_BYTES) + 1
    if 0 < end <= len(data) // 4 and data[:end].strip():
        with suppress(pa.ArrowInvalid):
            schema = _dates_as_text(_parse(data[:end], None).schema)
            if not any("null" in str(type) for type in schema.types):
                return _parse(data, schema)
    return None


def _has_few_keys(data: bytes) -> bool:
    """Tell whether a cell for each key in each object would take memory in proportion to the text."""
    array = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(array == ord('"')).astype(np.int32)
    most = min(_CELLS_FOR_A_BYTE * len(data) // data.count(b"{"), MOST_COLUMNS)
    if len(quotes) <= 2 * most:
        return True
    following, escaped = array[quotes[1:] + 1], array[quotes - 1] == ord("\\")
    is_key = ((following == ord(":")) | (following <= ord(" "))) & ~escaped[1:]
    buffers = [pa.py_buffer(part) for part in (np.packbits(is_key, bitorder="little"), quotes, data)]
    keys = pa.Array.from_buffers(pa.binary(), len(is_key), buffers)
    # Only the end of a key with a quote in it is seen here, so each may be a new one.
    return bool(len(keys.unique()) + np.count_nonzero(is_key & escaped[:-1]) <= most)


def _count_objects(data: bytes) -> int:
    """Count the lines that are not blank. Return 0 unless each is one object, nested within the limit."""
    array = np.frombuffer(data, np.uint8)
    marks = array == 10
    feeds = np.flatnonzero(marks)
    starts, ends = np.append(0, feeds + 1), np.append(feeds, len(data))
    ends -= array[ends - 1] == 13
    starts, ends = starts[ends > starts], ends[ends > starts]
    if (array[starts] != ord("{")).any() or (array[ends - 1] != ord("}")).any():
        return 0
    # No value can go on past "}", a line end and "{", so a line is no deeper than its count of opening brackets.
    np.equal(np.bitwise_or(array, 0x20, out=marks.view(np.uint8)), ord("{"), out=marks)
    per_line = np.diff(np.searchsorted(np.flatnonzero(marks), ends), prepend=0)
    if per_line.max(initial=0) > DEEPEST and depth(data) > DEEPEST:
        return 0
    return len(starts)


def _parse(data: bytes, schema: pa.Schema | None) -> pa.Table:
    return arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "error"),
    )


def _dates_as_text(schema: pa.Schema) -> pa.Schema:
    if not any("timestamp" in str(type) for type in schema.types):
        return schema
    return pa.schema([field.with_type(_without_dates(field.type)) for field in schema])


def _without_dates(type: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(type):
        return pa.string()
    if pa.types.is_list(type):
        return pa.list_(_without_dates(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_without_dates(field.type)) for field in type])
    return type


def _is_exact(table: pa.Table, data: bytes) -> bool:
    null_counts: Counter[str] = Counter()
    doubtful: set[str] = set()

    def check(array: pa.Array) -> bool:
        if pa.types.is_floating(array.type):
            numbers = arrow_to_numpy(array.drop_null() if array.null_count else array)
            return not (np.abs(numbers) >= 2.0**53).any()
        if pa.types.is_list(array.type):
            return not array.values.null_count and check(array.values)
        if not pa.types.is_struct(array.type):
            return True
        for field, child in zip(array.type, array.flatten(), strict=True):
            if child.null_count > array.null_count:
                null_counts[field.name] += child.null_count - array.null_count
                doubtful.add(field.name)
            if not check(child):
                return False
        return bool(array.type.num_fields)

    for name, column in zip(table.column_names, table.columns, strict=True):
        null_counts[name] += column.null_count
        if not all(map(check, column.chunks)):
            return False
    return all(_spelled_nulls(name, data) == null_counts[name] for name in doubtful)


def _spelled_nulls(key: str, data: bytes) -> int:
    """Count the members with this key that say null, never too high. A null beyond these is a missing key."""
    quoted = f'"{key}"'.encode()
    if not _PLAIN_KEY.fullmatch(key) or b"\\" + quoted in data:
        return 0
    return data.count(quoted + b": null") or data.count(quoted + b":null")
