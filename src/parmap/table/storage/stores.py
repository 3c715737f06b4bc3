"""Where one column's values are: in memory, in a file, in several such places in a row, or picked from another.

Stores are immutable and nest freely, so that selecting, joining and mapping share values and copy none.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from parmap.files.scratch import Scratch
from parmap.table.arrow.arrays import numpy_to_arrow, pick
from parmap.table.arrow.mapped import MappedFile, Region, is_pickling_for_workers, read_ipc, write_ipc
from parmap.table.storage.row_buffers import RowBuffers, buffers_of, gather

Positions: TypeAlias = NDArray[np.int64]
Rows: TypeAlias = range | Positions

# Below this many rows from one array, slicing row by row beats a call of Arrow's take.
_FEW_ROWS = 4
_DENSE = 32
# Below this many rows from each array, copying row by row beats a take from each and another to order them.
_FEW_TO_COPY = 24
_MANY_STORES, _SHORT_STORE, _JOINED_BYTES = 64, 256, 1 << 24
# A larger column in memory reaches workers that do not fork as a temporary file, which they share.
_SPILL_BYTES = 1 << 18


def digest_of(parts: Iterable[object]) -> str:
    return str(xxhash.xxh3_128_hexdigest("\0".join(map(str, parts)).encode(errors="surrogatepass")))


def as_positions(rows: Rows) -> Positions:
    return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64) if isinstance(rows, range) else rows


def even_part(size: int, count: int, index: int) -> range:
    """Return one of `count` successive parts of near-equal length. The first ones take the remainder."""
    each, extra = divmod(size, count)
    return range(each * index + min(index, extra), each * (index + 1) + min(index + 1, extra))


class Store(ABC):
    """The values of one column. Reads give lists of Arrow arrays; positions are always valid."""

    length: int
    depth = 0
    """How many stores lie between this one and the values."""

    @abstractmethod
    def take(self, positions: Positions) -> list[Any]: ...

    @cached_property
    def row_buffers(self) -> RowBuffers | None:
        """The buffers of the values, if they are one array whose rows can be copied as bytes."""
        return None

    @property
    @abstractmethod
    def token(self) -> str:
        """Differs whenever the values may differ."""

    def slice(self, start: int, stop: int) -> list[Any]:
        return self.take(as_positions(range(start, stop)))

    def locate(self, row: int) -> tuple[Any, int]:
        """Return an array that holds the row, and where in it."""
        return self.slice(row, row + 1)[0], 0

    def files(self) -> Iterator[MappedFile]:
        return iter(())

    def read(self, rows: Rows) -> list[Any]:
        if len(rows) == 0:
            return []
        if isinstance(rows, range) and rows.step == 1:
            return self.slice(rows.start, rows.stop)
        return self.take(as_positions(rows))


class _Array(Store):
    def __init__(self, array: Any) -> None:
        self.array, self.length = array, len(array)

    def slice(self, start: int, stop: int) -> list[Any]:
        return [self.array.slice(start, stop - start)]

    def take(self, positions: Positions) -> list[Any]:
        if len(positions) >= _FEW_ROWS:
            try:
                return [self.array.take(numpy_to_arrow(positions))]
            except pa.ArrowNotImplementedError:
                return [self._take_views(positions)]
            except (pa.ArrowInvalid, pa.ArrowCapacityError):
                # Repeated rows can outgrow the 2 GiB that one array's offsets reach.
                return _take_in_halves(self, positions)
        return [self.array.slice(position, 1) for position in positions.tolist()]

    @cached_property
    def row_buffers(self) -> RowBuffers | None:
        return buffers_of(self.array)

    def _take_views(self, positions: Positions) -> Any:
        """String views have no take. `pick` converts all that it is given, so it gets only dense stretches."""
        first, stop = int(positions.min()), int(positions.max()) + 1
        if stop - first <= _DENSE * len(positions):
            return pick(self.array.slice(first, stop - first), numpy_to_arrow(positions - first))
        rows = pa.concat_arrays([self.array.slice(position, 1) for position in positions.tolist()])
        # Each slice brings all the buffers of the array along, which a file would get copies of.
        return pick(rows, numpy_to_arrow(np.arange(len(rows))))

    def locate(self, row: int) -> tuple[Any, int]:
        return self.array, row

    @cached_property
    def token(self) -> str:
        hasher = xxhash.xxh3_128(str(self.array.type).encode())
        if "dictionary" in str(self.array.type):
            hasher.update(write_ipc(pa.Table.from_arrays([self.array], [""])))
        else:
            batch = pa.RecordBatch.from_arrays([self.array], [""])
            step = max(1, self.length * (1 << 24) // max(1, self.array.nbytes))
            for start in range(0, self.length, step):
                hasher.update(batch.slice(start, step).serialize())
        return str(hasher.hexdigest())


def _take_in_halves(store: Store, positions: Positions) -> list[Any]:
    middle = len(positions) // 2
    return store.take(positions[:middle]) + store.take(positions[middle:])


class Chain(Store):
    """Several stores, one after the other."""

    def __init__(self, stores: Iterable[Store]) -> None:
        self.stores: list[Store] = []
        for store in stores:
            self.stores += store.stores if type(store) is Chain else [store] if store.length else []
        self._starts = [0, *accumulate(store.length for store in self.stores)]
        self.length = self._starts[-1]
        self.depth = 1 + max((store.depth for store in self.stores), default=0)

    def slice(self, start: int, stop: int) -> list[Any]:
        arrays, index = [], bisect_right(self._starts, start) - 1
        while start < stop:
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            arrays += self.stores[index].slice(start - first, end - first)
            start, index = end, index + 1
        return arrays

    def locate(self, row: int) -> tuple[Any, int]:
        index = bisect_right(self._starts, row) - 1
        return self.stores[index].locate(row - self._starts[index])

    @cached_property
    def _start_array(self) -> Positions:
        return np.array(self._starts, dtype=np.int64)

    @property
    def starts(self) -> Sequence[int]:
        """Where each store begins."""
        return self._starts

    def owners(self, positions: Positions) -> Positions:
        """Return the number of the store that holds each position."""
        return self._start_array.searchsorted(positions, side="right") - 1

    def take(self, positions: Positions) -> list[Any]:
        # Arrow's take on a chunked array first joins all the chunks, which is slow, and fails past 2 GiB.
        if len(self.stores) == 1:
            return self.stores[0].take(positions)
        if len(positions) >= _MANY_STORES and self._joined:
            return self._joined.take(positions)
        owners = self.owners(positions)
        in_order = bool((owners[1:] >= owners[:-1]).all())
        if (
            not in_order
            and len(owners) < _FEW_TO_COPY * len(self.stores)
            and (found := self._gather(owners, positions))
        ):
            return found
        order = np.arange(len(owners)) if in_order else owners.argsort(kind="stable")
        owners = owners[order]
        local = positions[order] - self._start_array[owners]
        edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(owners)]
        arrays = []
        for index, start, stop in zip(owners[edges[:-1]].tolist(), edges, edges[1:], strict=False):
            arrays += self.stores[index].take(local[start:stop])
        if in_order:
            return arrays
        try:
            joined = pa.concat_arrays(arrays)
        except (pa.ArrowInvalid, pa.ArrowCapacityError):
            del arrays
            return _take_in_halves(self, positions)
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return _Array(joined).take(back)

    @cached_property
    def _joined(self) -> Store | None:
        """A copy in one array, if the stores are many and small. A take would else visit a store for each row."""
        if len(self.stores) < _MANY_STORES or self.length > _SHORT_STORE * len(self.stores):
            return None
        arrays, size = [], 0
        for array in (array for store in self.stores for array in store.slice(0, store.length)):
            arrays.append(array)
            if (size := size + array.nbytes) > _JOINED_BYTES:
                return None
        try:
            return _Array(pa.concat_arrays(arrays))
        except (pa.ArrowInvalid, pa.ArrowCapacityError):
            return None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_joined"}

    def _gather(self, owners: Positions, positions: Positions) -> list[Any] | None:
        stores, first = self.stores, self.stores[owners[0]]
        sources: list[Any] = [stores[owner].row_buffers for owner in owners.tolist()] if first.row_buffers else [None]
        if None in sources:
            return None
        array = gather(sources, (positions - self._start_array[owners]).tolist(), first.locate(0)[0].type)
        return None if array is None else [array]

    @cached_property
    def token(self) -> str:
        return digest_of(store.token for store in self.stores)

    def files(self) -> Iterator[MappedFile]:
        return iter(self._files)

    @cached_property
    def _files(self) -> list[MappedFile]:
        # Many parts may show rows of one store, and so on at each level.
        return list(dict.fromkeys(file for store in self.stores for file in store.files()))


def _as_type(array: Any, storage: Any) -> Any:
    """Drop extension types and field names that other writers use."""
    if array.type == storage:
        return array
    try:
        return array.view(storage) if "extension<" in str(array.type) else array.cast(storage)
    except pa.ArrowException:
        return array.cast(storage)


class _Chunked(Store):
    """A store that is one chunked array."""

    @abstractmethod
    def _load(self) -> Sequence[Any]: ...

    @cached_property
    def _inner(self) -> Store:
        arrays = [_Array(chunk) for chunk in self._load()]
        return arrays[0] if len(arrays) == 1 else Chain(arrays)

    def slice(self, start: int, stop: int) -> list[Any]:
        return self._inner.slice(start, stop)

    def take(self, positions: Positions) -> list[Any]:
        return self._inner.take(positions)

    def locate(self, row: int) -> tuple[Any, int]:
        return self._inner.locate(row)

    @cached_property
    def row_buffers(self) -> RowBuffers | None:
        return self._inner.row_buffers


class InMemory(_Chunked):
    def __init__(self, values: Any, storage: Any, token: str | None = None) -> None:
        chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
        self._values = pa.chunked_array([_as_type(chunk, storage) for chunk in chunks], storage)
        self.length, self._token = len(values), token

    def _load(self) -> Sequence[Any]:
        return list(self._values.chunks)

    @property
    def token(self) -> str:
        return self._token or self._inner.token

    @cached_property
    def _spilled(self) -> "InFile":
        scratch = Scratch()
        path = str(scratch.path / "column.arrow")
        table = pa.Table.from_arrays([self._values], [""])
        with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        return InFile(Region(MappedFile(path, keeper=scratch)), 0, self.length, self._values.type)

    def __reduce__(self) -> tuple[Any, ...]:
        if is_pickling_for_workers() and self._values.get_total_buffer_size() > _SPILL_BYTES:
            return self._spilled.__reduce__()
        return _unpickle_in_memory, (write_ipc(pa.Table.from_arrays([self._values], [""])), self._token)


def _unpickle_in_memory(data: Any, token: str | None) -> InMemory:
    values = read_ipc(data).column(0)
    return InMemory(values, values.type, token)


class InFile(_Chunked):
    """One column of a region."""

    def __init__(self, region: Region, column: int, length: int, storage: Any) -> None:
        self._region, self._column, self.length, self._storage = region, column, length, storage

    def _load(self) -> Sequence[Any]:
        return [_as_type(chunk, self._storage) for chunk in self._region.table.column(self._column).chunks]

    @property
    def token(self) -> str:
        return f"{self._region.file.token}:{self._region.offset}:{self._column}"

    def files(self) -> Iterator[MappedFile]:
        yield self._region.file

    def __reduce__(self) -> tuple[Any, ...]:
        return InFile, (self._region, self._column, self.length, self._storage)


class Nulls(Store):
    def __init__(self, length: int, storage: Any) -> None:
        self.length, self._storage = length, storage

    def take(self, positions: Positions) -> list[Any]:
        return [pa.nulls(len(positions), self._storage)]

    @property
    def token(self) -> str:
        return f"nulls:{self.length}"


class RowOrder:
    """Which rows of a store are shown, and in what order. Columns that were picked together share one."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def pick(self, rows: Rows) -> Rows:
        """Translate positions in this order to positions in the store."""
        mine = self.rows
        if isinstance(rows, range) and rows.step > 0:
            return mine[rows.start : rows.stop : rows.step]
        positions = as_positions(rows)
        return mine.start + positions * mine.step if isinstance(mine, range) else mine[positions]

    @cached_property
    def token(self) -> str:
        if isinstance(self.rows, range):
            return str(self.rows)
        return str(xxhash.xxh3_128_hexdigest(np.ascontiguousarray(self.rows).data))


class Picked(Store):
    """Some rows of another store."""

    def __init__(self, store: Store, order: RowOrder) -> None:
        self.store, self.order, self.length = store, order, len(order.rows)
        self.depth = store.depth + 1

    def slice(self, start: int, stop: int) -> list[Any]:
        return self.store.read(self.order.rows[start:stop])

    def take(self, positions: Positions) -> list[Any]:
        return self.store.read(self.order.pick(positions))

    def locate(self, row: int) -> tuple[Any, int]:
        return self.store.locate(int(self.order.rows[row]))

    @property
    def token(self) -> str:
        return digest_of([self.store.token, self.order.token])

    def files(self) -> Iterator[MappedFile]:
        return self.store.files()
