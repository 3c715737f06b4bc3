"""Single rows as Python values, for `ds[i]` and a data loader's small batches."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from parmap.table.decode import to_python
from parmap.table.features import ClassLabel, Feature, Json, Value, contains
from parmap.table.orders import take_apart
from parmap.table.stores import Positions
from parmap.table.table import Table

ReadCell: TypeAlias = Callable[[pa.Array, int], Any]

# Listing every chunk pays only for a dataset that is read again and again.
_READS_BEFORE_INDEXING = 64


@dataclass
class _Group:
    """Neighbouring columns that have one row order and are cut into chunks at the same rows."""

    order: Positions | None
    starts: list[int]
    columns: list[tuple[str, list[pa.Array], ReadCell]]


class CellReader:
    """Reads some columns of one row at a time. Media stay as they are stored."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self._columns = [(name, table.stores[name], _how_to_read(table.features[name])) for name in names]
        self._reads = 0
        self._groups: list[_Group] | None = None

    def row(self, row: int) -> dict[str, Any]:
        if self._groups is None:
            self._reads += 1
            if self._reads <= _READS_BEFORE_INDEXING:
                return {name: read(*store.locate(row)) for name, store, read in self._columns}
            self._groups = self._index()
        values = {}
        for group in self._groups:
            stored = row if group.order is None else group.order.item(row)
            chunk = bisect_right(group.starts, stored) - 1
            index = stored - group.starts[chunk]
            for name, chunks, read in group.columns:
                values[name] = read(chunks[chunk], index)
        return values

    def _index(self) -> list[_Group]:
        groups: list[_Group] = []
        for name, store, read in self._columns:
            inner, order = take_apart(store)
            chunks = inner.read(range(inner.length))
            starts = [0, *accumulate(map(len, chunks))]
            if not groups or groups[-1].starts != starts or not _same_order(groups[-1].order, order):
                groups.append(_Group(order, starts, []))
            groups[-1].columns.append((name, chunks, read))
        return groups


def _same_order(one: Positions | None, other: Positions | None) -> bool:
    return one is other or (one is not None and other is not None and np.array_equal(one, other))


def _how_to_read(feature: Feature) -> ReadCell:
    """Decide once, and not for each value, whether Arrow's own conversion will do."""
    if contains(feature, lambda part: isinstance(part, Json) or (isinstance(part, Value) and "tz=" in part.dtype)):
        return lambda array, index: to_python(array.slice(index, 1), feature)[0]
    if isinstance(feature, Value | ClassLabel):
        return lambda array, index: array[index].as_py()
    return lambda array, index: array.slice(index, 1).to_pylist()[0]
