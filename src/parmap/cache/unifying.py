"""Gives each column of a finished job its one feature, and rewrites the chunks that were stored in another form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import repeat
from typing import Any

import pyarrow as pa

from parmap.cache.assembly import BlobReader, are_interleaved, keeps
from parmap.cache.records import StoredChunk
from parmap.cache.segments import Segment
from parmap.errors import SchemaError
from parmap.table.convert.decode import to_python
from parmap.table.convert.encode import stored
from parmap.table.convert.subsets import in_order_of_rows, is_ragged
from parmap.table.convert.type_stats import NO_STATS, merge_stats
from parmap.table.convert.unify import TypedArray, conform, conforms, keeps_feature, resolve
from parmap.table.features import Feature, Features, storage_key
from parmap.table.storage.stores import as_positions
from parmap.table.table import Table

_KEPT_ROWS = 4096
_KEPT_BYTES = 1 << 21


@dataclass(frozen=True)
class TypeOptions:
    """What decides a result's features, beside its values."""

    declared: Features | None = None
    previous: Features = field(default_factory=Features)
    """The features that overwritten columns keep, if their values fit."""
    on_mixed_types: str | None = "use_json"
    token_widths: bool = True
    input_order: tuple[str, ...] = ()
    """A column with one of these names keeps its place."""


@dataclass
class SchemaUnifier:
    base: Table
    type_options: TypeOptions
    reader: BlobReader
    segment: Segment

    def unify(self, chunks: list[StoredChunk]) -> tuple[Features, list[StoredChunk]]:
        chunks = [replace(chunk, blobs=list(chunk.blobs)) for chunk in chunks]
        filled = [chunk for chunk in chunks if chunk.count] or chunks
        # A chunk may hold values for a column that it drops. They count only if another chunk keeps that column.
        new = dict.fromkeys(name for chunk in filled for name in chunk.type_stats if name not in chunk.dropped)
        gone = frozenset.intersection(*{chunk.dropped for chunk in filled}) if filled else frozenset()
        present = {name for name in self.base.stores if name not in gone} | new.keys()
        names = [name for name in dict.fromkeys([*self.type_options.input_order, *new]) if name in present]
        declared = self.type_options.declared
        if declared is not None:
            if (missing := [name for name in declared if name not in present]) and any(chunk.count for chunk in chunks):
                raise SchemaError(f"features= lists {missing}, but the result has only the columns {names}.")
            return declared, chunks
        features = {name: self._column(name, filled) if name in new else self.base.features[name] for name in names}
        self.segment.flush()
        return Features(features), chunks

    def _column(self, name: str, chunks: list[StoredChunk]) -> Feature:
        for chunk in chunks if name not in self.base.stores else ():
            if name in chunk.dropped and name not in chunk.type_stats:
                raise SchemaError(
                    f"Some calls return the column {name!r}, but what others assigned to it in rows {chunk.start:,} "
                    f"to {chunk.stop - 1:,} cannot be stored. Take {name!r} out of remove_columns to see why."
                )
        written = [chunk for chunk in chunks if name in chunk.type_stats]
        kept = [
            chunk for chunk in chunks if chunk.count and name not in chunk.type_stats and keeps(chunk, name, self.base)
        ]
        stats = reduce(merge_stats, (chunk.type_stats[name] for chunk in written), NO_STATS)
        if self.type_options.on_mixed_types is None and is_ragged(stats.node) and are_interleaved(written):
            stats = replace(stats, node=in_order_of_rows(stats.node, self._values(name, written)))
        previous = self.type_options.previous.get(name)
        if kept and (previous is None or not keeps_feature(stats, previous)):
            stats = reduce(merge_stats, (typed.stats for chunk in kept for typed in self._kept(name, chunk)), stats)
        feature = resolve(
            stats,
            column=name,
            previous=previous,
            on_mixed_types=self.type_options.on_mixed_types,
            token_widths=self.type_options.token_widths,
        )
        for chunk in written:
            if chunk.count and not conforms(chunk.type_stats[name], feature):
                self._rewrite(name, chunk, self._written(name, chunk), feature)
        if kept and storage_key(feature) != storage_key(self.base.features[name]):
            for chunk in kept:
                self._rewrite(name, chunk, self._kept(name, chunk), feature)
        return feature

    def _written(self, name: str, chunk: StoredChunk) -> Iterator[TypedArray]:
        borrowed = self.reader.borrowed(chunk)
        for table in [self.reader.table(chunk.blobs[0])] if borrowed is None else borrowed.batches(columns=[name]):
            yield from (TypedArray(array, chunk.type_stats[name]) for array in table.column(name).chunks)

    def _values(self, name: str, chunks: list[StoredChunk]) -> Iterator[tuple[int, Any]]:
        """Yield each value with its input row, or with its batch's first if that changed its number of rows."""
        for chunk in (chunk for chunk in chunks if chunk.count):
            rows, form = self.reader.rows(chunk), chunk.type_stats[name].forms[0]
            values = (value for typed in self._written(name, chunk) for value in to_python(typed.array, form))
            yield from zip(map(int, rows) if len(rows) == chunk.count else repeat(chunk.start), values, strict=False)

    def _kept(self, name: str, chunk: StoredChunk) -> Iterator[TypedArray]:
        rows, step = self.reader.rows(chunk), 16
        while len(rows):
            part, rows = rows[:step], rows[step:]
            row_of: Any = as_positions(part).item
            array = self.base.read(name, part)
            step = max(1, min(_KEPT_ROWS, step * 16, step * _KEPT_BYTES // max(1, array.nbytes)))
            yield stored(array, self.base.features[name], column=name, row_of=row_of)

    def _rewrite(self, name: str, chunk: StoredChunk, arrays: Iterable[TypedArray], feature: Feature) -> None:
        for typed in arrays:
            self.segment.write(pa.Table.from_arrays([conform(typed, feature)], [name]))
        chunk.blobs.append(self.segment.finish())
