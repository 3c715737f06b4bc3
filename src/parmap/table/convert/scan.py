"""One pass over Python values that stores them without loss and gathers their stats.

The pass goes a level at a time, not a value at a time: all items of all lists are one run of values, and so is each
field of all dicts. So the loops over values are those of C.
"""

import json
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from operator import attrgetter, countOf, iadd, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.errors import SchemaError
from parmap.table.arrow import arrays
from parmap.table.arrow.arrays import Mask
from parmap.table.arrow.location import Location
from parmap.table.codecs.jsontext import json_array
from parmap.table.codecs.media_encoding import as_media_file, file_array, is_media_type
from parmap.table.codecs.plain import plain_value
from parmap.table.codecs.translations import as_parallel_lists
from parmap.table.convert import leaves
from parmap.table.convert.decode import MIXED_NUMBERS
from parmap.table.convert.leaves import Scanned, value_of
from parmap.table.convert.rules import merges_as_float, no_common_type
from parmap.table.convert.type_stats import (
    EMPTY,
    MAX_FIELDS,
    Node,
    ValueStats,
    dict_node,
    has_too_many_keys,
    leaf,
    list_node,
    media_name,
    merge_nodes,
)
from parmap.table.convert.value_types import group_by_key, group_by_type, is_numeric, type_of_class, type_of_value
from parmap.table.features import Feature, Foreign, Json, LargeList, List, is_file, layout

MAX_DEPTH = 60
"""Arrow's readers refuse types that nest deeper than 64."""

_MANY_ITEMS = 200_000
_NONE = type(None)
_JSON = Json()
_DTYPE, _NDIM = attrgetter("dtype"), attrgetter("ndim")
_BUILDERS: dict[str, Callable[[Sequence[Any], Mask, Location], Scanned]] = {
    "bool": leaves.from_bools,
    "float": leaves.from_floats,
    "bytes": leaves.from_bytes,
    "date": leaves.from_dates,
    "Decimal": leaves.from_decimals,
    **dict.fromkeys(("datetime", "datetime with a time zone", "time", "timedelta"), leaves.from_temporals),
}


