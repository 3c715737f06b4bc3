"""Single rows as Python values, for `ds[i]` and a data loader's small batches."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.dataset.access.getters import Getter, getter
from parmap.table.convert.decode import needs_care, to_python
from parmap.table.features import Feature, contains
from parmap.table.storage.picking import take_apart
from parmap.table.storage.stores import Positions
from parmap.table.table import Table

# Listing every chunk, and viewing a chunk's buffers, pay only for what is read again and again.
_READS_BEFORE_INDEXING = 64
_READS_BEFORE_VIEWING = 2
# The views of one column of one chunk take a kilobyte or two.
_MOST_VIEWS = 1 << 15


@dataclass
class _Column:
    name: str
    feature: Feature
    is_plain: bool
    """Whether Arrow's own conversion will do."""

    def read(self, array: pa.Array, index: int) -> Any:
        cell = array.slice(index, 1)
        return (cell.to_pylist() if self.is_plain else to_python(cell, self.feature))[0]

    def getter(self, array: pa.Array) -> Getter:
        return getter(array) if self.is_plain else partial(self.read, array)


@dataclass
class _Group:
    """Neighbouring columns that have one row order and are cut into chunks at the same rows."""

    order: Positions | None
    starts: list[int]
    columns: list[tuple[_Column, list[pa.Array]]] = field(default_factory=list)
    reads: dict[int, int] = field(default_factory=dict)
    getters: dict[int, list[tuple[str, Getter]]] = field(default_factory=dict)


class CellReader:
    """Reads some columns of one row at a time. Media stay as they are stored."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self._stores = [(_describe(name, table.features[name]), table.stores[name]) for name in names]
        self._reads = self._views = 0
        self._groups: list[_Group] | None = None

    def row(self, row: int) -> dict[str, Any]:
        if self._groups is None:
            self._reads += 1
            if self._reads <= _READS_BEFORE_INDEXING:
                return {column.name: column.read(*store.locate(row)) for column, store in self._stores}
            self._groups = self._index()
        values = {}
        for group in self._groups:
            stored = row if group.order is None else group.order.item(row)
            chunk = bisect_right(group.starts, stored) - 1
            index = stored - group.starts[chunk]
            for name, get in group.getters.get(chunk) or self._getters(group, chunk):
                values[name] = get(index)
        return values

    def _getters(self, group: _Group, chunk: int) -> list[tuple[str, Getter]]:
        reads = group.reads[chunk] = group.reads.get(chunk, 0) + 1
        if reads <= _READS_BEFORE_VIEWING or self._views >= _MOST_VIEWS:
            return [(column.name, partial(column.read, chunks[chunk])) for column, chunks in group.columns]
        self._views += len(group.columns)
        group.getters[chunk] = [(column.name, column.getter(chunks[chunk])) for column, chunks in group.columns]
        return group.getters[chunk]

    def _index(self) -> list[_Group]:
        groups: list[_Group] = []
        for column, store in self._stores:
            inner, order = take_apart(store)
            chunks = inner.read(range(inner.length))
            starts = [0, *accumulate(map(len, chunks))]
            if not groups or groups[-1].starts != starts or not _same_order(groups[-1].order, order):
                groups.append(_Group(order, starts))
            groups[-1].columns.append((column, chunks))
        return groups


def _same_order(one: Positions | None, other: Positions | None) -> bool:
    return one is other or (one is not None and other is not None and np.array_equal(one, other))


def _describe(name: str, feature: Feature) -> _Column:
    return _Column(name, feature, not contains(feature, needs_care))
