"""Reading rows: one, a batch, or all of them in turn."""

import operator
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.dataset.access.cells import CellReader
from parmap.table.codecs.media import decode_media, has_media
from parmap.table.convert.decode import each_row, to_python
from parmap.table.features import Feature
from parmap.table.formatting import Format
from parmap.table.storage.stores import Rows
from parmap.table.table import Table

_FIRST_RUN = 16
_LONGEST_RUN = 8192
_RUN_BYTES = 1 << 23
_DECODED_ROWS = 256
_FEW_SCATTERED = 512


def position(key: int, size: int) -> int:
    """Return the row that an index means, counting from the end if it is negative."""
    if not -size <= key < size:
        raise IndexError(f"Invalid key: {key} is out of bounds for size {size}")
    return key + size if key < 0 else key


def positions(key: Any, size: int) -> Rows:
    """Return the rows that a slice, or any collection of indices, means. A range in the result has step 1."""
    if isinstance(key, slice):
        key = range(*key.indices(size))
    if isinstance(key, range):
        if not key:
            return range(0)
        if key.step == 1 and key.start >= 0:
            position(key[-1], size)
            return key
        key = np.arange(key.start, key.stop, key.step)
    rows = _integers(key)
    if not len(rows):
        return range(0)
    position(int(rows.max()), size)
    lowest = int(rows.min())
    position(lowest, size)
    rows = rows.astype(np.int64)
    if lowest < 0:
        rows[rows < 0] += size
    return rows


def as_index(key: Any) -> int | None:
    """Return `key` as an int if it stands for one row, as NumPy's and torch's scalars do."""
    if isinstance(key, bool | np.bool_):
        raise TypeError("dataset index must be int, str, slice or collection of int, not bool")
    if getattr(key, "ndim", 0) == 0 and hasattr(key, "__index__"):
        return operator.index(key)
    return None


def _integers(key: Any) -> NDArray[Any]:
    if isinstance(key, str | bytes) or not isinstance(key, Iterable):
        raise TypeError(
            f"Wrong key type: {key!r} of type {type(key)}. Expected one of int, slice, range, str or Iterable."
        )
    rows = np.asarray(key if hasattr(key, "__array__") or isinstance(key, list) else list(key))
    if rows.dtype == object and rows.ndim == 1 and all(isinstance(row, int | np.integer) for row in rows):
        return rows
    if rows.dtype.kind == "b" and rows.size:
        raise TypeError("Row indices must be integers, not bools. For a mask, pass numpy.flatnonzero(mask).")
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(f"Row indices must be a flat collection of integers, but got {key!r:.100}")
    return rows


class RowReader(Protocol):
    """Reads a dataset's rows in one format."""

    format: Format
    size: int

    def row(self, row: int) -> Any: ...

    def batch(self, rows: Rows) -> Any: ...

    def rows(self) -> Iterator[Any]: ...

    def cells(self, name: str) -> Iterator[Any]: ...


class TableRowReader:
    """Reads a table. Only the columns that the format shows are touched."""

    def __init__(self, table: Table, format: Format) -> None:
        self.table = table
        self.format = format
        self.size = table.num_rows
        self._features = table.features
        self._names = format.visible(table.column_names)
        self._cells = CellReader(table, self._names)
        self._media = {name: self._features[name] for name in self._names if has_media(self._features[name])}

    def row(self, row: int) -> Any:
        if self.format.type is not None:
            return self.format.row(self._arrow(range(row, row + 1)), self._features)
        values = self._cells.row(row)
        return _with_media(values, self._media) if self._media else values

    def batch(self, rows: Rows) -> Any:
        """Return some rows as a dict of columns, or as the format's table."""
        if isinstance(rows, range) or len(rows) > _FEW_SCATTERED or self.format.type not in (None, "custom"):
            return self.format.batch(self._arrow(rows), self._features)
        # A data loader's batch has a row or two in each chunk, and gathering those costs more than reading them.
        found = list(map(self._cells.row, rows.tolist()))
        batch = {name: [values[name] for values in found] for name in self._names}
        batch.update({name: decode_media(batch[name], feature) for name, feature in self._media.items()})
        return self.format.values(batch, self._features)

    def plain_rows(self, keys: Any) -> list[dict[str, Any]]:
        """Return the rows at some indices, where the format is plain."""
        size = self.size
        if type(keys) is list and len(keys) <= _FEW_SCATTERED and all(type(key) is int for key in keys):
            found = [self._cells.row(key if 0 <= key < size else position(key, size)) for key in keys]
        elif isinstance(rows := positions(keys, size), range) or len(rows) > _FEW_SCATTERED:
            found = list(self._plain_rows(len(rows), self._arrow(rows)))
        else:
            found = list(map(self._cells.row, rows.tolist()))
        for name, feature in self._media.items():
            for row, value in zip(found, decode_media([row[name] for row in found], feature), strict=True):
                row[name] = value
        return found

    def rows(self) -> Iterator[Any]:
        """Yield each row. Arrow is read a run at a time, but no media or transform is ahead of the row asked for."""
        if self.format.type is not None:
            return (
                self.format.row(run.slice(index, 1), self._features)
                for count, run in self._runs()
                for index in range(count)
            )
        rows = chain.from_iterable(self._plain_rows(count, run) for count, run in self._runs())
        return (_with_media(row, self._media) for row in rows) if self._media else rows

    def cells(self, name: str) -> Iterator[Any]:
        """Yield the values of the only column that this reader shows."""
        feature = self._features[name]
        if self.format.type is not None or has_media(feature):
            return (row[name] for row in self.rows())
        return chain.from_iterable(to_python(run.column(0), feature) for _, run in self._runs())

    def _plain_rows(self, count: int, run: pa.Table) -> Iterator[dict[str, Any]]:
        columns = {name: to_python(run.column(name), self._features[name]) for name in self._names}
        return each_row(columns) if columns else ({} for _ in range(count))

    def _runs(self) -> Iterator[tuple[int, pa.Table]]:
        # Runs start short, since many loops stop after a row or two, and stay short where rows are large.
        start, count = 0, _FIRST_RUN
        while start < self.table.num_rows:
            count = min(count, self.table.num_rows - start)
            run = self._arrow(range(start, start + count))
            # Rows are gathered in long runs but decoded in short ones, which stay in the processor's cache.
            for first in range(0, count, _DECODED_ROWS):
                yield min(_DECODED_ROWS, count - first), run.slice(first, _DECODED_ROWS)
            start += count
            count = max(1, min(count * 4, _LONGEST_RUN, count * _RUN_BYTES // max(run.nbytes, 1)))

    def _arrow(self, rows: Rows) -> pa.Table:
        return self.table.to_arrow(rows, self._names)


def _with_media(row: dict[str, Any], media: dict[str, Feature]) -> dict[str, Any]:
    for name, feature in media.items():
        row[name] = decode_media([row[name]], feature)[0]
    return row