@dataclass(frozen=True)
class ValueScanner:
    declared: bool = False
    """The guide is a feature that the user asked for, not just the one that the column had."""
    stats_only: bool = False
    """The values will be stored as Json further up, so the arrays of this level are not used."""

    def scan(self, values: Any, location: Location, guide: Feature | None) -> Scanned:
        """Scan a list, tuple or NumPy array. `guide` says where media and Json are expected."""
        if not len(values):
            return _from_nulls(0)
        if location.depth > MAX_DEPTH:
            _refuse_any(values, location)
        if guide is not None:
            if is_file(guide):
                values = self._adopt(values, location, guide)
            elif self.declared and isinstance(guide, Foreign) and guide._type == "TranslationVariableLanguages":
                languages = guide._description.get("languages")
                values = _each(partial(as_parallel_lists, languages=languages), values, location)
            elif isinstance(guide, Json) and (guide.decode or self.declared):
                node = replace(self, stats_only=True).scan(values, location, None).node
                if node.opaque is None:
                    return self._json(node, values, location, texts_pass=self.declared)
        if isinstance(values, np.ndarray):
            if is_numeric(values.dtype) and values.ndim == 1:
                return leaves.from_numbers(values.flatten(), None, location)
            if is_numeric(values.dtype):
                shapes = np.array([values.shape[1:]], np.int64).repeat(len(values), 0)
                return _from_shapes(shapes, values.flatten(), None, location)
            values = list(values)
        first = type(values[0])
        if first is str:
            try:
                return leaves.from_text(values, None, location)
            except (TypeError, UnicodeEncodeError):
                pass
        elif first in (int, float, bool) and (data := leaves.unmarshal(values)) is not None:
            return leaves.from_numbers(data, None, location)
        return self._any(values, location, guide)

    def _any(self, values: Sequence[Any], location: Location, guide: Feature | None) -> Scanned:
        types = set(map(type, values))
        if types == {np.ndarray} and _are_alike(values, guide):
            return _from_arrays(values, None, location)
        value_types = set(map(type_of_class, types - {_NONE}))
        if None in value_types:  # the type alone does not tell
            values = list(map(plain_value, values))
            types = set(map(type, values))
            if types == {np.ndarray} and _are_alike(values, guide):
                return _from_arrays(values, None, location)
            if any(map(is_media_type, types)):
                values = self._adopt(values, location, None)
            value_types = {
                type_of_value(value, location, index) for index, value in enumerate(values) if value is not None
            }
        if not value_types:
            return _from_nulls(len(values))
        if len(value_types) > 1:
            return self._mixed(values, location, guide)
        dense, valid = arrays.split_nulls(values) if _NONE in types else (values, None)
        value_type, inner = str(value_types.pop()), location.present(valid)
        if value_type == "list":
            return self._lists(dense, valid, location, guide, np.ndarray in types)
        if value_type == "dict":
            return self._dicts(values, dense, valid, location, guide)
        if value_type == "int":
            return self._ints(values, dense, valid, location, types - {_NONE})
        if value_type == "str":
            try:
                return leaves.from_text(dense, valid, inner)
            except UnicodeEncodeError as error:
                row = inner.row_of(dense.index(error.object))
                return self._json(leaf("str", ValueStats(row, precision=1)), values, location)
        if value_type in _BUILDERS:
            return _BUILDERS[value_type](dense, valid, inner)
        features = {id(file.feature): file.feature for file in dense}.values()
        stats = ValueStats(inner.row_of(0), types=frozenset(map(media_name, features)))
        return Scanned(leaf(value_type, stats), *file_array([value and value.stored for value in values]))

    def _adopt(self, values: Any, location: Location, guide: Feature | None) -> list[Any]:
        return _each(lambda value: as_media_file(value, guide, declared=self.declared) or value, values, location)

    def _json(self, node: Node, values: Sequence[Any], location: Location, *, texts_pass: bool = False) -> Scanned:
        if self.stats_only:
            return _from_nulls(len(values))._replace(node=node)
        return Scanned(node, json_array(values, location, texts_pass=texts_pass), _JSON)

    def _ints(
        self, values: Sequence[Any], dense: Sequence[Any], valid: Mask, location: Location, classes: set[type]
    ) -> Scanned:
        inner, types = location.present(valid), leaves.dtypes_of(classes)
        data: NDArray[Any]
        try:
            data = np.frombuffer(struct.pack(f"{len(dense)}q", *dense), np.int64)
            low, high = int(data.min()), int(data.max())
        except struct.error:
            data = np.array(list(map(int, dense)), object)
            low, high = data.min(), data.max()
        if dtype := leaves.int_type(low, high, types):
            return leaves.from_numbers(data.astype(dtype, copy=False), valid, inner, types)
        return self._json(leaf("int", ValueStats(inner.row_of(0), low, high, 0, types)), values, location)

    def _mixed(self, values: Sequence[Any], location: Location, guide: Feature | None) -> Scanned:
        groups = group_by_type(values, location)
        scanner = replace(self, stats_only=True)
        nodes = (
            scanner.scan([values[i] for i in where], location.subset(where), guide).node for where in groups.values()
        )
        node = reduce(merge_nodes, nodes)
        if node.opaque:
            raise no_common_type(node, location.column, location.path)
        if not merges_as_float(node):
            return self._json(node, values, location)
        dense, valid = arrays.split_nulls(values)
        is_int = np.zeros(len(values), np.bool_)
        is_int[groups["int"]] = True
        parts = (arrays.scatter(np.array(dense, np.float64), valid), is_int)
        fields = {name: arrays.numpy_to_arrow(part) for name, part in zip(MIXED_NUMBERS, parts, strict=True)}
        return Scanned(node, arrays.struct_array(fields, len(values), valid), MIXED_NUMBERS)

    def _lists(
        self, dense: Sequence[Any], valid: Mask, location: Location, guide: Feature | None, numpy: bool
    ) -> Scanned:
        if numpy and set(map(type, dense)) == {np.ndarray} and _are_alike(dense, guide):
            return _from_arrays(dense, valid, location)
        lengths = arrays.lengths_of(dense)
        offsets = arrays.offsets_of(arrays.scatter(lengths, valid))
        if offsets[-1] > _MANY_ITEMS:
            _refuse_cycles(dense, location.present(valid))
        # `list += ndarray` would be NumPy's addition.
        flat = list(chain.from_iterable(dense)) if numpy else reduce(iadd, dense, [])
        items = self.scan(flat, location.items(offsets), _item_guide(guide)) if flat else _from_nulls(0)
        if numpy:
            empty = (a for a in dense if isinstance(a, np.ndarray) and not len(a) and is_numeric(a.dtype))
            hint = max(((array.ndim - 1, array.dtype.name) for array in empty), default=None)
            items = items._replace(node=merge_nodes(items.node, Node({}, hint=hint)))
        return _from_items(items, lengths, offsets, valid, location)

    def _dicts(
        self, values: Sequence[Any], dense: Sequence[Any], valid: Mask, location: Location, guide: Feature | None
    ) -> Scanned:
        plain = None if guide is None else layout(guide)
        guides = plain if isinstance(plain, dict) else {}
        row = location.present(valid).row_of(0)
        columns = _columns(values, dense, valid)
        if columns is None:
            return self._ragged(values, valid, row, location, guides)
        _check_keys(columns, values, location)
        fields = {
            str.__str__(name): self.scan(column, location.field(name), guides.get(name))
            for name, column in columns.items()
        }
        node = dict_node(row, {name: field.node for name, field in fields.items()})
        # Parquet and HF cannot hold a struct without fields. Nor does a struct keep each dict's own order of
        # keys, which would show if another chunk made the column Json.
        if not fields or not (self.declared or node.opaque or _in_one_order(dense)):
            return self._json(node, values, location)
        return _from_fields(node, fields, len(values), valid)

    def _ragged(
        self, values: Sequence[Any], valid: Mask, row: int, location: Location, guides: dict[str, Any]
    ) -> Scanned:
        """Scan dicts whose keys differ."""
        groups, for_stats = group_by_key(values), replace(self, stats_only=True)
        _check_keys(groups, values, location)

        def scan_fields(scanner: ValueScanner) -> dict[str, Scanned]:
            return {
                str.__str__(name): scanner.scan(
                    [values[index][name] for index in indices], location.subset(indices).field(name), guides.get(name)
                )
                for name, indices in groups.items()
            }

        if len(groups) > MAX_FIELDS:
            pooled = for_stats.scan([list(value.values()) if value else None for value in values], location, None)
            node = Node({"dict": ValueStats(row)}, ragged=True, opaque=pooled.node.opaque)
        else:
            node = dict_node(row, {name: field.node for name, field in scan_fields(for_stats).items()}, ragged=True)
        if not node.opaque:
            return self._json(node, values, location)
        if has_too_many_keys(node):
            raise no_common_type(node, location.column, location.path)
        # Json cannot hold these, so they are of use only where missing keys may become None.
        fields = {
            name: field._replace(array=arrays.spread(field.array, indices, len(values)))
            for (name, field), indices in zip(scan_fields(self).items(), groups.values(), strict=True)
        }
        return _from_fields(node, fields, len(values), valid)


