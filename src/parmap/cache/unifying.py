"""Gives each column of a finished job its one feature, and rewrites the spans that were stored in another form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import pyarrow as pa

from parmap.cache.assembly import Shelf, keeps
from parmap.cache.records import Span
from parmap.cache.segments import Segment
from parmap.errors import SchemaError
from parmap.table.convert.encode import stored
from parmap.table.convert.type_stats import NO_STATS, merge_stats
from parmap.table.convert.unify import TypedArray, conform, conforms, keeps_feature, resolve
from parmap.table.features import Feature, Features, storage_key
from parmap.table.storage.stores import as_positions
from parmap.table.table import Table

_KEPT_ROWS = 4096
_KEPT_BYTES = 1 << 21


@dataclass(frozen=True)
class Typing:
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
    typing: Typing
    shelf: Shelf
    segment: Segment

    def settle(self, spans: list[Span]) -> tuple[Features, list[Span]]:
        spans = [replace(span, blobs=list(span.blobs)) for span in spans]
        filled = [span for span in spans if span.count] or spans
        # A span may hold values for a column that it drops. They count only if another span keeps that column.
        new = dict.fromkeys(name for span in filled for name in span.type_stats if name not in span.dropped)
        gone = frozenset.intersection(*{span.dropped for span in filled}) if filled else frozenset()
        present = {name for name in self.base.stores if name not in gone} | new.keys()
        names = [name for name in dict.fromkeys([*self.typing.input_order, *new]) if name in present]
        declared = self.typing.declared
        if declared is not None:
            if (missing := [name for name in declared if name not in present]) and any(span.count for span in spans):
                raise SchemaError(f"features= lists {missing}, but the result has only the columns {names}.")
            return declared, spans
        features = {name: self._column(name, filled) if name in new else self.base.features[name] for name in names}
        self.segment.flush()
        return Features(features), spans

    def _column(self, name: str, spans: list[Span]) -> Feature:
        for span in spans if name not in self.base.stores else ():
            if name in span.dropped and name not in span.type_stats:
                raise SchemaError(
                    f"Some calls return the column {name!r}, but what others assigned to it in rows {span.start:,} "
                    f"to {span.stop - 1:,} cannot be stored. Take {name!r} out of remove_columns to see why."
                )
        written = [span for span in spans if name in span.type_stats]
        kept = [span for span in spans if span.count and name not in span.type_stats and keeps(span, name, self.base)]
        stats = reduce(merge_stats, (span.type_stats[name] for span in written), NO_STATS)
        previous = self.typing.previous.get(name)
        if kept and (previous is None or not keeps_feature(stats, previous)):
            stats = reduce(merge_stats, (piece.stats for span in kept for piece in self._kept(name, span)), stats)
        feature = resolve(
            stats,
            column=name,
            previous=previous,
            on_mixed_types=self.typing.on_mixed_types,
            token_widths=self.typing.token_widths,
        )
        for span in written:
            if span.count and not conforms(span.type_stats[name], feature):
                self._rewrite(name, span, self._written(name, span), feature)
        if kept and storage_key(feature) != storage_key(self.base.features[name]):
            for span in kept:
                self._rewrite(name, span, self._kept(name, span), feature)
        return feature

    def _written(self, name: str, span: Span) -> Iterator[TypedArray]:
        for chunk in self.shelf.table(span.blobs[0]).column(name).chunks:
            yield TypedArray(chunk, span.type_stats[name])

    def _kept(self, name: str, span: Span) -> Iterator[TypedArray]:
        rows, step = self.shelf.rows(span), 16
        while len(rows):
            part, rows = rows[:step], rows[step:]
            row_of: Any = as_positions(part).item
            array = self.base.read(name, part)
            step = max(1, min(_KEPT_ROWS, step * 16, step * _KEPT_BYTES // max(1, array.nbytes)))
            yield stored(array, self.base.features[name], column=name, row_of=row_of)

    def _rewrite(self, name: str, span: Span, pieces: Iterable[TypedArray], feature: Feature) -> None:
        for piece in pieces:
            self.segment.write(pa.Table.from_arrays([conform(piece, feature)], [name]))
        span.blobs.append(self.segment.finish())
