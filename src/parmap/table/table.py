"""An immutable set of named columns with features: the data of a `Dataset`."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.errors import SchemaError
from parmap.system.paths import reachable
from parmap.table.arrow.mapped import MappedFile, Region, is_pickling_for_workers, read_ipc, write_ipc
from parmap.table.features import Features, arrow_type
from parmap.table.storage.picking import Picker, take_apart
from parmap.table.storage.stores import Chain, InFile, InMemory, Positions, Rows, Store, digest_of

TEMPORARY = "tmp-"
"""Starts the id of a step whose result is not in the cache."""

_BATCH_ROWS = 4096
_BATCH_BYTES = 1 << 24


@dataclass(frozen=True)
class Lineage:
    """Where a table comes from."""

    steps: frozenset[str] = frozenset()
    """The ids of the latest computed steps. Each id is minted when its step is computed."""
    origins: frozenset[str] = frozenset()
    """The files or loads at the start of the chain."""
    keepers: frozenset[object] = frozenset()
    """Objects that keep the latest steps in the cache."""

    def __or__(self, other: "Lineage") -> "Lineage":
        return Lineage(self.steps | other.steps, self.origins | other.origins, self.keepers | other.keepers)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, (self.steps, self.origins, frozenset() if is_pickling_for_workers() else self.keepers)


class Table:
    """Columns of equal length. Each is a `Store`; subclass that for values that are not in Arrow form."""

    def __init__(self, stores: Mapping[str, Store], features: Features, lineage: Lineage | None = None) -> None:
        self.stores = {name: stores[name] for name in features}
        self.features = features
        self.lineage = lineage or Lineage()
        lengths = {name: store.length for name, store in self.stores.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"Columns must have the same number of rows, but they have {lengths}.")
        self.num_rows = next(iter(lengths.values()), 0)

    @classmethod
    def from_arrow(cls, table: Any, features: Features | None = None) -> "Table":
        features = _features_of(table.schema, features)
        return cls({name: InMemory(table[name], arrow_type(feature)) for name, feature in features.items()}, features)

    @classmethod
    def from_files(cls, paths: Iterable[str | os.PathLike[str]], features: Features | None = None) -> "Table":
        """Map Arrow files, in stream or file form, that have the same columns."""
        regions = [Region(MappedFile(reachable(path))) for path in paths]
        first = regions[0].table.schema if regions else pa.schema([])
        features = _features_of(first, features) if regions else features or Features()
        for region in regions[1:]:
            if not region.table.schema.equals(first):
                raise SchemaError(f"{region.file.path} has other columns or types than {regions[0].file.path}.")
        stores = {}
        for name, feature in features.items():
            column, storage = first.get_field_index(name), arrow_type(feature)
            stores[name] = Chain(InFile(region, column, region.table.num_rows, storage) for region in regions)
        return cls(stores, features, Lineage(origins=frozenset(region.file.path for region in regions)))

    def __len__(self) -> int:
        return self.num_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.stores, self.features, self.lineage)

    @property
    def column_names(self) -> list[str]:
        return list(self.stores)

    @cached_property
    def mapped_files(self) -> list[MappedFile]:
        return list(dict.fromkeys(file for store in self.stores.values() for file in store.files()))

    @property
    def files(self) -> list[str]:
        """The files that hold the rows, but for temporary ones that stand in for memory."""
        return list(dict.fromkeys(file.path for file in self.mapped_files if not file.stands_for_memory))

    @property
    def is_temporary(self) -> bool:
        return any(step.startswith(TEMPORARY) for step in self.lineage.steps)

    @property
    def fingerprint(self) -> str:
        # A user can change a dataset's features in place, so they are read each time.
        return digest_of([json.dumps(self.features.to_dict(), default=repr), self._content])

    @cached_property
    def _content(self) -> str:
        return digest_of([*sorted(self.lineage.steps), *(store.token for store in self.stores.values())])

    @cached_property
    def _types(self) -> dict[str, Any]:
        return {name: arrow_type(feature) for name, feature in self.features.items()}

    def read(self, name: str, rows: Rows | None = None) -> Any:
        """Return a chunked array of one column at the given rows."""
        arrays = self.stores[name].read(range(self.num_rows) if rows is None else rows)
        return pa.chunked_array(arrays, self._types[name])

    def locate(self, name: str, row: int) -> tuple[Any, int]:
        return self.stores[name].locate(row)

    def to_arrow(self, rows: Rows | None = None, columns: Sequence[str] | None = None) -> Any:
        names = self.column_names if columns is None else list(columns)
        return pa.Table.from_arrays([self.read(name, rows) for name in names], names)

    def batches(self, size: int | None = None, columns: Sequence[str] | None = None) -> Iterator[Any]:
        """Yield the rows as Arrow tables of `size` rows, or else of a size that keeps memory small."""
        start, step = 0, size or 16
        while start < self.num_rows:
            batch = self.to_arrow(range(start, min(start + step, self.num_rows)), columns)
            start += step
            step = size or max(1, min(_BATCH_ROWS, step * 16, step * _BATCH_BYTES // max(1, batch.nbytes)))
            yield batch

    def select(self, rows: Rows) -> "Table":
        pick = Picker(rows if isinstance(rows, range) else np.array(rows, dtype=np.int64))
        return Table({name: pick(store) for name, store in self.stores.items()}, self.features, self.lineage)

    def project(self, names: Iterable[str]) -> "Table":
        return Table(self.stores, Features({name: self.features[name] for name in names}), self.lineage)

    def rename(self, mapping: Mapping[str, str]) -> "Table":
        stores = {mapping.get(name, name): store for name, store in self.stores.items()}
        features = Features({mapping.get(name, name): feature for name, feature in self.features.items()})
        return Table(stores, features, self.lineage)

    def with_features(self, features: Features) -> "Table":
        """Give the columns other features that are stored in the same way."""
        return Table(self.stores, features, self.lineage)

    def with_columns(self, other: "Table") -> "Table":
        features = Features({**self.features, **other.features})
        return Table(self.stores | other.stores, features, self.lineage | other.lineage)

    def in_memory(self) -> "Table":
        """Copy the rows into this process's memory, so that they need no file."""
        stores = {}
        for name, store in self.stores.items():
            chunks = [chunk for batch in self.batches(columns=[name]) for chunk in read_ipc(write_ipc(batch))[0].chunks]
            stores[name] = InMemory(pa.chunked_array(chunks, self._types[name]), self._types[name], store.token)
        return Table(stores, self.features, Lineage(self.lineage.steps))


