"""Flat values of one value type, as an Arrow array with their stats.

Each builder takes the values that are present, the mask that says where they stand, and the location of the former.
"""

import gc
import marshal
import struct
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.table.arrow.arrays import Mask, binary_array, numpy_to_arrow, scatter, text_array
from parmap.table.arrow.location import Location
from parmap.table.convert.type_stats import Node, ValueStats, leaf
from parmap.table.features import Feature, Value
from parmap.table.features.dtypes import dtype_name, parse_dtype

DECIMALS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
MAX_DIGITS = 76

_EPOCH = datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NUMBER_TYPES = {"b": "bool", "i": "int", "u": "int", "f": "float"}
_SAMPLE = 8
_RECORDS = {int: (b"i", 5, "<i4", np.int64), float: (b"g", 9, "<f8", np.float64)}


class Scanned(NamedTuple):
    node: Node
    array: pa.Array
    form: Feature
    """The feature that `array` is stored as."""


@cache
def value_of(type_: pa.DataType) -> Value:
    """Return the feature of a flat type. It is shared, so it must not reach a user."""
    return Value(dtype_name(type_))


def unmarshal(values: list[Any] | tuple[Any, ...]) -> NDArray[Any] | None:
    """Convert values that are all exactly bool, all exactly float, or all exactly int within 32 bits; else None.

    marshal writes a list as a 5-byte header and a tagged record for each value. If the right tag stands at every
    stride then each record has that type and size, so one pass in C has both checked and converted the values.
    """
    count, first = len(values), type(values[0])
    if first is int and values[0].bit_length() > 31:
        return None
    if gc.get_referents(*values):  # a container is among them, and marshal would follow a cycle in it for good
        return None
    try:
        data = marshal.dumps(values, 2)
    except ValueError:
        return None
    if first is bool:
        if len(data) != 5 + count or data[5:].translate(None, b"TF"):
            return None
        return np.frombuffer(data, np.uint8, count, 5) == ord("T")  # type: ignore[no-any-return]
    tag, size, written, dtype = _RECORDS[first]
    if len(data) != 5 + size * count or data[5::size] != tag * count:
        return None
    return np.ndarray(count, written, data, 6, (size,)).astype(dtype)


def from_numbers(data: NDArray[Any], valid: Mask, location: Location, types: frozenset[str] | None = None) -> Scanned:
    """Store NumPy numbers or bools. `types` are the dtypes that they had, if not this one."""
    array = numpy_to_arrow(scatter(data, valid), valid)
    form = value_of(array.type)
    stats = number_stats(data, location.row_of(0), types or frozenset([form.dtype]))
    return Scanned(leaf(_NUMBER_TYPES[data.dtype.kind], stats), array, form)


def number_stats(data: NDArray[Any], row: int, types: frozenset[str]) -> ValueStats:
    """Gather the stats of at least one number."""
    if data.dtype.kind == "b":
        return ValueStats(row)
    if data.dtype.kind != "f":
        return ValueStats(row, int(np.minimum.reduce(data)), int(np.maximum.reduce(data)), 0, types)
    return ValueStats(row, 0, 0, _bits_needed(data), types)