def _each(convert: Callable[[Any], Any], values: Any, location: Location) -> list[Any]:
    converted = []
    for index, value in enumerate(values):
        try:
            converted.append(convert(value))
        except (ValueError, TypeError, OSError) as error:
            raise location.error(index, str(error)) from error
    return converted


def _from_arrays(values: Sequence[Any], valid: Mask, location: Location) -> Scanned:
    """Store NumPy arrays of numbers that have one dtype and one depth."""
    dtype, ndim = values[0].dtype, values[0].ndim
    sizes = map(len, values) if ndim == 1 else chain.from_iterable(map(attrgetter("shape"), values))
    shapes = np.fromiter(sizes, np.int64, len(values) * ndim).reshape(-1, ndim)
    try:
        # For each array this costs a third of what NumPy's own concatenation does.
        data = np.frombuffer(b"".join(values), dtype)
    except TypeError:  # one of them is not contiguous
        data = np.concatenate(values, axis=None)
    return _from_shapes(shapes, data, valid, location)


def _from_nulls(count: int) -> Scanned:
    return Scanned(EMPTY, pa.nulls(count), value_of(pa.null()))


def _from_shapes(shapes: NDArray[np.int64], data: NDArray[Any], valid: Mask, location: Location) -> Scanned:
    """Store arrays, one for each row of `shapes`, whose numbers lie end to end in `data`."""
    if not shapes.shape[1]:
        return leaves.from_numbers(data, valid, location)
    lengths = shapes[:, 0]
    offsets = arrays.offsets_of(arrays.scatter(lengths, valid))
    if not offsets[-1]:
        items = _from_nulls(0)._replace(node=Node({}, hint=(shapes.shape[1] - 1, data.dtype.name)))
    elif shapes.shape[1] == 1:
        items = leaves.from_numbers(data, None, location.items(offsets))
    else:
        items = _from_shapes(shapes[:, 1:].repeat(lengths, 0), data, None, location.items(offsets))
    return _from_items(items, lengths, offsets, valid, location)


