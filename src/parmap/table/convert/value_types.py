"""The sort of a value: "int", "list", "datetime" and so on. Values of one sort can share an Arrow array."""

import enum
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from parmap.table.arrow.location import Location
from parmap.table.codecs.media_encoding import MediaFile
from parmap.table.convert.leaves import moment_sort
from parmap.table.features import Value

_PLAIN_SORTS = {bool: "bool", int: "int", float: "float", str: "str", bytes: "bytes", list: "list", tuple: "list"}
_PLAIN_SORTS |= {dict: "dict", date: "date", time: "time", timedelta: "timedelta", Decimal: "Decimal"}
_DTYPE_SORTS = {"int": "int", "float": "float", "string": "str", "utf8": "str", "bool": "bool", "binary": "bytes"}
_DTYPE_SORTS |= {"date": "date", "decimal": "Decimal", "null": "null"}


def group_by_sort(values: Sequence[Any], place: Location) -> dict[str, list[int]]:
    """Return the positions of the values of each sort."""
    groups = defaultdict(list)
    for index, value in enumerate(values):
        if value is not None:
            groups[_PLAIN_SORTS.get(type(value)) or sort_of(value, place, index)].append(index)
    return groups


def group_by_key(dicts: Sequence[Any]) -> dict[Any, list[int]]:
    """Return the positions of the dicts that have each key. A pass for each key would be quadratic if many differ."""
    groups = defaultdict(list)
    for index, value in enumerate(dicts):
        for key in value or ():
            groups[key].append(index)
    return groups


@lru_cache(256)
def sort_of_type(type_: type) -> str | None:
    """Return the sort of all values of a class, or None if the class does not tell."""
    if issubclass(type_, np.generic) and is_numeric(dtype := np.dtype(type_)):
        return {"b": "bool", "f": "float"}.get(dtype.kind, "int")
    return _PLAIN_SORTS.get(type_)


def sort_of(value: Any, place: Location, index: int) -> str:
    """Return the sort of a plain value. One that no feature holds is a `SchemaError` that names its row."""
    if isinstance(value, np.ndarray):
        return "list"
    if sort := sort_of_type(type(value)):  # type: ignore[arg-type]
        return sort
    if isinstance(value, MediaFile):
        return value.feature._type
    if isinstance(value, datetime):
        return "datetime" if value.utcoffset() is None else "datetime with a time zone"
    if isinstance(value, np.datetime64):
        return "date" if np.datetime_data(value.dtype)[0] in ("Y", "M", "W", "D") else "datetime"
    if isinstance(value, np.timedelta64):
        return "timedelta"
    for base in (date, time, timedelta, Decimal):
        if isinstance(value, base):
            return _PLAIN_SORTS[base]
    advice = "Convert it to numbers, text, bytes, dates, or lists and dicts of those"
    if isinstance(value, enum.Enum):
        advice = "Use its .value or its .name"
    elif hasattr(value, "__next__"):
        advice = "Make it a list"
    elif hasattr(value, "__fspath__"):
        advice = "Make it a str"
    raise place.error(
        index, f"no feature holds a value of type {type(value).__name__}: {reprlib.repr(value)}. {advice}"
    )


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Tell whether Arrow has a bool, integer or float type for a dtype."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def sort_of_feature(feature: Value) -> str:
    """Return the sort of the Python values that a flat feature is read as."""
    dtype = feature.dtype
    if dtype.startswith(("time", "duration")):
        return moment_sort(feature.pa_type)
    return next(sort for part, sort in _DTYPE_SORTS.items() if part in dtype)
