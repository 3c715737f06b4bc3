"""A run of input rows whose columns become Python values when they are first touched."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import is_
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from parmap.table.arrow.arrays import is_list, list_parts, raw_values
from parmap.table.codecs.media import decode_media, has_media
from parmap.table.convert.decode import is_mutable, snapshot, to_python
from parmap.table.features import Features
from parmap.table.storage.stores import Rows

_LONG_LIST = 16


class ColumnReader(Protocol):
    """The part of a table that a worker needs."""

    features: Features

    def read(self, name: str, rows: Rows) -> Any: ...


@dataclass(frozen=True)
class InputColumns:
    """What all chunks of one job have in common."""

    source: ColumnReader
    names: Mapping[str, None]
    media: frozenset[str]
    watched: frozenset[str]
    """The columns whose values must be checked for changes in place."""

    @classmethod
    def of(cls, source: ColumnReader, kept: Collection[str]) -> "InputColumns":
        features = source.features
        media = frozenset(name for name, feature in features.items() if has_media(feature))
        watched = frozenset(name for name in kept if name in media or is_mutable(features[name]))
        return cls(source, dict.fromkeys(features), media, watched)


class _Media:
    """Decodes each cell by itself, when it is touched."""

    def __init__(self, stored: list[Any], feature: Any, watched: bool) -> None:
        self._stored, self._feature, self._watched = stored, feature, watched
        self._decoded: dict[int, tuple[Any, object]] = {}

    def __getitem__(self, index: int) -> Any:
        if index not in self._decoded:
            if not self._watched:
                # Letting go of the last row's pixels first lets this row reuse their memory.
                self._decoded.clear()
            values = decode_media([self._stored[index]], self._feature)
            self._decoded[index] = values[0], snapshot(values) if self._watched else None
        return self._decoded[index][0]

    def stored_if_unchanged(self, index: int, value: Any) -> Any:
        """Give the stored form for a decoded value that has not changed: encoding it again could lose quality."""
        decoded, before = self._decoded.get(index, (self, None))
        return self._stored[index] if value is decoded and snapshot([value]) == before else value

    def forget(self, index: int) -> None:
        self._decoded.pop(index, None)

    def gave(self, index: int, value: Any) -> bool:
        return index in self._decoded and self._decoded[index][0] is value

    def current(self) -> list[Any]:
        cells = self._decoded
        return [
            self.stored_if_unchanged(i, cells[i][0]) if i in cells else value for i, value in enumerate(self._stored)
        ]

    def is_stored(self, values: Sequence[Any], offsets: Sequence[int]) -> bool:
        return all(value is self._stored[offset] for value, offset in zip(values, offsets, strict=True))


class InputChunk(dict[str, Any]):
    """Maps a column's name to its values. A batch is held as one row, whose values are lists."""

    def __init__(self, inputs: InputColumns, rows: Sequence[int], *, as_batch: bool = False) -> None:
        self.inputs, self.rows = inputs, rows
        self.edited = False
        """Whether a view on this chunk had a key set or deleted."""
        self.nbytes = 0
        self.to_format: Any = None
        """Under a format: the Arrow table that each call's row is cut from."""
        self.shown: dict[int, Any] = {}
        """Under a format that loses something: the `FormattedInput` of each call."""
        self._as_batch = as_batch
        self._values: dict[str, Any] = {}
        self._before: dict[str, object] = {}

    def __missing__(self, name: str) -> Any:
        inputs = self.inputs
        if name not in inputs.names:
            raise KeyError(name)
        values: Any = self.stored(name)
        if name in inputs.media:
            feature = inputs.source.features[name]
            values = (
                decode_media(values, feature) if self._as_batch else _Media(values, feature, name in inputs.watched)
            )
        if name in inputs.watched and not isinstance(values, _Media):
            self._before[name] = snapshot(values)
        self._values[name] = values
        self[name] = [values.copy()] if self._as_batch else values
        return self[name]

    def arrow(self, name: str) -> Any:
        array = self._read(name, self.rows)
        if not self._as_batch:  # It sizes the next chunk of rows, and costs a small batch a twentieth of its time.
            self.nbytes += array.nbytes
        return array

    def _read(self, name: str, rows: Sequence[int]) -> Any:
        return self.inputs.source.read(name, rows if isinstance(rows, range) else np.array(rows, dtype=np.int64))

    def reset(self, index: int) -> None:
        """Undo what a call did to one row's values."""
        for name, values in self._values.items():
            if isinstance(values, _Media):
                values.forget(index)
            else:
                [values[index]] = to_python(self.table(index, [name]).column(0), self.inputs.source.features[name])

    def table(self, index: int, names: Sequence[str]) -> Any:
        """Return some columns of one call's input as an Arrow table."""
        rows = self.rows if self._as_batch else self.rows[index : index + 1]
        return pa.Table.from_arrays([self._read(name, rows) for name in names], names)

    def stored(self, name: str) -> list[Any]:
        """Return a column's values afresh, as the input has them."""
        return to_python(self.arrow(name), self.inputs.source.features[name])

    def current(self, name: str) -> list[Any]:
        """Return a column's values, with the changes that were made in place."""
        values = self[name][0] if self._as_batch else self[name]
        return values.current() if isinstance(values, _Media) else values

    def stored_if_unchanged(self, name: str, values: list[Any], offsets: Sequence[int]) -> list[Any]:
        """Put the stored form in the place of decoded media that came back untouched."""
        media = self._values.get(name)
        return list(map(media.stored_if_unchanged, offsets, values)) if isinstance(media, _Media) else values

    def gave(self, name: str, index: int, value: Any) -> bool:
        """Tell whether this very object is what the input gave for a cell, or for a column of a batch."""
        if self.shown:
            given = self.shown[index].given
            return given.get(name) is value or any(value is other for other in given.values())
        given = self.get(name)
        return given.gave(index, value) if isinstance(given, _Media) else given is not None and given[index] is value

    def is_input(self, name: str, values: Sequence[Any], offsets: Sequence[int]) -> bool:
        """Tell whether these are the very objects that the input gave at these offsets, unchanged at any depth."""
        given = self._values.get(name)
        if given is None or len(values) != len(offsets):
            return False
        if isinstance(given, _Media):
            return given.is_stored(values, offsets)
        if not all(map(is_, values, given if len(offsets) == len(given) else map(given.__getitem__, offsets))):
            return False
        return name not in self._before or snapshot(given) == self._before[name]

    def as_arrays(self, name: str, values: Any) -> list[Any] | None:
        """If `values` are the very lists of ints that this column gave, return NumPy arrays that are stored alike.

        The caller must know that the column is unchanged. Python's ints are then not converted one by one.
        """
        given = self._values[name]
        if type(values) is not list or len(values) != len(given) or not all(map(is_, values, given)):
            return None
        if type(given[0]) is not list or len(given[0]) < _LONG_LIST:
            return None
        rows = []
        for array in self.arrow(name).chunks:
            if array.null_count or not is_list(array.type) or not pa.types.is_signed_integer(array.type.value_type):
                return None
            offsets, items = list_parts(array)
            if items.null_count:
                return None
            flat = raw_values(items).astype(np.int64)
            rows += [flat[start:stop] for start, stop in pairwise(offsets.tolist())]
        return rows

    def may_have_changed(self) -> list[str]:
        return [name for name in self if self._as_batch or name in self.inputs.watched]
