"""A stored column as another feature. A value that would lose something is an error that names its row."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.arrow import arrays
from parmap.table.arrow.location import Location
from parmap.table.codecs.jsontext import json_array
from parmap.table.convert.decode import MIXED_NUMBERS, holds_json, quote_kept, to_python
from parmap.table.convert.leaves import value_of
from parmap.table.convert.scan import ValueScanner
from parmap.table.convert.value_types import group_by_key, group_by_type, type_of_feature
from parmap.table.features import (
    FILE_LAYOUT,
    ClassLabel,
    Feature,
    Json,
    LargeList,
    List,
    Value,
    array_shape,
    arrow_type,
    is_file,
    layout,
)

_ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)
_AS_LARGE = dict.fromkeys((pa.large_string(), pa.string_view()), pa.large_string())
_AS_LARGE |= dict.fromkeys((pa.large_binary(), pa.binary_view()), pa.large_binary())


class _TooLarge(Exception):
    """The result needs offsets past 32 bits."""


def cast_array(
    array: pa.Array | pa.ChunkedArray,
    source_feature: Feature,
    target_feature: Feature,
    *,
    column: str,
    row_of: Callable[[int], int] = int,
) -> pa.Array | pa.ChunkedArray:
    """Cast a column as HF does, to the storage form of the target.

    With equal features this only removes extension types and dictionaries. An array may come back in chunks.
    """
    return Caster(own_json=True).cast_column(array, source_feature, target_feature, Location(column, row_of))


@dataclass(frozen=True)
class Caster:
    exact: bool = False
    """The target was chosen to fit the values, and a string stays a string even if it spells JSON."""
    own_json: bool = False
    """Json in the source is the column's feature, not just how one chunk held its values until now."""

    def cast_column(
        self, array: pa.Array | pa.ChunkedArray, source: Feature, target: Feature, location: Location
    ) -> pa.Array | pa.ChunkedArray:
        """Cast a whole column, in as many chunks as its offsets need."""
        type_ = arrow_type(target)
        if array.type == type_ and source == target:
            return array
        parts: list[pa.Array] = []
        start = 0
        for chunk in arrays.chunks_of(array):
            parts += self._in_parts(chunk, source, target, location, start)
            start += len(chunk)
        return parts[0] if len(parts) == 1 and isinstance(array, pa.Array) else pa.chunked_array(parts, type_)

    def _in_parts(
        self, array: pa.Array, source: Feature, target: Feature, location: Location, start: int
    ) -> list[pa.Array]:
        try:
            return [self._cast(array, source, target, location.subset(range(start, start + len(array))))]
        except _TooLarge:
            if len(array) == 1:
                advice = "Split it, or declare Value('large_string'), Value('large_binary') or LargeList"
                raise location.error(start, f"the value is larger than 2 GiB. {advice}") from None
        half = len(array) // 2
        first = self._in_parts(array.slice(0, half), source, target, location, start)
        return first + self._in_parts(array.slice(half), source, target, location, start + half)

    def _cast(self, array: pa.Array, source: Feature, target: Feature, location: Location) -> pa.Array:
        array = arrays.unwrap(array)
        if array.null_count == len(array):
            return pa.nulls(len(array), arrow_type(target))
        if isinstance(target, Json):
            return _flat(self._to_json(array, source, location), pa.string(), location)
        if isinstance(source, dict) and source.keys() == MIXED_NUMBERS.keys():
            if isinstance(target, Value) and type_of_feature(target) == "float":
                return _flat(array.flatten()[0], target.pa_type, location)
            return self._from_values(to_python(array, source), target, location)
        if isinstance(source, Json) and source.decode and self.own_json and holds_json(target):
            values = [quote_kept(value, value, target, target) for value in to_python(array, source)]
            return Caster()._from_values(values, target, location)
        if isinstance(source, Json) and source.decode:
            return self._from_values(to_python(array, source), target, location)
        plain, wanted = layout(source), layout(target)
        if is_file(target) and not (isinstance(plain, dict) and plain.keys() <= FILE_LAYOUT.keys()):
            return self._to_files(array, source, target, location)
        if isinstance(plain, dict) and isinstance(wanted, dict):
            return self._structs(array, plain, wanted, location)
        if isinstance(plain, List | LargeList) and isinstance(wanted, List | LargeList):
            offsets, items = arrays.list_parts(array)
            items = self._cast(items, plain.feature, wanted.feature, location.items(offsets))
            return _lists(offsets, items, arrays.validity(array), target, location)
        if not isinstance(plain, Value) or not isinstance(wanted, Value):
            raise _misfit(array, source, target, location)
        if isinstance(target, ClassLabel) and source != target:
            return _labels(array, plain, target, location)
        return _flat(array, wanted.pa_type, location)

    def _to_json(self, array: pa.Array, source: Feature, location: Location) -> pa.Array:
        if isinstance(source, Json) and (source.decode or not self.exact):
            return array
        return json_array(to_python(array, source), location, texts_pass=not self.exact)

    def _to_files(self, array: pa.Array, source: Feature, target: Feature, location: Location) -> pa.Array:
        if isinstance(source, Value) and type_of_feature(source) in ("str", "bytes"):
            name = "path" if type_of_feature(source) == "str" else "bytes"
            files = arrays.struct_array({name: array}, len(array), arrays.validity(array))
            return self._structs(files, {name: source}, FILE_LAYOUT, location)
        node, files, form = ValueScanner(declared=True).scan(to_python(array, source), location, target)
        if node.by_type.keys() != {getattr(target, "_type", None)}:
            raise _misfit(array, source, target, location)
        return self._cast(files, form, FILE_LAYOUT, location)

    def _structs(self, array: pa.Array, source: dict[str, Any], target: dict[str, Any], location: Location) -> pa.Array:
        fields = {}
        for name, part in arrays.struct_parts(array).items():
            if name in target:
                fields[name] = self._cast(part, source[name], target[name], location.field(name))
            elif part.null_count < len(part):
                raise _extra_key(name, target, location, _first_present(arrays.unwrap(part)))
        return _struct_of(fields, target, len(array), arrays.validity(array))

    def _encode(self, values: list[Any], target: Feature, location: Location) -> pa.Array:
        _, array, form = ValueScanner(declared=not self.exact).scan(values, location, target)
        return self._cast(array, form, target, location)

    def _from_values(self, values: list[Any], target: Feature, location: Location) -> pa.Array:
        """Store values of mixed types or keys, which no single array of the source held."""
        wanted = layout(target)
        groups = group_by_type(values, location)
        if not groups:
            return pa.nulls(len(values), arrow_type(target))
        if isinstance(wanted, Value):
            return self._flat_values(values, groups, target, location)
        allowed = {"str", "dict"} if is_file(target) else {"dict"} if isinstance(wanted, dict) else {"list"}
        if misfits := [where[0] for value_type, where in groups.items() if value_type not in allowed]:
            raise location.error(min(misfits), f"{reprlib.repr(values[min(misfits)])} does not fit {target!r}")
        dense, valid = arrays.split_nulls(values)
        if is_file(target):
            node, files, form = ValueScanner(declared=True).scan(values, location, target)
            if "dict" in node.by_type:
                raise location.error(groups["dict"][0], f"the dict does not fit {target!r}")
            return self._cast(files, form, target, location)
        if isinstance(wanted, dict):
            fields = {}
            for name, indices in group_by_key(values).items():
                some, inner = [values[index][name] for index in indices], location.subset(indices)
                if name in wanted:
                    array = self._encode(some, wanted[name], inner.field(name))
                    fields[name] = array if len(some) == len(values) else arrays.spread(array, indices, len(values))
                elif present := [index for index, value in enumerate(some) if value is not None]:
                    raise _extra_key(name, wanted, inner, present[0])
            return _struct_of(fields, wanted, len(values), valid)
        offsets = arrays.offsets_of(arrays.scatter(arrays.lengths_of(dense), valid))
        items = self._encode(reduce(iadd, dense, []), wanted.feature, location.items(offsets))
        return _lists(offsets, items, valid, target, location)

    def _flat_values(
        self, values: list[Any], groups: dict[str, list[int]], target: Feature, location: Location
    ) -> pa.Array:
        to_text = isinstance(target, Value) and type_of_feature(target) == "str"
        parts = []
        for value_type, where in groups.items():
            some, inner = [values[index] for index in where], location.subset(where)
            _, array, form = ValueScanner().scan(some, inner, None)
            if value_type == "str" and isinstance(form, Json):
                index = next(i for i, text in enumerate(some) if text.encode(errors="replace").decode() != text)
                raise inner.error(index, "the text holds a lone surrogate, which only Json can store")
            # Arrow spells 1.0 as "1" and JSON does not, and a float's text must not depend on its neighbours.
            as_json = to_text and value_type != "str" and (value_type != "float" or self.own_json)
            if as_json or (value_type == "int" and isinstance(form, Json)):
                array = json_array(some, inner)
                form = value_of(array.type)
            elif value_type in ("list", "dict"):
                raise inner.error(0, f"{reprlib.repr(some[0])} does not fit {target!r}")
            parts.append(self._cast(array, form, target, inner))
        return arrays.spread(pa.concat_arrays(parts), np.concatenate(list(groups.values())), len(values))


