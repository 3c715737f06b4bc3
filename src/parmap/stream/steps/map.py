"""`map`: what the function returns is laid over its input, less `remove_columns`, as in HF's streams."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from parmap.errors import SchemaError
from parmap.stream.core.media import MediaRow
from parmap.stream.core.rows import Row, Rows, Stored, as_columns, as_dicts, from_columns
from parmap.stream.steps.function import Call, FunctionOperation, Shown
from parmap.table.features import Features
from parmap.table.table import Table
from parmap.transform.access import row_access
from parmap.transform.copies import ATOMS, copied, copied_arrow
from parmap.transform.returned import as_table, column_length, common_length, not_a_row


@dataclass(frozen=True, eq=False)
class Map(FunctionOperation):
    def features(self, before: Features | None) -> Features | None:
        return None

    def plain_call(self, function: Callable[..., Any]) -> Call:
        removed, finish, lay = self.spec.remove_columns, self.finish, self._lay

        def call(row: Row, position: int) -> Any:
            output = function(given := row.copy())
            if type(output) is not dict or output is given:
                return finish(Shown(row, row, (given,), position), output)
            if removed:
                for name in removed:
                    row.pop(name, None)
            return lay(row, output)

        return call

    def finish(self, shown: Shown, output: Any) -> Any:
        removed = self.spec.remove_columns
        if output is None:
            output = {}
        elif not isinstance(output, Mapping):
            return self._from_table(shown, output)
        elif any(output is argument for argument in shown.arguments):
            output = _without(output, removed)
        elif isinstance(output, MediaRow):
            output = output.undecoded()
        cells = _without(shown.cells or (as_columns(shown.source) if self.spec.batched else {}), removed)
        if not self.spec.batched:
            return self._lay(cells, output)
        where = self.where(shown)
        lengths = {name: column_length(name, values, where) for name, values in output.items()}
        # The function was given these very lists, and may have shortened some.
        size = len(shown.source)
        lengths |= {name: len(values) for name, values in cells.items() if name not in output and len(values) != size}
        common_length(lengths, [name for name in cells if name not in lengths], size, where)
        for name, values in output.items():
            # A loop over a table gives its columns, or their names.
            if type(values) is not list and as_table(values) is not None:
                raise SchemaError(
                    f"The function returned a table for the column {name!r} at {where}. Return the table itself, or a "
                    "list with a dict for each row."
                )
        return from_columns(self._lay(cells, {name: _as_list(values) for name, values in output.items()}))

    @cached_property
    def _reached(self) -> Collection[str] | None:
        """The columns whose values the function gets hold of, or None if that may be any."""
        if self.spec.input_columns is not None:
            return self.spec.input_columns
        access = row_access(self.spec.function)
        return None if access is None else access.reads

    def _lay(self, cells: dict[str, Any], output: Mapping[str, Any]) -> dict[str, Any]:
        """Lay an output over its input, and copy all that the function may fill again while the row waits."""
        reached = self._reached
        for name in cells if reached is None else reached:
            if type(cells.get(name)) not in ATOMS and name not in output:
                cells[name] = copied(cells[name], keep_types=True)
        for name, value in output.items():
            is_safe = type(value) in ATOMS or (reached is not None and name not in reached and value is cells.get(name))
            cells[name] = value if is_safe else copied(value, keep_types=True)
        return cells

    def _from_table(self, shown: Shown, output: Any) -> Row | Rows:
        if (arrow := as_table(output)) is None:
            raise not_a_row(output, self.where(shown))
        arrow = copied_arrow(arrow)
        if not self.presenter.format.is_table:
            table = Table.from_arrow(arrow)
            columns = as_columns(Stored(table.to_arrow(), table.features))
            if self.spec.batched:
                return self.finish(shown, columns)  # type: ignore[no-any-return]
            return self.finish(shown, self._only_row(from_columns(columns), shown))  # type: ignore[no-any-return]
        # Under a table format the function is given all columns, and returns all that it wants to keep.
        table = Table.from_arrow(arrow.drop_columns([n for n in self.spec.remove_columns if n in arrow.column_names]))
        rows: Rows = Stored(table.to_arrow(), table.features) if table.column_names else []
        return rows if self.spec.batched else self._only_row(as_dicts(rows), shown)

    def _only_row(self, rows: list[Row], shown: Shown) -> Row:
        if len(rows) != 1:
            raise SchemaError(
                f"The function returned a table of {len(rows):,} rows at {self.where(shown)}. "
                "To change the number of rows, pass batched=True."
            )
        return rows[0]


def _as_list(values: Any) -> Any:
    if type(values) is list:
        return values
    return values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else list(values)


def _without(cells: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    kept = cells.undecoded() if isinstance(cells, MediaRow) else dict(cells)
    for name in names:
        kept.pop(name, None)
    return kept
