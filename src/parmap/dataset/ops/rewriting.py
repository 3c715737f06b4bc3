"""The loop under the operations that store columns anew: in memory for rows that are in memory, else in the cache."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

from parmap import config
from parmap.table.arrow.arrays import chunks_of
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Features, arrow_type
from parmap.table.output import declared_array
from parmap.table.storage.stores import InMemory, digest_of
from parmap.table.table import Table

Convert: TypeAlias = Callable[[pa.Table, int], Sequence[Any]]
"""Takes some rows and the position of the first, and gives an array for each new column."""

_PART_ROWS = 1 << 15


@dataclass(frozen=True)
class Storing:
    """HF's keywords on how a result is made and kept."""

    num_proc: int | None = None
    keep_in_memory: bool = False
    load_from_cache_file: bool | None = None


def rewritten(table: Table, convert: Convert, features: Features, name: str, storing: Storing) -> Table:
    """Convert all rows, a few at a time. `name` and `features` must determine what `convert` does."""
    parts = [range(start, min(start + _PART_ROWS, len(table))) for start in range(0, len(table), _PART_ROWS)]
    return assembled(table, parts, partial(_converted, table, convert), features, name, storing)


def assembled(
    table: Table,
    parts: Sequence[range],
    read: Callable[[range], Iterator[Sequence[Any]]],
    features: Features,
    name: str,
    storing: Storing,
    detail: object = None,
) -> Table:
    """Store what `read` gives for each part of `table`: again and again, an array for each of `features`."""
    if not table.files or not parts:
        chunks: list[list[pa.Array]] = [[] for _ in features]
        for arrays in (arrays for part in parts for arrays in read(part)):
            for column, array in zip(chunks, arrays, strict=True):
                column += chunks_of(array)
        stores = {
            column: InMemory(pa.chunked_array(arrays, arrow_type(feature)), arrow_type(feature))
            for (column, feature), arrays in zip(features.items(), chunks, strict=True)
        }
        return Table(stores, features)

    from parmap.dataset.compute.building import build_table
    from parmap.execution import RunOptions

    wanted = config.is_caching_enabled() or storing.load_from_cache_file
    key = None
    if wanted and not table.is_temporary and not storing.keep_in_memory:
        key = digest_of([name, detail, table.fingerprint, json.dumps(features.to_dict())])
    result = build_table(
        parts,
        partial(_typed_arrays, read, features),
        key=key,
        name=name,
        features=features,
        options=RunOptions(num_proc=storing.num_proc),
        reuse=storing.load_from_cache_file is not False,
        lineage=table.lineage,
    )
    return result.in_memory() if storing.keep_in_memory else result


def flattened_rows(table: Table, storing: Storing) -> Table:
    """Store the rows in the order in which they are shown."""
    if not table.column_names:
        return table
    return rewritten(table, _unchanged, table.features, "flatten_indices", storing)


def _unchanged(rows: pa.Table, start: int) -> Sequence[Any]:
    return list(rows.columns)


def _converted(table: Table, convert: Convert, part: range) -> Iterator[Sequence[Any]]:
    start = part.start
    for rows in table.select(part).batches():
        yield convert(rows, start)
        start += rows.num_rows


def _typed_arrays(
    read: Callable[[range], Iterator[Sequence[Any]]], features: Features, part: range
) -> Iterator[dict[str, TypedArray]]:
    for arrays in read(part):
        yield {
            name: declared_array(array, feature)
            for (name, feature), array in zip(features.items(), arrays, strict=True)
        }
