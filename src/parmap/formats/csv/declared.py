"""Cells as the features that the user declared. This reads all that `to_csv` writes."""

import ast
import datetime
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from parmap.formats.csv.options import CsvOptions
from parmap.formats.csv.values import Form, TextColumn
from parmap.formats.json.declared import reader_for
from parmap.table.features import ClassLabel, Feature, Json, Value, is_file

# As Python and pandas print a duration, and a time of day.
_CLOCK = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(\d\d?):([0-5]\d):([0-5]\d)(?:\.(\d{1,9}))?")
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_BYTES = re.compile(r"""b(['"])(?:(?!\1)[ -\[\]-~]|\\[\\'nrt]|\\x[0-9a-f]{2})*+\1""")


def holds(feature: Feature, *tests: Callable[[pa.DataType], bool]) -> bool:
    return isinstance(feature, Value) and any(test(feature.pa_type) for test in tests)


def holds_text(feature: Feature) -> bool:
    return holds(feature, pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)


def holds_bytes(feature: Feature) -> bool:
    return isinstance(feature, Value) and "binary" in feature.dtype


def holds_fractions(feature: Feature) -> bool:
    return holds(feature, pa.types.is_floating, pa.types.is_decimal)


def as_declared(column: TextColumn, feature: Feature, options: CsvOptions, comma: bool) -> pa.Array | list[Any]:
    """Return values whose cast to the feature gives the cells' meaning. `comma` says that commas are decimal.

    A cell that means nothing is left as text, so that the cast refuses it and names its row.
    """
    if isinstance(feature, ClassLabel):
        # Any negative number means "no label", but as text only -1 does.
        unlabelled = {cell for cell in pc.unique(column.text).to_pylist() if re.fullmatch(r"-\d+", cell or "")}
        unlabelled -= {"-1", *feature.names}
        return _each(column.text, lambda cell: int(cell) if cell in unlabelled else cell) if unlabelled else column.text
    if (isinstance(feature, Json) and feature.decode) or holds_text(feature):
        return column.text
    if isinstance(feature, Json):
        return _each(column.text, lambda cell: inner if isinstance(inner := json.loads(cell), str) else cell)
    if not isinstance(feature, Value):
        restore = reader_for(feature) or (lambda value: value)
        # A cell of a media column is usually a path.
        starts = '{"' if is_file(feature) else ("[", "{")
        cells = column.text if is_file(feature) else column.trimmed()
        return _each(cells, lambda cell: restore(json.loads(cell)) if cell.startswith(starts) else cell)
    if holds_bytes(feature):
        return _each(column.text, lambda cell: ast.literal_eval(cell) if _BYTES.fullmatch(cell) else cell.encode())
    if holds(feature, pa.types.is_boolean):
        spelled = options.true_values or options.false_values
        return column.booleans() if spelled and Form.BOOL in column.forms() else column.trimmed()
    if holds(feature, pa.types.is_integer):
        # pandas writes 1.0 in a column of integers that has a gap.
        return pc.replace_substring_regex(column.spelled_plainly(), r"^(-?\d+)\.0$", r"\1")
    if holds_fractions(feature):
        return column.spelled_plainly(comma)
    return _temporal(column.trimmed(), feature.pa_type) if holds(feature, pa.types.is_temporal) else column.text


def _each(cells: pa.Array, parse: Callable[[str], Any]) -> list[Any]:
    values: list[Any] = cells.to_pylist()
    for index, cell in enumerate(values):
        if cell is not None:
            with suppress(ValueError, OverflowError, RecursionError):
                values[index] = parse(cell)
    return values


def _temporal(cells: pa.Array, type_: pa.DataType) -> pa.Array:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return cells.cast(type_)
    if pa.types.is_date(type_):
        return cells
    if pa.types.is_timestamp(type_):
        # Arrow reads neither the offsets with seconds that old dates have, nor more digits than the unit has.
        texts = _each(cells, lambda cell: _in_utc(cell) if re.search(r"[+-]\d\d:\d\d:\d\d$", cell) else cell)
        return pc.replace_substring_regex(pa.array(texts, pa.string()), r"(\.\d\d\d)000\b", r"\1")
    counts = _each(cells, lambda cell: _count(cell, type_))
    if any(isinstance(count, str) for count in counts):
        return pa.array([count if isinstance(count, str) else None for count in counts], pa.string())
    return pa.array(counts, pa.int32() if pa.types.is_time32(type_) else pa.int64()).view(type_)


def _in_utc(cell: str) -> str:
    return str(datetime.datetime.fromisoformat(cell).astimezone(datetime.UTC))


def _count(cell: str, type_: pa.DataType) -> int | str:
    """Return a duration or a time of day in the type's unit, or else the cell."""
    if not (match := _CLOCK.fullmatch(cell)):
        return cell
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups()[:4])
    total = (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 10**9 + int((match[5] or "").ljust(9, "0"))
    count, rest = divmod(total, _NANOSECONDS[type_.unit])
    return cell if rest or abs(count) >> 63 or (pa.types.is_time(type_) and (days or hours > 23)) else count
