"""From the type stats of a column's chunks to its feature, and from each chunk to that feature's storage."""

import copy
from typing import Any, NamedTuple

import pyarrow as pa

from parmap.alerts import warn
from parmap.errors import SchemaError
from parmap.table.arrow.location import Location
from parmap.table.convert.casting import Caster
from parmap.table.convert.rules import FeatureChooser, fits, token_feature
from parmap.table.convert.type_stats import TypeStats
from parmap.table.convert.value_types import type_of_feature
from parmap.table.features import Feature, LargeList, List, Value, arrow_type, storage_key
from parmap.table.features.dtypes import dtype_name

_NULL = Value("null")


class TypedArray(NamedTuple):
    """One chunk of one column. The array means what its own stats say, so the two stay together."""

    array: pa.Array | pa.ChunkedArray
    stats: TypeStats


def resolve(
    stats: TypeStats,
    *,
    column: str,
    previous: Feature | None = None,
    on_mixed_types: str | None = "use_json",
    token_widths: bool = True,
) -> Feature:
    """Choose the feature for all rows of a column. Warns of mixed types, or raises `SchemaError`.

    `previous` is the feature of the column that is overwritten. `token_widths` gives a tokenizer's columns HF's
    narrow types, which HF does for Python values but not for files.
    """
    if on_mixed_types not in ("use_json", None):
        raise ValueError(f'on_mixed_types must be "use_json" or None, and is {on_mixed_types!r}.')
    if not stats.inferred and len(stats.declared) == 1 and (previous is None or previous == stats.declared[0]):
        return copy.deepcopy(stats.declared[0])
    # Rows that kept their value count as the Python values that they would have been in a chunk with changed rows.
    declared = [feature for feature in stats.declared if feature != previous]
    if previous is not None:
        if keeps_feature(stats, previous):
            return copy.deepcopy(previous)
    elif token_widths and not declared and (narrow := token_feature(column, stats.node)) is not None:
        return narrow
    chooser = FeatureChooser(column, use_json=on_mixed_types is not None)
    feature = chooser.choose(stats.node, declared)
    for message in chooser.warnings:
        warn(message)
    return copy.deepcopy(feature)


def keeps_feature(stats: TypeStats, previous: Feature) -> bool:
    """Tell whether an overwritten column keeps its feature, whatever the rows that were left alone hold."""
    # Rows that come as Arrow bring a type of their own, which is the function's choice.
    types = (arrow_type(previous), pa.null())
    return all(arrow_type(feature) in types for feature in stats.declared) and fits(stats.node, previous)


def conforms(stats: TypeStats, feature: Feature) -> bool:
    """Tell whether the arrays with these stats are already in the storage form of a feature."""
    return stats.form_keys == (storage_key(feature),)


def conform(typed: TypedArray, feature: Feature) -> pa.Array | pa.ChunkedArray:
    """Store a typed array as the feature that `resolve` chose for its column."""
    if conforms(typed.stats, feature):
        return typed.array
    if len(typed.stats.forms) > 1:
        raise ValueError("conform needs the array's own stats, not those of several that are stored differently")
    form = typed.stats.forms[0] if typed.stats.forms else feature
    return Caster(exact=True).cast_column(typed.array, form, feature, Location("", int))


def common_feature(one: Any, other: Any, path: str = "", *, fills: bool = True) -> Any:
    """Return the feature that holds the values of two features as they are, or raise `SchemaError`.

    The two may differ in what is null or missing, and in layout, such as the width of offsets. That depends on where a
    column came from (pandas, polars, a file), and not on what it holds. Given two `Features`, it returns a dict.
    Without `fills`, dicts must have the same keys, since nobody will add the missing ones to the values.
    """
    if isinstance(one, dict) and isinstance(other, dict) and (fills or one.keys() == other.keys()):
        prefix = f"{path}." if path else ""
        return {
            name: common_feature(one.get(name, _NULL), other.get(name, _NULL), prefix + name, fills=fills)
            for name in {**one, **other}
        }
    if one == other or other == _NULL:
        return one
    if one == _NULL:
        return other
    if isinstance(one, List | LargeList) and isinstance(other, List | LargeList):
        lengths = {getattr(one, "length", -1), getattr(other, "length", -1)}
        # Two fixed lengths are more likely a mistake, such as embeddings from two models.
        if len(lengths) == 1 or -1 in lengths:
            item = common_feature(one.feature, other.feature, f"{path}[]", fills=fills)
            is_large = isinstance(one, LargeList) or isinstance(other, LargeList)
            return LargeList(item, one.id) if is_large else List(item, min(lengths), one.id)
    if isinstance(one, Value) and isinstance(other, Value) and (dtype := _common_dtype(one, other)):
        return Value(dtype, one.id)
    raise SchemaError(
        f"The features can't be aligned: {path!r} is {one} in one dataset and {other} in another. "
        "Give them one type with cast_column()."
    )


def _common_dtype(one: Value, other: Value) -> str | None:
    types, value_type = (one.pa_type, other.pa_type), type_of_feature(one)
    if types[0] == types[1]:
        return one.dtype
    if value_type != type_of_feature(other) or all(type(it) is pa.FixedSizeBinaryType for it in types):
        return None
    if value_type in ("str", "bytes"):
        name = "string" if value_type == "str" else "binary"
        return f"large_{name}" if any("large" in it.dtype or "view" in it.dtype for it in (one, other)) else name
    if value_type == "Decimal" and types[0].scale == types[1].scale:
        return dtype_name(max(types, key=lambda it: (it.precision, it.bit_width)))
    return "date64" if value_type == "date" else None
