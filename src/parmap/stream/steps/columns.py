"""Adding, removing, renaming and selecting columns. Rows in Arrow form stay in it."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from parmap.stream.core.operation import RowOperation
from parmap.stream.core.rows import Row, Rows, Stored
from parmap.table.features import Feature, Features


def _require(method: str, names: Collection[str], present: Collection[str]) -> None:
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"{method} names {missing}, but the stream's columns are {list(present)}.")


@dataclass(frozen=True, eq=False)
class _Rearrangement(RowOperation):
    """`on_row` only moves values, so it does the same for features and for Arrow columns."""

    def features(self, before: Features | None) -> Features | None:
        return None if before is None else Features(self.on_row(dict(before), 0))

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return self.on_row(before, 0)

    def on_run(self, rows: Rows, positions: range) -> Rows | None:
        if not isinstance(rows, Stored):
            return None
        try:
            sources = self.on_row({name: name for name in rows.features}, 0)
        except ValueError:
            return None
        if not sources:
            return None
        table = rows.table.select(list(sources.values())).rename_columns(list(sources))
        return Stored(table, Features({name: rows.features[source] for name, source in sources.items()}))


@dataclass(frozen=True, eq=False)
class SelectColumns(_Rearrangement):
    names: tuple[str, ...]

    def describe(self) -> str:
        return f"select_columns({list(self.names)})"

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return {name: feature for name, feature in before.items() if name in self.names}

    def on_row(self, row: Row, position: int) -> Row:
        selected = {name: row[name] for name in self.names if name in row}
        if len(selected) < len(self.names):
            _require("select_columns", self.names, row)
        return selected


@dataclass(frozen=True, eq=False)
class RemoveColumns(_Rearrangement):
    names: tuple[str, ...]

    def describe(self) -> str:
        return f"remove_columns({sorted(self.names)})"

    def on_row(self, row: Row, position: int) -> Row:
        return {name: value for name, value in row.items() if name not in self.names}


@dataclass(frozen=True, eq=False)
class RenameColumns(_Rearrangement):
    mapping: Mapping[str, str]

    def describe(self) -> str:
        return f"rename_columns({dict(sorted(self.mapping.items()))})"

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return {self.mapping.get(name, name): feature for name, feature in before.items()}

    def on_row(self, row: Row, position: int) -> Row:
        _require("rename_columns", self.mapping, row)
        renamed = {self.mapping.get(name, name): value for name, value in row.items()}
        if len(renamed) < len(row):
            raise ValueError(f"rename_columns({dict(self.mapping)}) gives two of the columns {list(row)} one name.")
        return renamed


@dataclass(frozen=True, eq=False)
class AddColumn(RowOperation):
    name: str
    values: Sequence[Any]

    uses_position = True

    def describe(self) -> str:
        return f"add_column({self.name!r}, {len(self.values)} values)"

    def features(self, before: Features | None) -> Features | None:
        return None

    def roots(self) -> dict[str, object]:
        return {"column": self.values}

    def on_row(self, row: Row, position: int) -> Row:
        if self.name in row:
            raise ValueError(f"add_column cannot add {self.name!r}: the stream already has that column.")
        if position >= len(self.values):
            raise ValueError(f"add_column has {len(self.values):,} values for {self.name!r}, but the stream is longer.")
        value = self.values[position]
        # A later function may change it in place, and the next epoch needs it as it was.
        return {**row, self.name: deepcopy(value) if isinstance(value, list | dict | np.ndarray) else value}


@dataclass(frozen=True, eq=False)
class FillColumns(RowOperation):
    """Gives one of several combined streams the columns of the others, as None."""

    is_saved: ClassVar[bool] = False

    names: tuple[str, ...]

    def describe(self) -> str:
        return ""

    def on_row(self, row: Row, position: int) -> Row:
        return dict.fromkeys(self.names) | row
