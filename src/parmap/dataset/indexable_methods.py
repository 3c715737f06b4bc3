"""`Dataset.from_indexable`: a dataset that is only positions in a user's object until its values are needed.

A map or filter runs on a table of those positions, with a function that first reads the items. So it gets every
promise of the engine, and the object is read in the workers. What needs whole columns stores the rows first, once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from parmap.dataset.access.reading import RowReader
from parmap.dataset.compute.mapping import Caching
from parmap.dataset.methods import DatasetMethods, digest_or_unique
from parmap.errors import SchemaError
from parmap.execution import RunOptions
from parmap.execution.worker.calls import is_async
from parmap.table.arrow.arrays import arrow_to_numpy, numpy_to_arrow
from parmap.table.convert.encode import columns_of_rows, encode_column
from parmap.table.features import Feature, Features, Json
from parmap.table.formatting import Format
from parmap.table.storage.stores import RowOrder, Rows, as_positions, digest_of
from parmap.table.table import Table
from parmap.transform.access import row_access
from parmap.transform.copies import copy_cells, exact_copy
from parmap.transform.formatted import before_call, picked_columns, restored_frame, table_of, unchanged_columns
from parmap.transform.spec import Spec

_POSITION = "parmap:position"


@dataclass(frozen=True)
class _Items:
    """Reads an object's items as rows."""

    obj: Any
    keys: Mapping[str, str] | None = None
    """The item's key for each column, once some are selected, dropped or renamed."""
    known: frozenset[str] | None = None
    """The keys that were kept or dropped. Others, which the first item lacks, are columns too. None after a select."""

    def row(self, position: int) -> dict[str, Any]:
        item = self.obj[position]
        if isinstance(item, Mapping):
            row = dict(item)
        elif isinstance(item, tuple):
            row = dict(zip(getattr(item, "_fields", map(str, range(len(item)))), item, strict=True))
        else:
            row = {"item": item}
        if self.keys is None:
            return row
        named = {name: row.get(key) for name, key in self.keys.items()}
        if self.known is None or self.known.issuperset(row):
            return named
        late = {key: value for key, value in row.items() if key not in self.known}
        if taken := [key for key in late if key in named]:
            raise SchemaError(f"Item {position:,} has the key {taken[0]!r}, which another column was renamed to.")
        return named | late

    def batch(self, positions: Sequence[int]) -> dict[str, list[Any]]:
        return columns_of_rows(map(self.row, positions))


class IndexableMethods(DatasetMethods):
    def __init__(self, obj: Any) -> None:
        if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")) or isinstance(obj, str | bytes):
            raise TypeError(
                f"from_indexable() needs an object with __len__ and __getitem__, not {type(obj).__name__}. "
                "For rows that come in sequence, use from_generator()."
            )
        self._items = _Items(obj)
        self._order = RowOrder(range(len(obj)))
        self._describe(None, None)

    @cached_property
    def _table(self) -> Table:  # type: ignore[override]
        return self.with_format(None).map(desc="Reading the object")._table

    @cached_property
    def _first_row(self) -> dict[str, Any]:
        return self._items.row(int(self._order.rows[0])) if len(self) else {}

    @property
    def cache_files(self) -> list[dict[str, str]]:
        return []

    def cleanup_cache_files(self) -> int:
        return 0

    def __len__(self) -> int:
        return len(self._order.rows)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_table", "_first_row")}

    def _names(self) -> list[str]:
        return list(self._first_row if self._items.keys is None else self._items.keys)

    def _features(self) -> Features:
        if "_table" in vars(self):
            return self._table.features
        return Features({name: _likely_feature(name, self._first_row.get(name)) for name in self._names()})

    def _changed(self, items: _Items, order: RowOrder, format: Format) -> Self:
        dataset = type(self).__new__(type(self))
        dataset._describe(self._info, self._split)
        dataset._items, dataset._order, dataset._format = items, order, format
        return dataset

    def _pick(self, rows: Rows) -> Self:
        return self._changed(self._items, RowOrder(self._order.pick(rows)), self._format)

    def _project(self, names: Sequence[str]) -> Self:
        items = replace(self._items_named({name: name for name in names}), known=None)
        return self._changed(items, self._order, self._format.carried(self._names(), names))

    def _drop(self, names: Collection[str]) -> Self:
        kept = {name: name for name in self._names() if name not in names}
        return self._changed(self._items_named(kept), self._order, self._format.carried(self._names(), kept))

    def _rename(self, mapping: Mapping[str, str]) -> Self:
        items = self._items_named({mapping.get(name, name): name for name in self._names()})
        return self._changed(items, self._order, self._format.renamed(mapping))

    def _items_named(self, names: Mapping[str, str]) -> _Items:
        keys = self._items.keys or {}
        known = frozenset(self._names()) if self._items.keys is None else self._items.known
        return _Items(self._items.obj, {new: keys.get(old, old) for new, old in names.items()}, known)

    def _columns(self, names: Sequence[str]) -> Table:
        return self._table if "_table" in vars(self) else self._project(names)._table

    def _new_reader(self, format: Format) -> RowReader:
        return _ItemReader(self._items, self._order, format)

    def _head(self, count: int) -> list[dict[str, Any]]:
        return list(self.with_format(None).take(count))

    def _parmap_fingerprint_(self) -> str:
        return digest_of([digest_or_unique(self._items), self._order.token, self._format_digest()])

    def _transform(self, spec: Spec, options: RunOptions, caching: Caching, desc: str) -> Any:
        if spec.input_columns or spec.remove_columns:
            spec.check_columns(self._names())
        format = self._format
        if format.columns is not None:
            format = replace(format, columns=spec.input_columns, output_all_columns=False)
        call_type = _ReadAndAwait if is_async(spec.function) else _ReadAndCall
        call = call_type(
            self._items,
            format,
            spec.function,
            spec.batched,
            spec.is_filter,
            spec.input_columns,
            spec.remove_columns,
        )
        positions = self._from_table(
            Table.from_arrow(pa.table({_POSITION: numpy_to_arrow(as_positions(self._order.rows))}))
        )
        spec = replace(
            spec, function=call, input_columns=(_POSITION,), remove_columns=() if spec.is_filter else (_POSITION,)
        )
        done = positions._transform(spec, options, caching, desc)
        if spec.is_filter:
            result = self._changed(self._items, RowOrder(arrow_to_numpy(done._table.read(_POSITION))), self._format)
        else:
            result = self._from_table(done._table, self._info, self._split)
            result._exports = done._exports
            if self._format.columns is None:
                result._format = self._format
            else:
                result._format = self._format.carried(self._names(), done.column_names)
        result._report = done._report
        return result