def _struct_of(fields: dict[str, pa.Array], target: dict[str, Any], count: int, valid: arrays.Mask) -> pa.Array:
    full = {name: fields[name] if name in fields else pa.nulls(count, arrow_type(it)) for name, it in target.items()}
    return arrays.struct_array(full, count, valid)


def _lists(
    offsets: arrays.Offsets, items: pa.Array, valid: arrays.Mask, target: Feature, location: Location
) -> pa.Array:
    wanted = layout(target)
    if isinstance(wanted, List) and wanted.length >= 0:
        _check_lengths(offsets, valid, wanted.length, target, location)
        return arrays.fixed_list_array(wanted.length, len(offsets) - 1, items, valid)
    if isinstance(wanted, List) and len(items) > arrays.MAX_OFFSET:
        raise _TooLarge
    level = array = arrays.list_array(offsets, items, valid, large=isinstance(wanted, LargeList))
    for size in array_shape(target) or ():
        offsets, inner = arrays.list_parts(level)
        if size is not None:
            _check_lengths(offsets, arrays.validity(level), size, target, location)
        level, location = inner, location.items(offsets)
    return array


def _check_lengths(offsets: arrays.Offsets, valid: arrays.Mask, size: int, target: Feature, location: Location) -> None:
    lengths = np.diff(offsets)
    wrong = lengths != size if valid is None else (lengths != size) & valid
    if wrong.any():
        index = int(wrong.argmax())
        raise location.error(index, f"a list of length {lengths[index]} does not fit {target!r}")


