"""Makes a table of a stored result and its input, sharing every value that the function left alone."""

from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from parmap.cache.records import Blob, Places, Result, StoredChunk
from parmap.table.arrow.arrays import arrow_to_numpy
from parmap.table.arrow.mapped import MappedFile, Region, read_ipc
from parmap.table.features import Features, arrow_type, feature_from_arrow
from parmap.table.storage.picking import Picker
from parmap.table.storage.stores import Chain, InFile, InMemory, Nulls, Positions, Rows, Store, as_positions
from parmap.table.table import Lineage, Table


@dataclass
class BlobReader:
    """Opens the blobs of one result."""

    id: str
    folder: Path | None
    keeper: object = None
    stands_for_memory: bool = False
    _files: dict[str, MappedFile] = field(default_factory=dict)
    _sources: dict[int, Any] = field(default_factory=dict)

    def table(self, blob: Blob) -> Any:
        source = self._source(blob)
        return source.table if isinstance(source, Region) else source

    def store(self, blob: Blob, column: int, length: int, storage: Any) -> Store:
        source = self._source(blob)
        if isinstance(source, Region):
            return InFile(source, column, length, storage)
        return InMemory(source.column(column), storage)

    def rows(self, chunk: StoredChunk) -> Rows:
        """Return the input rows that a chunk's rows come from."""
        return self.places(chunk.rows or range(chunk.start, chunk.stop))

    def places(self, places: Places) -> Rows:
        return places if isinstance(places, range) else arrow_to_numpy(self.table(places).column(0))

    def picked(self, blobs: list[Blob], counts: list[int], picks: Rows) -> Table:
        """Return some rows of blobs that are stored alike. The features say no more than their Arrow types."""
        fields, pick = self.table(blobs[0]).schema, Picker(picks)
        stores = {
            it.name: pick(Chain(self.store(blob, i, count, it.type) for blob, count in zip(blobs, counts, strict=True)))
            for i, it in enumerate(fields)
        }
        return Table(stores, Features({it.name: feature_from_arrow(it.type) for it in fields}))

    def borrowed(self, chunk: StoredChunk) -> Table | None:
        if (borrowed := chunk.borrowed) is None:
            return None
        return self.picked(borrowed.blobs, borrowed.counts, self.places(borrowed.picks))

    def _source(self, blob: Blob) -> Any:
        if id(blob) not in self._sources:
            if blob.data is None:
                source: Any = Region(self._file(blob.file), blob.offset, blob.length)
            else:
                source = read_ipc(blob.data) if isinstance(blob.data, bytes) else blob.data
            self._sources[id(blob)] = source
        return self._sources[id(blob)]

    def _file(self, name: str) -> MappedFile:
        if name not in self._files:
            assert self.folder is not None
            file = MappedFile(str(self.folder / name), f"{self.id}/{name}", self.keeper, self.stands_for_memory)
            # Once mapped, the rows are safe from whatever happens to the file's name.
            file.map()
            self._files[name] = file
        return self._files[name]


def keeps(chunk: StoredChunk, name: str, base: Table) -> bool:
    """Tell whether a chunk that has no new values for a column shows the input's."""
    return name in base.stores and name not in chunk.dropped


def are_interleaved(chunks: list[StoredChunk]) -> bool:
    """Calls that ended out of order, or were made in another run, leave chunks whose rows lie between each other's."""
    return any(chunk.stop > later.start for chunk, later in pairwise(chunk for chunk in chunks if chunk.count))


def assemble(result: Result, base: Table, reader: BlobReader, lineage: Lineage) -> Table:
    """`base` is the input without the columns that were removed from all rows."""
    chunks = [chunk for chunk in result.chunks if chunk.count]
    places = [{name: (blob, i) for blob in chunk.blobs for i, name in enumerate(blob.columns)} for chunk in chunks]
    borrowed = [{} if (table := reader.borrowed(chunk)) is None else table.stores for chunk in chunks]
    new = set().union(*places, *borrowed)
    dropped = set().union(*{chunk.dropped for chunk in chunks})
    pickers: dict[tuple[int, int], Picker] = {}
    order = None
    if result.order is not None:
        order = reader.places(result.order[0])
        in_order, whole = Picker(order), Picker(reader.places(result.order[1]))
    elif are_interleaved(chunks):
        origins = np.concatenate([_origins(chunk, reader) for chunk in chunks])
        order = origins.argsort(kind="stable")
        in_order, whole = Picker(order), Picker(_joined([origins[order]]))

    def shared(name: str, first: int, stop: int) -> Store:
        if (first, stop) not in pickers:
            rows = [reader.rows(chunk) for chunk in chunks[first:stop]]
            pickers[first, stop] = Picker(_joined(rows) if order is None else rows[0])
        return pickers[first, stop](base.stores[name])

    def column(name: str, storage: Any) -> Store:
        if name in base.stores and name not in new and name not in dropped and chunks:
            return shared(name, 0, len(chunks)) if order is None else whole(base.stores[name])
        parts: list[Store] = []
        for kept, group in groupby(
            range(len(chunks)),
            lambda i: name not in places[i] and name not in borrowed[i] and keeps(chunks[i], name, base),
        ):
            indices = list(group)
            if kept and order is None:
                parts.append(shared(name, indices[0], indices[-1] + 1))
                continue
            for index in indices:
                place, count = places[index].get(name), chunks[index].count
                if place is not None:
                    parts.append(reader.store(*place, count, storage))
                else:
                    parts.append(
                        shared(name, index, index + 1) if kept else borrowed[index].get(name) or Nulls(count, storage)
                    )
        joined = parts[0] if len(parts) == 1 else Chain(parts)
        return joined if order is None else in_order(joined)

    stores = {name: column(name, arrow_type(feature)) for name, feature in result.features.items()}
    return Table(stores, result.features, lineage)


def _origins(chunk: StoredChunk, reader: BlobReader) -> Positions:
    """Return the input row of each of a chunk's rows. Batches that changed their number of rows give their first."""
    rows = reader.rows(chunk)
    return as_positions(rows) if len(rows) == chunk.count else np.full(chunk.count, chunk.start, dtype=np.int64)


def _joined(parts: list[Rows]) -> Rows:
    first, last = int(parts[0][0]), int(parts[-1][-1])
    # Rows only ever rise, so as many as their range holds must be that range.
    if sum(map(len, parts)) == last + 1 - first:
        return range(first, last + 1)
    return np.concatenate([as_positions(part) for part in parts])