def _from_items(
    items: Scanned, lengths: NDArray[Any], offsets: arrays.Offsets, valid: Mask, location: Location
) -> Scanned:
    """Store lists, given all their items end to end."""
    array = arrays.list_array(offsets, items.array, valid)
    stats = ValueStats(
        location.present(valid).row_of(0), int(np.minimum.reduce(lengths)), int(np.maximum.reduce(lengths))
    )
    form = LargeList(items.form) if pa.types.is_large_list(array.type) else List(items.form)
    return Scanned(list_node(stats, items.node), array, form)


def _from_fields(node: Node, fields: dict[str, Scanned], count: int, valid: Mask) -> Scanned:
    """Store dicts, given each field at full length."""
    array = arrays.struct_array({name: field.array for name, field in fields.items()}, count, valid)
    return Scanned(node, array, {name: field.form for name, field in fields.items()})


def _item_guide(guide: Feature | None) -> Feature | None:
    plain = None if guide is None else layout(guide)
    return plain.feature if isinstance(plain, List | LargeList) else None


def _are_alike(values: Sequence[NDArray[Any]], guide: Feature | None) -> bool:
    """Tell whether arrays are numbers of one dtype and one depth, and not stacks of pictures."""
    dtype, ndim = values[0].dtype, values[0].ndim
    if not ndim or not is_numeric(dtype) or is_file(_item_guide(guide)):
        return False
    return countOf(map(_DTYPE, values), dtype) == countOf(map(_NDIM, values), ndim) == len(values)


def _columns(values: Sequence[Any], dense: Sequence[Any], valid: Mask) -> dict[str, list[Any]] | None:
    """Turn dicts into one list for each key, or return None if their keys differ."""
    names = dense[0]
    if sum(map(len, dense)) != len(names) * len(dense):
        return None
    if valid is not None:
        blank = dict.fromkeys(names)
        values = [blank if value is None else value for value in values]
    try:
        return {name: list(map(itemgetter(name), values)) for name in names}
    except KeyError:
        return None


def _in_one_order(dicts: Sequence[Any]) -> bool:
    return len(dicts[0]) == 1 or list(chain.from_iterable(dicts)) == list(dicts[0]) * len(dicts)


def _check_keys(names: dict[Any, Any], values: Sequence[Any], location: Location) -> None:
    for name in names:
        if not isinstance(name, str):
            problem = f"the dict key {name!r} is not a str, so it would not be read back as it is. Use str(key)"
        elif not name.isascii() and name.encode(errors="replace").decode() != name:
            problem = f"the dict key {name!r} holds a lone surrogate"
        else:
            continue
        raise location.error(next(index for index, value in enumerate(values) if value and name in value), problem)


def _too_deep(index: int, location: Location) -> SchemaError:
    whole = Location(location.column, location.row_of)
    return whole.error(index, f"the value is nested over {MAX_DEPTH} deep, or contains itself")


def _refuse_any(values: Sequence[Any], location: Location) -> None:
    for index, value in enumerate(values):
        if value is not None:
            raise _too_deep(index, location)


def _refuse_cycles(lists: Sequence[Any], location: Location) -> None:
    """A list that contains itself twice doubles at each level, and would fill the memory long before the limit."""
    counts = Counter(map(id, lists))
    if len(counts) < len(lists):
        for index, value in enumerate(lists):
            if counts.pop(id(value), 0) > 1 and _contains_itself(value):
                raise _too_deep(index, location)


def _contains_itself(value: Any) -> bool:
    try:
        json.dumps(value, default=lambda _: None, skipkeys=True)
    except (ValueError, RecursionError):
        return True
    return False
