"""Where in a column a run of values lies, so that a message can name the field and the row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from parmap.errors import SchemaError
from parmap.table.arrow.arrays import Mask, Offsets


@dataclass(slots=True)
class Location:
    column: str
    row_of: Callable[[int], int]
    path: str = ""
    depth: int = 0

    def field(self, name: str) -> Location:
        """The location of one field of these dicts."""
        return self._inside(self.row_of, f"[{name!r}]")

    def items(self, offsets: Offsets) -> Location:
        """The location of the items of these lists, laid end to end."""
        row_of = self.row_of
        return self._inside(lambda index: row_of(int(offsets.searchsorted(index, "right")) - 1), "[*]")

    def subset(self, indices: Sequence[int]) -> Location:
        """The location of some of these values."""
        row_of = self.row_of
        return Location(self.column, lambda index: row_of(int(indices[index])), self.path, self.depth)

    def present(self, valid: Mask) -> Location:
        """The location of those of these values that are not null."""
        return self if valid is None else self.subset(np.flatnonzero(valid))  # type: ignore[arg-type]

    def error(self, index: int, reason: str) -> SchemaError:
        """Return the error for the value at `index`."""
        return SchemaError(
            f"{name_location(self.column, self.path)}, row {self.row_of(index):,}: {reason.rstrip('.')}."
        )

    def _inside(self, row_of: Callable[[int], int], step: str) -> Location:
        return Location(self.column, row_of, self.path + step, self.depth + 1)


def name_location(column: str, path: str) -> str:
    """Name a column, or a part of it, at the start of a sentence."""
    return f"Column {column!r} at {column}{path}" if path else f"Column {column!r}"
