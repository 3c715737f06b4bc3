"""Rows and batches in the form that the user sees: with their media decoded, and in the stream's format."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from parmap.stream.core.media import decoded_column
from parmap.stream.core.rows import Row, Rows, Stored, as_columns
from parmap.table.features import Features
from parmap.table.formatting import Format


@dataclass(frozen=True)
class Presenter:
    """For the rows at one point of a plan."""

    format: Format
    features: Features | None
    has_media: bool
    has_scalars: bool
    """A row's numbers are NumPy scalars, as in a `Dataset`. HF gives 0-d arrays for those that come from Python."""

    def row(self, row: Row) -> Any:
        """Format a row whose media are decoded."""
        shown = self.format.row_values(row, self.features)
        if self.has_scalars:
            for name, value in shown.items():
                if type(row[name]) in (int, float) and isinstance(value, np.ndarray):
                    shown[name] = value[()]
        return shown

    def batch(self, rows: Rows) -> Any:
        if isinstance(rows, Stored):
            return self.format.batch(rows.table, rows.features)
        return self.columns(as_columns(rows))

    def columns(self, columns: dict[str, list[Any]]) -> Any:
        if self.format.is_plain and not self.has_media:
            return columns
        return self.format.values({name: decoded_column(cells) for name, cells in columns.items()}, self.features)
