"""Gathers rows from many arrays by copying their bytes. That works for text, numbers and lists of numbers.

Arrow would need a take from each array, and another to put the results in order.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from parmap.table.arrow.arrays import MAX_OFFSET, lengths_of, numpy_dtype, offsets_of, raw_values

RowBuffers: TypeAlias = tuple[Sequence[int], memoryview]
"""Where each row starts among the items, and the items."""

_OFFSETS: dict[int, Any] = {
    **dict.fromkeys((pa.string().id, pa.list_(pa.null()).id), np.int32),
    **dict.fromkeys((pa.large_string().id, pa.large_list(pa.null()).id), np.int64),
}


def buffers_of(array: pa.Array) -> RowBuffers | None:
    """View an array's buffers, or return None if it has another type, or nulls."""
    if array.null_count or not len(array):
        return None
    if numpy_dtype(array.type) is not None:
        return range(len(array) + 1), _items(array)
    if array.type.id not in _OFFSETS:
        return None
    buffers, width = array.buffers(), np.dtype(_OFFSETS[array.type.id])
    # NumPy's own view of a buffer that is not aligned has a format that Python cannot index.
    raw: Any = memoryview(buffers[1])[array.offset * width.itemsize :][: (len(array) + 1) * width.itemsize]
    offsets = raw.cast(width.char)
    if not array.type.num_fields:
        return offsets, memoryview(buffers[2] or b"")
    if array.values.null_count or numpy_dtype(array.values.type) is None:
        return None
    return offsets, _items(array.values)


def gather(sources: Sequence[RowBuffers], rows: Sequence[int], type_: pa.DataType) -> pa.Array | None:
    """Return an array of `rows[i]` of `sources[i]`, or None if they are too large for one."""
    parts = [items[starts[row] : starts[row + 1]] for (starts, items), row in zip(sources, rows, strict=True)]
    if type_.id not in _OFFSETS:
        return pa.Array.from_buffers(type_, len(parts), [None, pa.py_buffer(b"".join(parts))])
    offsets = offsets_of(lengths_of(parts))
    if offsets[-1] > MAX_OFFSET:
        return None
    buffers, data = [None, pa.py_buffer(offsets.astype(_OFFSETS[type_.id]))], pa.py_buffer(b"".join(parts))
    if not type_.num_fields:
        return pa.Array.from_buffers(type_, len(parts), [*buffers, data])
    items = pa.Array.from_buffers(type_.value_type, int(offsets[-1]), [None, data])
    return pa.Array.from_buffers(type_, len(parts), buffers, children=[items])


def _items(numbers: pa.Array) -> memoryview:
    values = raw_values(numbers)
    return values.view(f"u{values.itemsize}").data
