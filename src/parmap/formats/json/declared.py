"""How JSON spells the values of features that it has no type for, so that what is written is read back.

pandas and HF write an instant as milliseconds since 1970, whatever its feature, while other programs write a count of
the feature's own unit. The two lie far apart, so the size of the number tells which it is. A column that milliseconds
would not carry is written as ISO 8601 text.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, date, time, timedelta
from fractions import Fraction
from functools import partial
from typing import Any

import pyarrow as pa

from parmap.table.arrow.arrays import chunks_of, list_parts, present_values, struct_parts
from parmap.table.features import Feature, Json, LargeList, List, Value, contains

Convert = Callable[[Any], Any]

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86_400_000
_YEAR_1, _YEAR_10000 = -62_135_596_800, 253_402_300_800
_YEAR_2261 = 9_200_000_000_000
_DURATION = re.compile(r"(-?)P(?:(\d+)D)?T(?:(\d+)H)?(?:(\d+)M)?(\d+(?:\.\d+)?)S")


def reader_for(feature: Feature) -> Convert | None:
    """Return what turns a parsed JSON value into one that can be stored as the feature, or None if it is that."""
    return _at_any_depth(feature, _leaf_reader)


def writer_for(column: Iterable[pa.Array] | pa.ChunkedArray, feature: Feature) -> Convert | None:
    """Return what turns a column's Python values into those to write, or None if they are written as HF does."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else column
    as_text = contains(feature, _is_instant) and not all(map(_survives_as_milliseconds, _instants(chunks)))

    def leaf_writer(leaf: Feature) -> Convert | None:
        if isinstance(leaf, Json) and leaf.decode:
            return lambda value: json.dumps(value) if _is_encoded(value) else value
        if _is_instant(leaf) and as_text:
            return lambda value: (value.astimezone(UTC) if value.tzinfo else value).isoformat()
        # No size shows whether a duration counts milliseconds or its own unit.
        is_duration = isinstance(leaf, Value) and leaf.dtype.startswith("duration") and leaf.pa_type.unit != "ms"
        return _duration_text if is_duration else None

    return _at_any_depth(feature, leaf_writer)


def was_misread(feature: Feature) -> bool:
    """Tell whether release 0.1 gave other values for a feature, where it gave no error."""
    return contains(feature, lambda leaf: _is_instant(leaf) or (isinstance(leaf, Json) and leaf.decode))


def _at_any_depth(feature: Feature, for_leaf: Callable[[Feature], Convert | None]) -> Convert | None:
    """A value of the wrong shape is left as it is, for the cast to name."""
    if isinstance(feature, List | LargeList):
        item = _at_any_depth(feature.feature, for_leaf)
        return item and (lambda value: list(map(item, value)) if type(value) is list else value)
    if isinstance(feature, dict):
        fields = {name: convert for name, inner in feature.items() if (convert := _at_any_depth(inner, for_leaf))}
        return partial(_convert_fields, fields) if fields else None
    leaf = for_leaf(feature)
    return leaf and (lambda value: None if value is None else leaf(value))


def _convert_fields(fields: dict[str, Convert], value: Any) -> Any:
    if type(value) is not dict:
        return value
    return {name: fields[name](inner) if name in fields else inner for name, inner in value.items()}


def _leaf_reader(leaf: Feature) -> Convert | None:
    if isinstance(leaf, Json) and leaf.decode:
        # A cast takes any string that spells JSON for that JSON, and would turn "12" into 12.
        return lambda value: json.dumps(value) if type(value) is str and not _is_encoded(value) else value
    if not isinstance(leaf, Value):
        return None
    if _is_instant(leaf):
        return partial(_read_instant, leaf.pa_type.unit)
    if leaf.dtype.startswith("duration"):
        return partial(_read_duration, leaf.pa_type.unit)
    return _read_date if leaf.dtype.startswith("date32") else _read_time if pa.types.is_time(leaf.pa_type) else None


def _is_encoded(value: Any) -> bool:
    """Tell whether a value is a list or an object that was made a string, which a Json feature unpacks, as in HF."""
    if type(value) is str and value.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            return type(inner := json.loads(value)) is not str or _is_encoded(inner)
    return False


def _is_instant(leaf: Feature) -> bool:
    return isinstance(leaf, Value) and leaf.dtype.startswith("timestamp") and leaf.pa_type.unit != "ms"


def _means_milliseconds(unit: str, count: Any) -> Any:
    """As seconds such a count is in no year from 1 to 9999. In a finer unit it is within months of 1970's start."""
    if unit == "s":
        return (count < _YEAR_1) | (count >= _YEAR_10000)
    return (abs(count) >= _DAY) & (abs(count) < _YEAR_2261)


def _read_instant(unit: str, value: Any) -> Any:
    if type(value) is not int or not _means_milliseconds(unit, value):
        return value
    count, rest = divmod(value * _PER_SECOND[unit], 1000)
    # The cast refuses a float, so that no fraction of a second is dropped.
    return value / 1000 if rest else count


def _instants(arrays: Iterable[pa.Array | pa.ChunkedArray]) -> Iterator[pa.Array]:
    for array in (chunk for column in arrays for chunk in chunks_of(column)):
        if pa.types.is_struct(array.type):
            yield from _instants(struct_parts(array).values())
        elif pa.types.is_nested(array.type):
            yield from _instants([list_parts(array)[1]])
        elif pa.types.is_timestamp(array.type) and array.type.unit != "ms" and array.null_count < len(array):
            yield array


def _survives_as_milliseconds(array: pa.Array) -> bool:
    unit, counts = array.type.unit, present_values(array.view(pa.int64()))
    milliseconds, rest = (counts * 1000, 0) if unit == "s" else divmod(counts, _PER_SECOND[unit] // 1000)
    return bool(((rest == 0) & (_means_milliseconds(unit, milliseconds) | (counts == 0))).all())


def _read_date(value: Any) -> Any:
    with suppress(OverflowError):
        if type(value) is int and not value % _DAY:
            return date(1970, 1, 1) + timedelta(milliseconds=value)
    return value


def _read_time(value: Any) -> Any:
    # Python would drop the digits past the microseconds.
    if type(value) is str and re.fullmatch(r"\d\d:\d\d(:\d\d(\.\d{1,6})?)?", value):
        with suppress(ValueError):
            return time.fromisoformat(value)
    return value


def _duration_text(value: timedelta) -> str:
    microseconds = (value.days * 86_400 + value.seconds) * 10**6 + value.microseconds
    nanoseconds = microseconds * 1000 + getattr(value, "nanoseconds", 0)
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    return f"{'-' * (nanoseconds < 0)}PT{seconds}{f'.{fraction:09}'.rstrip('0').removesuffix('.')}S"


def _read_duration(unit: str, value: Any) -> Any:
    if type(value) is not str or not (match := _DURATION.fullmatch(value)):
        return value
    days, hours, minutes, seconds = (Fraction(part or 0) for part in match.groups()[1:])
    count = (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * _PER_SECOND[unit]
    return int(-count if match[1] else count) if count.denominator == 1 else value
