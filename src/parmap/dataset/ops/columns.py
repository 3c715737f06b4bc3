"""Checks on column names, and the operations that look inside columns: `unique` and `flatten`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.dataset.ops.rewriting import Storing, rewritten
from parmap.errors import SchemaError
from parmap.table.convert.decode import to_python
from parmap.table.features import Feature, Features, fields_of
from parmap.table.table import Table, without_order


def existing(names: str | Iterable[str], columns: list[str]) -> list[str]:
    """Return one name or several as a list, having checked that they are all among `columns`."""
    names = [names] if isinstance(names, str) else list(names)
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"Column name {missing} not in the dataset. Current columns in the dataset: {columns}")
    return names


def check_distinct(names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SchemaError(f"A dataset can't have two columns of one name, but {twice} would be duplicated.")


def check_renaming(mapping: Mapping[str, str], columns: list[str]) -> None:
    existing(mapping, columns)
    for old, new in mapping.items():
        if not new or not isinstance(new, str):
            raise ValueError(f"The new name for column {old!r} is empty or not a string: {new!r}.")
    check_distinct(mapping.get(name, name) for name in columns)


def unique_values(table: Table, name: str) -> list[Any]:
    """Return a column's distinct values as they first appear. Like HF, look past a mere shuffle or sort."""
    unordered = without_order(table)
    if unordered is not None and unordered[1] is not None and len(unordered[0]) == len(table):
        table = unordered[0] if np.bincount(unordered[1]).max() == 1 else table
    feature = table.features[name]
    try:
        parts = [batch.column(0).unique() for batch in table.batches(columns=[name])]
        return to_python(pa.chunked_array(parts).unique(), feature) if parts else []
    except pa.ArrowNotImplementedError:
        raise TypeError(f"unique() needs a column of single values, but {name!r} is {feature}.") from None


def flattened(table: Table, max_depth: int) -> Table:
    """Replace each column of dicts by a column for each field, named `column.field`."""
    leaves = [leaf for name, feature in table.features.items() for leaf in _leaves((name,), feature, max_depth - 1)]
    check_distinct(".".join(path) for path, _ in leaves)
    paths = [path for path, _ in leaves if len(path) > 1]
    if paths:
        features = Features({".".join(path): feature for path, feature in leaves if len(path) > 1})
        source = table.project(dict.fromkeys(path[0] for path in paths))
        table = table.with_columns(rewritten(source, partial(_fields, paths), features, "flatten", Storing()))
    return table.project(".".join(path) for path, _ in leaves)


def _leaves(path: tuple[str, ...], feature: Feature, depth: int) -> Iterator[tuple[tuple[str, ...], Feature]]:
    if depth > 0 and (fields := fields_of(feature)) is not None:
        for name, inner in fields.items():
            yield from _leaves((*path, name), inner, depth - 1)
    else:
        yield path, feature


def _fields(paths: list[tuple[str, ...]], rows: pa.Table, start: int) -> Sequence[Any]:
    arrays = []
    for name, *fields in paths:
        array = rows.column(name)
        for field in fields:
            # Unlike `field`, `flatten` makes a value null where its dict is.
            array = array.flatten()[array.type.get_field_index(field)]
        arrays.append(array)
    return arrays
