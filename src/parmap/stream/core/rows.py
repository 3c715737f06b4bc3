"""The two forms of a run of rows. Rows stay in Arrow form until something needs their values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.stream.core.media import Encoded
from parmap.table.arrow.arrays import numpy_to_arrow
from parmap.table.arrow.mapped import read_ipc, write_ipc
from parmap.table.codecs.media import has_media
from parmap.table.convert.decode import each_row, to_python
from parmap.table.features import Feature, Features, Value

Row = dict[str, Any]

# So few values stay in the processor's cache, and are gone before they add up to a garbage collection.
_CONVERTED_AT_ONCE = 128


@dataclass(frozen=True)
class Stored:
    """Rows as an Arrow table of storage types. It has a column at least."""

    table: Any
    features: Features

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, part: slice) -> "Stored":
        start, stop, step = part.indices(len(self))
        if step == 1:
            return Stored(self.table.slice(start, max(0, stop - start)), self.features)
        return Stored(self.table.take(numpy_to_arrow(np.arange(start, stop, step))), self.features)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would carry the whole buffer that it was cut from.
        return _load_stored, (write_ipc(self.table), self.features)


def _load_stored(data: Any, features: Features) -> Stored:
    return Stored(read_ipc(data), features)


Rows = list[Row] | Stored
"""Whoever is handed a list owns its dicts, and may change them."""


def as_columns(rows: Rows) -> dict[str, list[Any]]:
    """Return a batch. A column that only some rows have is None in the others."""
    if not isinstance(rows, Stored):
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}
    return {name: _converter(feature)(rows.table.column(name)) for name, feature in rows.features.items()}


def _converter(feature: Feature) -> Callable[[Any], list[Any]]:
    if isinstance(feature, Value) and feature.dtype in ("string", "large_string"):
        return methodcaller("to_pylist")
    if has_media(feature):
        return lambda array: [Encoded(value, feature) for value in to_python(array, feature)]
    return partial(to_python, feature=feature)


def as_dicts(rows: Rows) -> list[Row]:
    return from_columns(as_columns(rows)) if isinstance(rows, Stored) else rows


def each_dict(rows: Rows) -> Iterable[Row]:
    """Like `as_dicts`, but a row is made when it is reached. Rows that die young cost the garbage collector nothing."""
    if not isinstance(rows, Stored):
        return rows
    columns = [(name, _converter(feature), rows.table.column(name)) for name, feature in rows.features.items()]
    return chain.from_iterable(
        each_row({name: convert(array.slice(start, _CONVERTED_AT_ONCE)) for name, convert, array in columns})
        for start in range(0, len(rows), _CONVERTED_AT_ONCE)
    )


def from_columns(columns: Mapping[str, Iterable[Any]]) -> list[Row]:
    """Turn columns of equal length into rows."""
    return list(each_row(columns))


def joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    stored = [part for part in parts if isinstance(part, Stored)]
    if stored and len(stored) == len(parts) and all(_is_alike(part, stored[0]) for part in stored):
        return Stored(pa.concat_tables([part.table for part in stored]), stored[0].features)
    return list(chain.from_iterable(map(as_dicts, parts)))


def _is_alike(one: Stored, other: Stored) -> bool:
    return one.table.schema.equals(other.table.schema) and one.features == other.features