def _bits_needed(data: NDArray[Any]) -> int:
    """Return the width of the narrowest float that holds all the values exactly."""
    bits = data.dtype.itemsize * 8
    # A few values decide it for almost all measured data. An odd step does not keep hitting the rows' padding.
    sample = data[:: len(data) // _SAMPLE | 1].tolist()
    if bits == 16 or not _survive(sample, "f" if bits == 64 else "e"):
        return bits
    with np.errstate(all="ignore"):
        singles = data.astype(np.float32, copy=False)
        if bits == 64 and not ((singles == data) | (data != data)).all():
            return 64
        return 16 if _survive(sample, "e") and _are_halves(singles) else 32


def _survive(values: list[float], code: str) -> bool:
    try:
        return all(struct.unpack(code, struct.pack(code, value))[0] == value or value != value for value in values)
    except OverflowError:
        return False


def _are_halves(singles: NDArray[np.float32]) -> bool:
    """Tell whether float16 holds each value. NumPy converts to it in software, several times as slowly as this."""
    # A finite half has 13 bits fewer in its fraction, is at most 65504, and is a whole multiple of 2**-24.
    steps = np.abs(singles)
    steps *= 2**24
    exact = (singles.view(np.uint32) & 0x1FFF == 0) & (steps <= 65504 * 2**24) & (np.rint(steps) == steps)
    return bool(exact.all() or (exact | ~np.isfinite(singles)).all())


def int_type(low: int, high: int, types: frozenset[str]) -> str | None:
    """Return the integer dtype for values of these dtypes in this range, or None if there is none."""
    widest = next(iter(types)) if len(types) == 1 else np.result_type(*types).name
    return next((name for name in (widest, "int64", "uint64") if holds_ints(name, low, high)), None)


def holds_ints(dtype: str, low: int, high: int) -> bool:
    """Tell whether an integer dtype holds a range."""
    least, most = _int_range(dtype)
    return least <= low and high <= most


@cache
def _int_range(dtype: str) -> tuple[int, int]:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else (1, 0)


def from_bools(values: Sequence[Any], valid: Mask, location: Location) -> Scanned:
    return from_numbers(np.array(values, np.bool_), valid, location)


def from_floats(values: Sequence[Any], valid: Mask, location: Location) -> Scanned:
    types = dtypes_of(set(map(type, values)))
    return from_numbers(np.array(values, max(types)), valid, location, types)


def dtypes_of(classes: set[type]) -> frozenset[str]:
    """Return the dtypes of Python's or NumPy's classes of numbers."""
    return frozenset(np.dtype(cls).name for cls in classes)


def from_text(values: Sequence[str], valid: Mask, location: Location) -> Scanned:
    array = text_array(values, valid)
    return Scanned(leaf("str", ValueStats(location.row_of(0))), array, value_of(array.type))


def from_bytes(values: Sequence[bytes], valid: Mask, location: Location) -> Scanned:
    array, sizes = binary_array(values, valid), set(map(len, values))
    return Scanned(leaf("bytes", ValueStats(location.row_of(0), min(sizes), max(sizes))), array, value_of(array.type))


def from_dates(values: Sequence[Any], valid: Mask, location: Location) -> Scanned:
    origin = _EPOCH.toordinal()
    days = [
        day.toordinal() - origin if isinstance(day, date) else int(day.astype("M8[D]").view("i8")) for day in values
    ]
    array = numpy_to_arrow(scatter(np.array(days, np.int32), valid), valid, pa.date32())
    return Scanned(leaf("date", ValueStats(location.row_of(0))), array, value_of(array.type))


def from_temporals(values: Sequence[Any], valid: Mask, location: Location) -> Scanned:
    """Store datetimes, times or timedeltas, all of one value type."""
    counts, dtypes = [], set()
    for index, value in enumerate(values):
        try:
            nanoseconds, dtype = _nanoseconds(value)
        except ValueError as error:
            raise location.error(index, str(error)) from None
        counts.append(nanoseconds)
        dtypes.add(dtype)
    type_ = finest_temporal(frozenset(dtypes))
    step = 10 ** (9 - DECIMALS[type_.unit])
    counts = [count // step for count in counts]
    for extreme in (min(counts), max(counts)):
        if not holds_ints("int64", extreme, extreme):
            raise location.error(
                counts.index(extreme), f"{values[counts.index(extreme)]} is out of the range of {type_}"
            )
    data = np.array(counts, np.int64)
    stats = temporal_stats(data, type_, location.row_of(0), frozenset(dtypes))
    return Scanned(
        leaf(type_of_temporal(type_), stats), numpy_to_arrow(scatter(data, valid), valid, type_), value_of(type_)
    )


def type_of_temporal(type_: pa.DataType) -> str:
    """Return the value type of a timestamp, time or duration type."""
    if pa.types.is_timestamp(type_):
        return "datetime with a time zone" if type_.tz else "datetime"
    return "time" if pa.types.is_time(type_) else "timedelta"


def temporal_stats(counts: NDArray[Any], type_: pa.DataType, row: int, types: frozenset[str]) -> ValueStats:
    """Gather the stats of at least one count of `type_`'s unit."""
    decimals = DECIMALS[type_.unit]
    needed = next(wanted for wanted in DECIMALS.values() if not (counts % 10 ** (decimals - wanted)).any())
    return ValueStats(row, int(counts.min()) // 10**decimals, int(counts.max()) // 10**decimals, needed, types)


def finest_temporal(dtypes: frozenset[str]) -> pa.DataType:
    """Return the finest of some types of one value type. Several time zones give UTC."""
    types = [parse_dtype(dtype) for dtype in dtypes]
    finest = max(types, key=lambda type_: DECIMALS[type_.unit])
    if pa.types.is_timestamp(finest) and len({type_.tz for type_ in types}) > 1:
        return pa.timestamp(finest.unit, "UTC")
    return finest


def _nanoseconds(value: Any) -> tuple[int, str]:
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit = np.datetime_data(value.dtype)[0]
        if unit in ("Y", "M", "ps", "fs", "as", "generic"):
            raise ValueError(f"no feature holds a {value.dtype}")
        unit = unit if unit in DECIMALS else "s"
        count = int(value.astype(f"{value.dtype.char}8[{unit}]").view("i8")) * 10 ** (9 - DECIMALS[unit])
        return count, f"{'timestamp' if value.dtype.kind == 'M' else 'duration'}[{unit}]"
    if isinstance(value, time):
        if value.tzinfo is not None:
            raise ValueError("no feature holds a time of day with a time zone")
        return ((value.hour * 60 + value.minute) * 60 + value.second) * 10**9 + value.microsecond * 1000, "time64[us]"
    # pandas' subclasses add nanoseconds, which the base classes' own methods leave out.
    if isinstance(value, timedelta):
        extra = getattr(value, "nanoseconds", 0)
        count = ((value.days * 86400 + value.seconds) * 10**6 + value.microseconds) * 1000
        return count + extra, "duration[ns]" if extra else "duration[us]"
    extra, aware = getattr(value, "nanosecond", 0), value.utcoffset() is not None
    count = datetime.__sub__(value, _EPOCH_UTC if aware else _EPOCH) // _MICROSECOND * 1000
    return count + extra, f"timestamp[{'ns' if extra else 'us'}{f', tz={_zone_name(value)}' if aware else ''}]"


def _zone_name(moment: Any) -> str:
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    if isinstance(name, str):
        return name
    minutes, rest = divmod(moment.utcoffset(), timedelta(minutes=1))
    if rest or not minutes:
        return "UTC"
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def from_decimals(values: Sequence[Decimal], valid: Mask, location: Location) -> Scanned:
    stats = decimal_stats(values, location)
    type_ = decimal_type(stats)
    if type_ is None:
        raise location.error(0, f"the decimals from here on need more than {MAX_DIGITS} digits")
    ratios = (value.as_integer_ratio() for value in values)
    size = type_.byte_width
    data = b"".join((top * 10**type_.scale // bottom).to_bytes(size, "little", signed=True) for top, bottom in ratios)
    slots = scatter(np.frombuffer(data, np.uint8).reshape(-1, size), valid)
    bitmap = None if valid is None else numpy_to_arrow(valid).buffers()[1]
    array = pa.Array.from_buffers(type_, len(slots), [bitmap, pa.py_buffer(slots)])
    return Scanned(leaf("Decimal", stats), array, value_of(type_))


def decimal_stats(values: Sequence[Decimal], location: Location) -> ValueStats:
    """Count the digits that decimals need before and after the point."""
    whole = scale = needed = 0
    for index, value in enumerate(values):
        _, digits, exponent = value.as_tuple()
        if not isinstance(exponent, int):
            raise location.error(index, f"no feature holds {value!r}; a float can be NaN or infinite")
        whole, scale = max(whole, len(digits) + exponent), max(scale, -exponent)
        if -exponent > needed and value:
            needed = max(needed, -exponent - len(digits) + len(bytes(digits).rstrip(b"\0")))
    return ValueStats(location.row_of(0), -needed, whole, scale)


def decimal_type(stats: ValueStats) -> pa.DataType | None:
    """Return the smallest decimal type with those digits, if there is one."""
    digits = max(stats.high + stats.precision, 1)
    if digits > MAX_DIGITS:
        return None
    return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, stats.precision)