def _likely_feature(name: str, value: object) -> Feature:
    try:
        return encode_column([value], column=name)[1]
    except SchemaError:
        # Rows are handed over as they are, so they may hold objects that no feature describes.
        return Json()


@dataclass
class _ItemReader:
    items: _Items
    order: RowOrder
    format: Format

    def __post_init__(self) -> None:
        self.size = len(self.order.rows)

    def row(self, row: int) -> Any:
        return self.format.row_values(self.items.row(int(self.order.rows[row])), None)

    def batch(self, rows: Rows) -> Any:
        return self.format.values(self.items.batch(np.asarray(self.order.pick(rows)).tolist()), None)

    def rows(self) -> Iterator[Any]:
        return map(self.row, range(self.size))

    def cells(self, name: str) -> Iterator[Any]:
        return (row.get(name) for row in self.rows())


@dataclass(frozen=True)
class _Call:
    """A user's function, as a function of a position or a batch of them."""

    items: _Items
    format: Format
    function: Callable[..., Any]
    batched: bool
    is_filter: bool
    input_columns: tuple[str, ...] | None
    remove_columns: tuple[str, ...]

    def _read(self, position: Any) -> tuple[dict[str, Any], list[Any], Any]:
        """Return the row or batch, the arguments that the function gets for it, and a copy if they are formatted."""
        stored = self.items.batch(position) if self.batched else self.items.row(position)
        # What the function edits must reach neither the user's object, nor the result of a call that returns None.
        access = None if self.input_columns else row_access(self.function)
        shown: Any = copy_cells(dict(stored), access.reads if access else self.input_columns or stored, exact_copy)
        if self.format.type is not None:
            shown = (self.format.values if self.batched else self.format.row_values)(shown, None)
        arguments = [shown] if self.input_columns is None else [shown[name] for name in self.input_columns]
        return stored, arguments, None if self.is_filter else before_call(self.format, shown)

    def _result(self, stored: dict[str, Any], arguments: list[Any], before: Any, output: Any) -> Any:
        if self.is_filter:
            return output
        if not (output is None or isinstance(output, Mapping)):
            if before is None:
                return output
            return restored_frame(output, before, lambda n: table_of(n, stored[n] if self.batched else [stored[n]]))
        if output is not None and self.format.type is None and self.input_columns is None:
            stored = arguments[0]
        unchanged = unchanged_columns(output, before, stored.get) if output and before is not None else {}
        restored = {name: stored[old] for name, old in unchanged.items() if self.batched or not self.format.is_table}
        if output and before is not None and self.batched:
            restored |= picked_columns(output, before, stored.get, unchanged)
        for name in self.remove_columns:
            stored.pop(name, None)
            if output is arguments[0] and isinstance(output, MutableMapping):
                output.pop(name, None)
        return {**stored, **{name: restored.get(name, value) for name, value in (output or {}).items()}}


class _ReadAndCall(_Call):
    def __call__(self, position: Any, /, *more: Any, **keywords: Any) -> Any:
        stored, arguments, before = self._read(position)
        return self._result(stored, arguments, before, self.function(*arguments, *more, **keywords))


class _ReadAndAwait(_Call):
    async def __call__(self, position: Any, /, *more: Any, **keywords: Any) -> Any:
        stored, arguments, before = self._read(position)
        return self._result(stored, arguments, before, await self.function(*arguments, *more, **keywords))
