"""`ds["name"]`: one column as a lazy sequence."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parmap.dataset.access.reading import RowReader, as_index, position, positions
from parmap.dataset.base import DatasetBase
from parmap.table.features.disguise import PassesForHf


class Column(PassesForHf, Sequence[Any]):
    """The values of one column, or of a field inside it, in the dataset's format. Nothing is read until asked for.

    >>> texts = ds["text"]
    >>> texts[0], texts[:3], list(texts), ds["answers"]["start"][0]
    """

    _hf_module, _type = "datasets.arrow_dataset", "Column"

    def __init__(self, source: DatasetBase, column_name: str, fields: tuple[str, ...] = ()) -> None:
        if column_name not in source._names():
            raise ValueError(f"Column {column_name!r} doesn't exist. Current columns in the dataset: {source._names()}")
        self.source = source
        self.column_name = fields[-1] if fields else column_name
        self._name, self._fields = column_name, fields
        self._last_reader: RowReader | None = None
        self._seen_format = source._format

    @property
    def features(self) -> Any:
        """The column's feature, as in `ds["label"].features.names`."""
        feature: Any = self.source._features()[self._name]
        for field in self._fields:
            feature = feature[field]
        return feature

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if not isinstance(self.features, Mapping) or key not in self.features:
                raise ValueError(f"Column {key!r} doesn't exist. {self.column_name!r} is {self.features}.")
            return Column(self.source, self._name, (*self._fields, key))
        if (index := as_index(key)) is not None:
            return self._field_of(self._reader().row(position(index, len(self)))[self._name])
        values = self._reader().batch(positions(key, len(self)))[self._name]
        return [self._field_of(value) for value in values] if self._fields else values

    def __iter__(self) -> Iterator[Any]:
        values = self._reader().cells(self._name)
        return map(self._field_of, values) if self._fields else values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[:], dtype=dtype)

    def __eq__(self, other: object) -> Any:
        return list(self) == (list(other) if isinstance(other, Column) else other)

    def __repr__(self) -> str:
        return f"Column({repr(list(self[:5]))[:-1]}{', ...' if len(self) > 5 else ''}])"

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.source, self._name, self._fields)

    def _field_of(self, value: Any) -> Any:
        for field in self._fields:
            value = None if value is None else value[field]
        return value

    def _reader(self) -> RowReader:
        format = self.source._format
        if self._last_reader is None or format is not self._seen_format:
            self._seen_format = format
            formatted = format.columns is None or self._name in format.columns
            if not formatted:
                format = type(format)(columns=[self._name])
            elif format.transform is None:
                # A transform may need the other columns to make this one. A format never does.
                format = replace(format, columns=[self._name], output_all_columns=False)
            self._last_reader = self.source._new_reader(format)
        return self._last_reader
