"""Stored columns as Python values."""

from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import chain, pairwise
from typing import Any

import pyarrow as pa

from parmap.table.arrow.arrays import list_parts, numpy_dtype, raw_values, struct_parts, unwrap, validity
from parmap.table.arrow.dicts import each_row
from parmap.table.codecs.jsontext import parse_texts
from parmap.table.convert.snapshots import outline, pickled
from parmap.table.features import ClassLabel, Feature, Json, LargeList, List, Value, contains

MIXED_NUMBERS: dict[str, Any] = {"parmap:number": Value("float64"), "parmap:is_int": Value("bool")}
"""How a chunk holds ints beside floats until the column's feature is known: should that be Json, 1 is still 1."""

_FEW = 16
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS = {"s": 10**6, "ms": 10**3, "us": 1}


def to_python(array: pa.Array | pa.ChunkedArray, feature: Feature) -> list[Any]:
    """Return a column's values. Json is parsed; media stays `{"bytes", "path"}`."""
    if isinstance(array, pa.ChunkedArray):
        if array.num_chunks != 1:
            return list(chain.from_iterable(to_python(chunk, feature) for chunk in array.chunks))
        array = array.chunk(0)
    if contains(feature, _needs_care):
        return _careful(unwrap(array), feature)
    if len(array) >= _FEW and _holds_numbers(array.type) and not array.null_count:
        return _numbers(array)
    return array.to_pylist()  # type: ignore[no-any-return]


def is_mutable(feature: Feature) -> bool:
    """Tell whether a value of this feature, once read, can be changed in place."""
    return feature.decode if isinstance(feature, Json) else not isinstance(feature, Value | ClassLabel)


def snapshot(values: list[Any]) -> object:
    """Return something that equals a later snapshot only if nothing changed, at any depth, in a column's values."""
    return outline(values) or pickled(values)


def _needs_care(feature: Feature) -> bool:
    if isinstance(feature, Value):
        # Arrow imports pandas to read a time zone. Nanoseconds do need pandas' Timestamp.
        return "tz=" in feature.dtype and "[ns" not in feature.dtype
    if isinstance(feature, dict):
        return feature.keys() == MIXED_NUMBERS.keys()
    return isinstance(feature, Json) and feature.decode


def _holds_numbers(type_: pa.DataType) -> bool:
    while isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        type_ = type_.value_type
    return numpy_dtype(type_) is not None


def _numbers(array: pa.Array) -> list[Any]:
    if numpy_dtype(array.type) is not None:
        return raw_values(array).tolist()  # type: ignore[no-any-return]
    offsets, items = list_parts(array)
    if items.null_count or len(items) < _FEW * len(array) or numpy_dtype(items.type) is None:
        return array.to_pylist()  # type: ignore[no-any-return]
    flat = raw_values(items)
    return [flat[start:stop].tolist() for start, stop in pairwise(offsets.tolist())]


def _careful(array: pa.Array, feature: Feature) -> list[Any]:
    if isinstance(feature, Json):
        return parse_texts(array.to_pylist())
    if array.null_count == len(array):
        return [None] * len(array)
    values: list[Any]
    if isinstance(feature, List | LargeList):
        offsets, items = list_parts(array)
        flat = to_python(items, feature.feature)
        values = [flat[start:stop] for start, stop in pairwise(offsets.tolist())]
    elif isinstance(feature, dict):
        fields = {name: to_python(part, feature[name]) for name, part in struct_parts(array).items()}
        if feature.keys() == MIXED_NUMBERS.keys():
            return [int(number) if is_int else number for number, is_int in zip(*fields.values(), strict=True)]
        values = list(each_row(fields))
    else:
        zone, factor = _zone(array.type.tz), _MICROSECONDS[array.type.unit]
        return [
            None if count is None else (_EPOCH + timedelta(microseconds=count * factor)).astimezone(zone)
            for count in array.view(pa.int64()).to_pylist()
        ]
    if (valid := validity(array)) is not None:
        return [value if present else None for value, present in zip(values, valid.tolist(), strict=True)]
    return values


def _zone(name: str) -> tzinfo:
    if name[0] not in "+-":
        from zoneinfo import ZoneInfo

        return ZoneInfo(name)
    digits = name[1:].replace(":", "")
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
    return timezone(-offset if name[0] == "-" else offset)
