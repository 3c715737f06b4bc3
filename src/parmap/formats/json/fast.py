"""Arrow's JSON reader, for each chunk of which it can be shown to have lost nothing.

Left alone it turns dates into timestamps, rounds large integers, and fills objects up with each other's keys.
"""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from parmap.formats.json.nesting import DEEPEST, depth
from parmap.table.arrow.arrays import arrow_to_numpy

_PLAIN_KEY = re.compile(r"\w[\w .-]*", re.ASCII)


class FastReader:
    """Reads the chunks of one block in turn."""

    def __init__(self) -> None:
        self._dates: pa.Schema | None = None

    def read(self, data: bytes) -> pa.Table | None:
        """Return the rows, or None if only the exact parser can be trusted with these lines."""
        rows = _count_objects(data)
        if not rows:
            return None
        try:
            table = _parse(data, self._dates)
            if any("timestamp" in str(type) for type in table.schema.types):
                as_text = pa.schema([field.with_type(_without_dates(field.type)) for field in table.schema])
                if as_text != table.schema:
                    table, self._dates = _parse(data, as_text), as_text
            table.validate()
        except (pa.ArrowException, UnicodeDecodeError):
            self._dates = None
            return None
        return table if table.num_rows == rows and table.num_columns and _is_exact(table, data) else None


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
        arrow_json.ParseOptions(explicit_schema=schema),
    )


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
