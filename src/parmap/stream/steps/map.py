"""`map`: what the function returns is laid over its input, less `remove_columns`, as in HF's streams."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from parmap.errors import SchemaError
from parmap.stream.core.media import MediaRow, decoded_column
from parmap.stream.core.rows import Row, Rows, Stored, as_columns, as_dicts, from_columns
from parmap.stream.steps.function import Call, CallInput, FunctionOperation
from parmap.table.convert.decode import quote_kept
from parmap.table.features import Feature, Features, List
from parmap.table.formatting import with_hf_schema
from parmap.table.table import Table
from parmap.transform.access import row_access
from parmap.transform.copies import copied_arrow, copy_cells, exact_copy
from parmap.transform.formatted import picked_columns, restored_frame, table_of, unchanged_columns
from parmap.transform.returned import as_table, column_length, common_length, not_a_row


@dataclass(frozen=True, eq=False)
class Map(FunctionOperation):
    json: Mapping[str, Feature] | None = None
    """The input's columns that hold Json, where `features` are given."""

    def features(self, before: Features | None) -> Features | None:
        return None

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return _without(before, self.spec.remove_columns)

    def plain_call(self, function: Callable[..., Any]) -> Call | None:
        if self.json:
            return None
        removed, finish, reached = self.spec.remove_columns, self.finish, self._reachable

        def call(row: Row, position: int) -> Any:
            output = function(given := row.copy())
            if type(output) is not dict or output is given:
                return finish(CallInput(row, row, (given,), position), output)
            if removed:
                for name in removed:
                    row.pop(name, None)
            row.update(output)
            return copy_cells(row, row if reached is None else reached | output, exact_copy)

        return call

    def finish(self, shown: CallInput, output: Any) -> Any:
        removed = self.spec.remove_columns
        if output is None:
            output = {}
        elif not isinstance(output, Mapping):
            return self._from_table(shown, output)
        elif any(output is argument for argument in shown.arguments):
            output = _without(output, self._removed_from_returned)
        elif isinstance(output, MediaRow):
            output = output.undecoded()
        cells = shown.cells or (as_columns(shown.source) if self.spec.batched else {})
        # A row's cell that holds the Series of a frame is another value than the row had.
        if shown.before is not None and (self.spec.batched or not self.presenter.format.is_table):
            unchanged = unchanged_columns(output, shown.before, cells.get)
            picked = picked_columns(output, shown.before, cells.get, unchanged) if self.spec.batched else {}
            output = {**output, **picked, **{name: cells[source] for name, source in unchanged.items()}}
        old, cells = cells, _without(cells, removed)
        if not self.spec.batched:
            return self._quoted(self._lay(cells, output), old, self.json)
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
        output = {name: _as_list(values) for name, values in output.items()}
        return from_columns(self._quoted(self._lay(cells, output), old, self.json))

    def _quoted(
        self, cells: dict[str, Any], old: dict[str, Any], sources: Mapping[str, Feature] | None
    ) -> dict[str, Any]:
        """Keep the cast to `features` from parsing the strings that were values of Json already."""
        for name, source in sources.items() if sources else ():
            if name in cells and (target := (self.spec.features or Features()).get(name)) is not None:
                features = (List(source), List(target)) if self.spec.batched else (source, target)
                cells[name] = quote_kept(cells[name], old.get(name), *features)
        return cells

    @cached_property
    def _reachable(self) -> dict[str, Any] | None:
        """The columns whose values the function gets hold of, or None if that may be any."""
        if self.spec.input_columns is not None:
            return dict.fromkeys(self.spec.input_columns)
        access = row_access(self.spec.function)
        return None if access is None else dict.fromkeys(access.reads)

    @cached_property
    def _removed_from_returned(self) -> list[str]:
        """No row can tell whether others will give a removed column in a new dict, unless `features` list it."""
        return [name for name in self.spec.remove_columns if name not in (self.spec.features or ())]

    def _lay(self, cells: dict[str, Any], output: Mapping[str, Any]) -> dict[str, Any]:
        """Lay an output over its input, and copy all that the function may fill again while the row waits."""
        names = cells if self._reachable is None else self._reachable.copy()
        for name, value in output.items():
            if name not in cells or value is not cells[name]:
                cells[name] = names[name] = value
        return copy_cells(cells, names, exact_copy)

    def _input_column(self, shown: CallInput, name: str) -> pa.Table:
        if not shown.cells:
            return with_hf_schema(shown.source.table.select([name]), shown.source.features)
        values = shown.cells[name] if self.spec.batched else [shown.cells[name]]
        return table_of(name, decoded_column(values), self.presenter.features)

    def _from_table(self, shown: CallInput, output: Any) -> Row | Rows:
        if shown.before is not None:
            output = restored_frame(output, shown.before, partial(self._input_column, shown))
        if (arrow := as_table(output)) is None:
            raise not_a_row(output, self.where(shown))
        arrow = copied_arrow(arrow)
        if not self.presenter.format.is_table:
            table = Table.from_arrow(arrow)
            columns = as_columns(Stored(table.to_arrow(), table.features))
            cells = columns if self.spec.batched else self._only_row(from_columns(columns), shown)
            return self.finish(shown._replace(before=None), cells)  # type: ignore[no-any-return]
        # Under a table format the function is given all columns, and returns all that it wants to keep.
        table = Table.from_arrow(arrow.drop_columns([n for n in self.spec.remove_columns if n in arrow.column_names]))
        rows: Rows = Stored(table.to_arrow(), table.features) if table.column_names else []
        if self.spec.batched:
            return rows
        return self._quoted(row := self._only_row(as_dicts(rows), shown), row, table.features)

    def _only_row(self, rows: list[Row], shown: CallInput) -> Row:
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


def _without(cells: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    kept = cells.undecoded() if isinstance(cells, MediaRow) else dict(cells)
    for name in names:
        kept.pop(name, None)
    return kept
