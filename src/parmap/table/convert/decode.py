"""Stored columns as Python values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, cast

import numpy as np
import pyarrow as pa

from parmap.table.arrow.arrays import innermost, list_parts, numpy_dtype, raw_values, struct_parts, unwrap, validity
from parmap.table.codecs.jsontext import json_text, parse_texts
from parmap.table.codecs.media import decode_media, has_media
from parmap.table.convert.snapshots import outline, pickled
from parmap.table.features import ClassLabel, Feature, Json, LargeList, List, Value, contains

MIXED_NUMBERS: dict[str, Any] = {"parmap:number": Value("float64"), "parmap:is_int": Value("bool")}
"""How a chunk holds ints beside floats until the column's feature is known: should that be Json, 1 is still 1."""

_Maker = Callable[..., Iterator[dict[str, Any]]]

_FEW = 16
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS = {"s": 10**6, "ms": 10**3, "us": 1}


def to_python(array: pa.Array | pa.ChunkedArray, feature: Feature) -> list[Any]:
    """Return a column's values. Json is parsed; media stays `{"bytes", "path"}`."""
    if isinstance(array, pa.ChunkedArray):
        if array.num_chunks != 1:
            return list(chain.from_iterable(to_python(chunk, feature) for chunk in array.chunks))
        array = array.chunk(0)
    if contains(feature, needs_care):
        return _careful(unwrap(array), feature)
    if len(array) >= _FEW and not array.null_count and numpy_dtype(innermost(array.type)) is not None:
        return _numbers(array)
    return array.to_pylist()  # type: ignore[no-any-return]


def python_values(array: pa.Array | pa.ChunkedArray, feature: Feature) -> list[Any]:
    """Return a column as the user sees it without a format: media are fetched and decoded."""
    values = to_python(array, feature)
    return decode_media(values, feature) if has_media(feature) else values


def decode_values(values: Iterable[Any], feature: Feature) -> list[Any]:
    def parsed(text: str, part: Json) -> Any:
        return parse_texts([text])[0] if part.decode else text

    return decode_media([_with_json_strings(value, feature, parsed) for value in values], feature)


def quote_kept(value: Any, old: Any, source: Feature, target: Feature) -> Any:
    """Prepare a value for `encode`, which takes the string "1" for JSON text where `target` has Json.

    `old` was read from a column of `source`. The strings in its Json are values, so `value` gets them as JSON text.
    """
    kept: set[str] = set()
    _with_json_strings(old, source, lambda text, part: kept.add(text) if part.decode else None)
    return (
        _with_json_strings(value, target, lambda text, _: json_text(text) if text in kept else text) if kept else value
    )


def _with_json_strings(value: Any, feature: Feature, change: Callable[[str, Json], Any]) -> Any:
    if isinstance(feature, Json):
        return change(value, feature) if isinstance(value, str) else value
    if not holds_json(feature):
        return value
    if isinstance(feature, List | LargeList) and isinstance(value, list | tuple | np.ndarray):
        return [_with_json_strings(item, feature.feature, change) for item in value]
    if isinstance(feature, dict) and isinstance(value, Mapping):
        return {
            key: _with_json_strings(it, feature[key], change) if key in feature else it for key, it in value.items()
        }
    return value


def holds_json(feature: Feature) -> bool:
    """Tell whether any part of a feature is stored as JSON text."""
    return contains(feature, lambda part: isinstance(part, Json))


def each_row(columns: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """Yield a new dict for each position in columns of equal length. Without a column there are no rows."""
    return _maker(len(columns))(*columns, *columns.values()) if columns else iter(())


@lru_cache(maxsize=64)
def _maker(width: int) -> _Maker:
    # A dict display builds a row three times as fast as dict(zip(...)). Only numbers go into this source.
    keys, columns, values = (", ".join(f"{letter}{i}" for i in range(width)) for letter in "kcv")
    items = ", ".join(f"k{i}: v{i}" for i in range(width))
    return cast(_Maker, eval(f"lambda {keys}, {columns}: ({{{items}}} for {values}, in zip({columns}))"))


def is_mutable(feature: Feature) -> bool:
    """Tell whether a value of this feature, once read, can be changed in place."""
    return feature.decode if isinstance(feature, Json) else not isinstance(feature, Value | ClassLabel)


def snapshot(values: list[Any]) -> object:
    """Return something that equals a later snapshot only if nothing changed, at any depth, in a column's values."""
    return outline(values) or pickled(values)


def needs_care(feature: Feature) -> bool:
    """Tell whether Arrow's own conversion to Python will not do."""
    if isinstance(feature, Value):
        # Arrow imports pandas to read a time zone. Nanoseconds do need pandas' Timestamp.
        # An old one gives a float16 as NumPy's, whose sums overflow where Python's do not.
        return ("tz=" in feature.dtype and "[ns" not in feature.dtype) or feature.dtype == "float16"
    if isinstance(feature, dict):
        return feature.keys() == MIXED_NUMBERS.keys()
    return isinstance(feature, Json) and feature.decode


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
    elif pa.types.is_float16(array.type):
        values = raw_values(array).tolist()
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
