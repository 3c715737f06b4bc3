"""Python values into Arrow, one chunk of one column at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.arrow import arrays
from parmap.table.arrow.location import Location
from parmap.table.codecs.media import with_local_bytes
from parmap.table.codecs.media_encoding import file_array
from parmap.table.codecs.plain import is_instance, plain_value
from parmap.table.convert.casting import Caster, cast_array
from parmap.table.convert.rules import can_undo, fits, token_feature
from parmap.table.convert.scan import MAX_DEPTH, ValueScanner
from parmap.table.convert.survey import survey
from parmap.table.convert.type_stats import EMPTY, MAX_FIELDS, TypeStats, merge_nodes
from parmap.table.convert.unify import TypedArray, conform, resolve
from parmap.table.features import (
    Feature,
    LargeList,
    List,
    arrow_type,
    as_feature,
    contains,
    feature_from_arrow,
    is_file,
    storage_key,
)

_EMBED_ROWS = 64
_SCANNER, _EXACT = ValueScanner(), Caster(exact=True)


def infer(
    values: Any,
    *,
    column: str,
    row_of: Callable[[int], int] = int,
    previous: Feature | None = None,
    token_widths: bool = True,
) -> TypedArray:
    """Store values without loss, before the column's feature is known.

    `values` is a list, a tuple, a NumPy array, a tensor, a pandas Series or an Arrow array. `row_of(i)` is the row
    that messages name for value i. `previous` and `token_widths` are what `resolve` will get.
    """
    values = _as_column(values, column)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        feature = _feature_of(values, column)
        # Arrow's type alone does not show that a struct is an image or a sound.
        if previous is not None and contains(previous, is_file) and storage_key(previous) == storage_key(feature):
            feature = previous
        return stored(values, feature, column=column, row_of=row_of)
    location = Location(column, row_of)
    node, array, form = _SCANNER.scan(values, location, previous)
    if array.get_total_buffer_size() > arrays.MAX_OFFSET:  # Json has no large form, so it needs more chunks
        array = _EXACT.cast_column(array, form, form, location)
    likely = token_feature(column, node) if previous is None and token_widths else previous
    # Another chunk may yet rule the likely feature out, and an int stored as a float could not become an int again.
    if (
        likely is not None
        and storage_key(likely) != storage_key(form)
        and can_undo(form, likely)
        and fits(node, likely)
    ):
        array, form = _EXACT.cast_column(array, form, likely, location), likely
    return TypedArray(array, TypeStats(node, (form,), inferred=True))


def stored(
    array: pa.Array | pa.ChunkedArray, feature: Feature, *, column: str = "", row_of: Callable[[int], int] = int
) -> TypedArray:
    """Make a typed array of values that have a feature already. Extension types and dictionaries are accepted."""
    array = cast_array(array, feature, feature, column=column, row_of=row_of)
    nodes, start = [], 0
    for chunk in arrays.chunks_of(array):
        nodes.append(survey(chunk, feature, Location(column, row_of).subset(range(start, start + len(chunk)))))
        start += len(chunk)
    return TypedArray(array, TypeStats(reduce(merge_nodes, nodes, EMPTY), (feature,), (feature,)))


def encode(
    values: Any, feature: Feature, *, column: str, row_of: Callable[[int], int] = int
) -> pa.Array | pa.ChunkedArray:
    """Store values as the feature that the user declared. A value that would lose something is a `SchemaError`."""
    values = _as_column(values, column)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return cast_array(values, _feature_of(values, column), feature, column=column, row_of=row_of)
    location = Location(column, row_of)
    _, array, form = ValueScanner(declared=True).scan(values, location, feature)
    return Caster().cast_column(array, form, feature, location)


def cast_typed(
    typed: TypedArray, feature: Feature, *, column: str, row_of: Callable[[int], int] = int
) -> pa.Array | pa.ChunkedArray:
    """Store a typed array as the feature that the user declared, as `encode` would have stored its values."""
    caster = Caster(own_json=not typed.stats.inferred)
    return caster.cast_column(typed.array, typed.stats.forms[0], feature, Location(column, row_of))


def encode_column(
    values: Any,
    *,
    column: str,
    feature: Feature | None = None,
    on_mixed_types: str | None = "use_json",
    token_widths: bool = True,
) -> tuple[pa.ChunkedArray, Feature]:
    """Store a whole column, and return it with its feature."""
    if feature is None:
        typed = infer(values, column=column, token_widths=token_widths)
        feature = resolve(typed.stats, column=column, on_mixed_types=on_mixed_types, token_widths=token_widths)
        array = conform(typed, feature)
    else:
        feature = as_feature(feature)
        array = encode(values, feature, column=column)
    return pa.chunked_array(arrays.chunks_of(array), arrow_type(feature)), feature


def columns_of_rows(rows: Iterable[Any], first: int = 0, seen: set[str] | None = None) -> dict[str, list[Any]]:
    """Turn rows into columns. A key that only some rows have is None in the others.

    If the rows come in chunks, `first` is the number of this chunk's first, and `seen` gathers the keys of all chunks.
    """
    rows = list(rows)
    names: dict[str, Any] = {}
    for index, row in enumerate(rows, first):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise TypeError(f"Each row must be a dict, but row {index:,} is {type(row).__name__}: {row!r:.80}")
        names.update(row)
    check_row_keys(rows, names, set() if seen is None else seen)
    return {name: [row.get(name) for row in rows] for name in names}


def check_row_keys(rows: Sequence[Sized], names: Iterable[str], seen: set[str]) -> None:
    """Add the keys of some rows to `seen`, and refuse rows that would make a vast and nearly empty table."""
    seen.update(names)
    if len(seen) > MAX_FIELDS and sum(map(len, rows)) * 100 < len(seen) * len(rows):
        raise SchemaError(
            f"The rows have over {MAX_FIELDS:,} different keys, and fill under 1% of the columns that those would be. "
            'Put such keys into one column, as in {"values": row}, which on_mixed_types="use_json" stores as Json.'
        )


def check_frame_keys(frame: Any) -> None:
    """Refuse a pandas column of dicts, at any depth, of which Arrow would make a vast and nearly empty struct."""
    for name, column in frame.items():
        # Up to 100 rows always fill 1%.
        level = column.tolist() if column.dtype == object and len(column) > 100 else []
        for _ in range(MAX_DEPTH):
            if not any(issubclass(cls, dict | list) for cls in set(map(type, level))):
                break
            dicts = [value for value in level if isinstance(value, dict)]
            count = len(set().union(*dicts))
            if count > MAX_FIELDS and sum(map(len, dicts)) * 100 < count * len(column):
                raise SchemaError(
                    f"Column {name!r} holds dicts with over {MAX_FIELDS:,} different keys, too many for a struct. "
                    'Use df.to_dict("list") in place of the frame, and on_mixed_types="use_json" to store them as Json.'
                )
            # Arrow refuses lists of mixed types, so one that starts with a flat value holds no dict.
            lists = (it for it in level if type(it) is list and it and isinstance(it[0], dict | list | None))
            level = [*chain.from_iterable(map(dict.values, dicts)), *chain.from_iterable(lists)]


def encode_values(values: Iterable[Any], feature: Feature, column: str) -> list[Any]:
    return list(encode(values, feature, column=column).to_pylist())


def embed_media(array: pa.Array | pa.ChunkedArray, feature: Feature) -> pa.Array | pa.ChunkedArray:
    """Put the bytes of each local file into a column and keep only its name, as HF does when it saves. URLs stay."""
    if not contains(feature, is_file):
        return array
    parts = []
    for chunk in arrays.chunks_of(array):
        for start in range(0, len(chunk), _EMBED_ROWS):
            embedded, form = _embed(chunk.slice(start, _EMBED_ROWS), feature)
            parts += arrays.chunks_of(_EXACT.cast_column(embedded, form, feature, Location("", int)))
    return pa.chunked_array(parts, arrow_type(feature))


def _embed(array: pa.Array, feature: Feature) -> tuple[pa.Array, Feature]:
    if not contains(feature, is_file):
        return array, feature
    valid = arrays.validity(array)
    if isinstance(feature, List | LargeList):
        offsets, items = arrays.list_parts(array)
        items, form = _embed(items, feature.feature)
        return arrays.list_array(offsets, items, valid, large=True), LargeList(form)
    if isinstance(feature, dict):
        fields = {name: _embed(part, feature[name]) for name, part in arrays.struct_parts(array).items()}
        struct = arrays.struct_array({name: part for name, (part, _) in fields.items()}, len(array), valid)
        return struct, {name: form for name, (_, form) in fields.items()}
    return file_array(with_local_bytes(array.to_pylist()))


def _feature_of(array: pa.Array | pa.ChunkedArray, column: str) -> Feature:
    try:
        return feature_from_arrow(array.type)
    except SchemaError as error:
        raise SchemaError(f"Column {column!r}: {error}") from None


def _as_column(values: Any, column: str) -> Any:
    if type(values) in (list, tuple) or isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_instance(values, "polars", "Series"):
        return values.to_arrow()
    if not isinstance(values, str | bytes | bytearray | Mapping | set | frozenset):
        # A lazy column of a dataset offers __array__ too, which would force ragged or mixed values into one dtype.
        arraylike = hasattr(values, "shape") or not isinstance(values, Iterable)
        plain = plain_value(values) if arraylike else list(values)
        if isinstance(plain, list | np.ndarray):
            return plain
    raise SchemaError(
        f"Column {column!r} must be a list or an array with one value for each row, and is of type "
        f"{type(values).__name__}."
    )
