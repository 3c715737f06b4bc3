"""Value types, such as "int", "list" and "datetime". Values of one such type can share an Arrow array."""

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
from parmap.table.convert.leaves import type_of_temporal
from parmap.table.features import Value

_BY_CLASS = {bool: "bool", int: "int", float: "float", str: "str", bytes: "bytes", list: "list", tuple: "list"}
_BY_CLASS |= {dict: "dict", date: "date", time: "time", timedelta: "timedelta", Decimal: "Decimal"}
_BY_DTYPE = {"int": "int", "float": "float", "string": "str", "utf8": "str", "bool": "bool", "binary": "bytes"}
_BY_DTYPE |= {"date": "date", "decimal": "Decimal", "null": "null"}


def group_by_type(values: Sequence[Any], location: Location) -> dict[str, list[int]]:
    """Return the positions of the values of each value type."""
    groups = defaultdict(list)
    for index, value in enumerate(values):
        if value is not None:
            groups[_BY_CLASS.get(type(value)) or type_of_value(value, location, index)].append(index)
    return groups


def group_by_key(dicts: Sequence[Any]) -> dict[Any, list[int]]:
    """Return the positions of the dicts that have each key. A pass for each key would be quadratic if many differ."""
    groups = defaultdict(list)
    for index, value in enumerate(dicts):
        for key in value or ():
            groups[key].append(index)
    return groups


@lru_cache(256)
def type_of_class(type_: type) -> str | None:
    """Return the value type of all values of a class, or None if the class does not tell."""
    if issubclass(type_, np.generic) and is_numeric(dtype := np.dtype(type_)):
        return {"b": "bool", "f": "float"}.get(dtype.kind, "int")
    return _BY_CLASS.get(type_)


def type_of_value(value: Any, location: Location, index: int) -> str:
    """Return the value type of a plain value. One that no feature holds is a `SchemaError` that names its row."""
    if isinstance(value, np.ndarray):
        return "list"
    if value_type := type_of_class(type(value)):  # type: ignore[arg-type]
        return value_type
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
            return _BY_CLASS[base]
    advice = "Convert it to numbers, text, bytes, dates, or lists and dicts of those"
    if isinstance(value, enum.Enum):
        advice = "Use its .value or its .name"
    elif hasattr(value, "__next__"):
        advice = "Make it a list"
    elif hasattr(value, "__fspath__"):
        advice = "Make it a str"
    raise location.error(
        index, f"no feature holds a value of type {type(value).__name__}: {reprlib.repr(value)}. {advice}"
    )


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Tell whether Arrow has a bool, integer or float type for a dtype."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def type_of_feature(feature: Value) -> str:
    """Return the value type of the Python values that a flat feature is read as."""
    dtype = feature.dtype
    if dtype.startswith(("time", "duration")):
        return type_of_temporal(feature.pa_type)
    return next(value_type for part, value_type in _BY_DTYPE.items() if part in dtype)