def _labels(array: pa.Array, source: Value, target: ClassLabel, location: Location) -> pa.Array:
    valid = arrays.validity(array)
    if type_of_feature(source) == "str":
        names = array.to_pylist()
        numbers, positions = {None: 0}, target._positions()
        for name in dict.fromkeys(names):
            try:
                numbers[name] = 0 if name is None else target._number(name, positions)
            except ValueError as error:
                raise location.error(names.index(name), str(error)) from None
        return arrays.numpy_to_arrow(np.fromiter(map(numbers.__getitem__, names), np.int64, len(names)), valid)
    array = _flat(array, pa.int64(), location)
    data = arrays.present_values(array)
    # As in HF, every negative number means "no label": -100 is the usual one among token labels.
    if (wrong := data >= len(target.names)).any():
        index = int(wrong.argmax())
        raise location.present(valid).error(
            index, f"{data[index]} is not a label: there are {len(target.names)} classes"
        )
    return array


def _flat(array: pa.Array, type_: pa.DataType, location: Location) -> pa.Array:
    if array.type == type_:
        return array
    if type_ in (pa.string(), pa.binary()) and array.type in _AS_LARGE:
        array = array.cast(_AS_LARGE[array.type])
        offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
        if offsets[-1] - offsets[0] > arrays.MAX_OFFSET:
            raise _TooLarge
        if offsets[0]:  # a slice keeps its offsets, which may lie past 32 bits
            array = pa.concat_arrays([array])
    result = _try_flat(array, type_)
    if result is not None:
        return result
    start, stop = 0, len(array)
    while stop - start > 1:
        middle = (start + stop) // 2
        half = array.slice(start, middle - start)
        fails = half.null_count < len(half) and _try_flat(half, type_) is None
        start, stop = (start, middle) if fails else (middle, stop)
    shown = reprlib.repr(to_python(array.slice(start, 1), value_of(array.type))[0])
    raise location.error(start, f"{shown} does not fit {value_of(type_)!r}")


def _try_flat(array: pa.Array, type_: pa.DataType) -> pa.Array | None:
    have, want = arrays.numpy_dtype(array.type), arrays.numpy_dtype(type_)
    if have is not None and want is not None:
        return _numbers(array, want)
    try:
        result = array.cast(type_)
        # Arrow's "safe" cast still drops the time of a timestamp, and turns 2 into True.
        lossy = pa.types.is_date(type_) and pa.types.is_timestamp(array.type)
        lossy = lossy or (pa.types.is_boolean(type_) and have is not None)
        return None if lossy and not result.cast(array.type).equals(array) else result
    except _ARROW_ERRORS:
        return None


def _numbers(array: pa.Array, dtype: np.dtype[Any]) -> pa.Array | None:
    # NumPy does this, so that a worker that only narrows token ids need not import pyarrow.compute.
    data, valid = arrays.present_values(array), arrays.validity(array)
    with np.errstate(all="ignore"):
        result = data.astype(dtype)
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            fits = limits.min <= data.min().item() and data.max().item() <= limits.max
            fits = fits and (data.dtype.kind != "f" or bool((result == data).all()))
        elif data.dtype.kind == "f":  # rounding is what a narrower float asks for; overflow is not
            fits = bool((np.isinf(result) == np.isinf(data)).all())
        else:
            fits = bool(np.isfinite(result).all() and (result.astype(data.dtype) == data).all())
            fits = fits and result.max().item() <= np.iinfo(data.dtype).max
    return arrays.numpy_to_arrow(arrays.scatter(result, valid), valid) if fits else None


def _first_present(array: pa.Array) -> int:
    valid = arrays.validity(array)
    return 0 if valid is None else int(valid.argmax())


def _misfit(array: pa.Array, source: Feature, target: Feature, location: Location) -> SchemaError:
    index = _first_present(array)
    return location.error(index, f"{reprlib.repr(to_python(array.slice(index, 1), source)[0])} does not fit {target!r}")


def _extra_key(name: str, target: dict[str, Any], location: Location, index: int) -> SchemaError:
    return location.error(index, f"the key {name!r} would be lost, since the feature has only {list(target)}")