def concat_tables(tables: Sequence[Table]) -> Table:
    """Join tables that have equal features, one after the other."""
    lineage = Lineage(
        frozenset().union(*(table.lineage.steps for table in tables)),
        frozenset().union(*(table.lineage.origins for table in tables)),
        frozenset().union(*(table.lineage.keepers for table in tables)),
    )
    features = tables[0].features
    return Table({name: Chain(table.stores[name] for table in tables) for name in features}, features, lineage)


def without_order(table: Table) -> tuple[Table, Positions | None] | None:
    """Return a table that is read without a copy, and the rows of it that `table` shows (None: all, in order).

    Returns None if the columns differ in their order, as after a shuffle and then a map.
    """
    parts = {name: take_apart(store) for name, store in table.stores.items()}
    if all(rows is None for _, rows in parts.values()):
        return table, None
    first, order = next(iter(parts.values()))
    for store, rows in parts.values():
        if rows is None or order is None or store.length != first.length:
            return None
        if rows is not order and not np.array_equal(rows, order):
            return None
    return Table({name: store for name, (store, _) in parts.items()}, table.features, table.lineage), order


def _features_of(schema: Any, features: Features | None) -> Features:
    if len(set(schema.names)) < len(schema.names):
        twice = next(name for name in schema.names if schema.names.count(name) > 1)
        raise SchemaError(f"The column name {twice!r} appears more than once.")
    if features is None:
        return Features.from_arrow_schema(schema)
    if set(features) != set(schema.names):
        raise SchemaError(f"The features name the columns {list(features)}, but the data has {schema.names}.")
    return features
