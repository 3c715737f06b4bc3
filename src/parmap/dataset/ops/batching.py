"""`Dataset.batch`: a row for each run of rows, with a list in each column."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from parmap.dataset.ops.rewriting import Storing, assembled
from parmap.table.arrow.arrays import arrow_to_numpy, numpy_to_arrow
from parmap.table.features import Features, List, arrow_type
from parmap.table.table import Table

_PART_ROWS = 1 << 15
_CHUNK_BYTES = 1 << 24


def check_batch_size(batch_size: object) -> None:
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}.")


def batched(table: Table, size: int | None, keys: Sequence[str], drop_last: bool, storing: Storing) -> Table:
    """Group each run of rows that agree in the columns `keys`, or else each `size` rows."""
    if size is None and not keys:
        raise ValueError("batch() needs `batch_size` or `by_column`.")
    if keys:
        edges = _changes(table, keys)
    else:
        check_batch_size(size)
        edges = np.arange(0, len(table) + 1, size, dtype=np.int64)
        if edges[-1] < len(table) and not drop_last:
            edges = np.append(edges, len(table))
    count = len(edges) - 1
    step = max(1, count * _PART_ROWS // max(len(table), 1))
    parts = [range(start, min(start + step, count)) for start in range(0, count, step)]
    features = Features({name: List(feature) for name, feature in table.features.items()})
    read = partial(_lists, table, edges, features)
    return assembled(table, parts, read, features, "batch", storing, detail=(size, list(keys), drop_last))


def _changes(table: Table, keys: Sequence[str]) -> NDArray[np.int64]:
    """Return where each run starts, and the end of the last."""
    starts = np.zeros(len(table) + 1, dtype=bool)
    starts[[0, -1]] = True
    for name in keys if len(table) > 1 else ():
        column = table.read(name)
        try:
            codes = pc.index_in(column, value_set=column.unique(), skip_nulls=False)
        except pa.ArrowNotImplementedError:
            raise TypeError(f"by_column needs single values, but {name!r} is {table.features[name]}.") from None
        starts[1:-1] |= np.diff(arrow_to_numpy(codes.combine_chunks())) != 0
    return np.flatnonzero(starts)


def _lists(table: Table, edges: NDArray[np.int64], features: Features, part: range) -> Iterator[Sequence[Any]]:
    start, count = part.start, 1
    while start < part.stop:
        count = min(count, part.stop - start)
        bounds = edges[start : start + count + 1]
        rows = table.to_arrow(range(int(bounds[0]), int(bounds[-1])))
        offsets = numpy_to_arrow((bounds - bounds[0]).astype(np.int32))
        yield [
            pa.ListArray.from_arrays(offsets, pa.concat_arrays(column.chunks), arrow_type(feature))
            for column, feature in zip(rows.columns, features.values(), strict=True)
        ]
        start += count
        count = max(1, min(count * 16, count * _CHUNK_BYTES // max(rows.nbytes, 1)))
