"""A 128-bit hash of each row, which depends on its values and not on how Arrow lays them out.

Each value becomes a *cell* of two 64-bit words. A null is two zeros, a number is its kind and its bits, and anything
longer is a digest. A list, a struct and a row are each the digest of their members' cells. Cache entries store these
hashes, so a change here makes their rows unknown.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from parmap.table.arrow.arrays import Offsets, chunks_of, list_parts, raw_values, unwrap, validity, without_views

Cells: TypeAlias = NDArray[np.uint64]

_CELL_BYTES = 16
_ROWS_AT_ONCE = 1 << 15
_ITEMS_AT_ONCE = 1 << 20


def row_hashes(columns: Sequence[pa.Array | pa.ChunkedArray]) -> Cells:
    """Return two words for each row of one or more columns. Their order counts; their names are not seen."""
    hashes = np.empty((len(columns[0]), 2), np.uint64)
    for start in range(0, len(hashes), _ROWS_AT_ONCE):
        parts = [chunks_of(column.slice(start, _ROWS_AT_ONCE)) for column in columns]
        cells = [np.concatenate([_cells(chunk) for chunk in chunks]) for chunks in parts]
        hashes[start : start + _ROWS_AT_ONCE] = _joined(cells, "row")
    return hashes


def _cells(array: pa.Array) -> Cells:
    if isinstance(array, pa.DictionaryArray | pa.RunEndEncodedArray):
        array = unwrap(array)
    if array.null_count == len(array):
        return np.zeros((len(array), 2), np.uint64)
    if isinstance(array, pa.ExtensionArray):
        cells, array = _joined([_cells(array.storage)], array.type.extension_name), array.storage
    else:
        cells = _present_cells(array)
    if (valid := validity(array)) is not None:
        cells[~valid] = 0
    return cells


def _present_cells(array: pa.Array) -> Cells:
    """The cells of nulls hold anything."""
    type_ = array.type
    if pa.types.is_struct(type_):
        fields = [_cells(field) for field in array.flatten()] or [np.zeros((len(array), 2), np.uint64)]
        return _joined(fields, f"struct {[field.name for field in type_]!a}")
    if hasattr(array, "values"):
        return _list_cells(*list_parts(array), "map" if pa.types.is_map(type_) else "list")
    if pa.types.is_floating(type_):
        with np.errstate(invalid="ignore"):  # A signalling NaN.
            return _numbers(raw_values(array).astype(np.float64), "float")
    if pa.types.is_integer(type_):
        values = raw_values(array)
        cells = _numbers(values.astype(np.int64, copy=False), "int")
        cells[:, 0] ^= values < 0  # or -1 would equal the largest uint64
        return cells
    if pa.types.is_boolean(type_) or (pa.types.is_temporal(type_) and type_.bit_width <= 64):
        return _numbers(raw_values(array).astype(np.int64, copy=False), str(type_))
    return _byte_cells(array)


def _list_cells(offsets: Offsets, items: pa.Array, kind: str) -> Cells:
    if len(items) > _ITEMS_AT_ONCE and len(offsets) > 2:
        middle = len(offsets) // 2
        cut = int(offsets[middle])
        halves = (offsets[: middle + 1], items.slice(0, cut)), (offsets[middle:] - cut, items.slice(cut))
        return np.concatenate([_list_cells(*half, kind) for half in halves])
    return _digests(_pieces(_cells(items).reshape(-1).view(np.uint8), offsets * _CELL_BYTES), kind)


def _byte_cells(array: pa.Array) -> Cells:
    if (plain := without_views(array.type)) != array.type:
        array = array.cast(plain)
    type_, buffers = array.type, array.buffers()
    if len(buffers) == 2:
        offsets = np.arange(array.offset, array.offset + len(array) + 1) * type_.byte_width
        return _digests(_pieces(buffers[1] or b"", offsets), "bytes" if type_.id == pa.binary(1).id else str(type_))
    width = np.dtype(np.int64 if type_ in (pa.large_string(), pa.large_binary()) else np.int32)
    offsets = np.frombuffer(buffers[1], width, len(array) + 1, array.offset * width.itemsize)
    kind = "text" if type_ in (pa.string(), pa.large_string()) else "bytes"
    return _digests(_pieces(buffers[2] or b"", offsets), kind)


def _numbers(values: NDArray[Any], kind: str) -> Cells:
    cells = np.empty((len(values), 2), np.uint64)
    cells[:, 0], cells[:, 1] = _tag(kind)[0], values.view(np.uint64)
    return cells


def _joined(members: list[Cells], kind: str) -> Cells:
    rows = np.concatenate(members, axis=1).view(f"V{_CELL_BYTES * len(members)}")
    return _digests(rows.reshape(-1).tolist(), kind)


def _pieces(data: Any, offsets: NDArray[Any]) -> Iterator[memoryview]:
    """Yield the bytes between each two offsets. The `map`s run in C, and copy none of them."""
    bounds = offsets.tolist()
    return map(memoryview(data).__getitem__, map(slice, bounds, bounds[1:]))


def _digests(pieces: Iterable[bytes | memoryview], kind: str) -> Cells:
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, pieces)), np.uint64).reshape(-1, 2) ^ _tag(kind)


def _tag(kind: str) -> Cells:
    return np.frombuffer(xxhash.xxh3_128_digest(kind.encode()), np.uint64)
