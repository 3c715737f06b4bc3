"""Works out what a map's calls changed, from what they returned and what they did to their rows.

The rules are HF's. A returned dict is laid over the row as the function left it. A returned table replaces the row.
None means no change, whatever was done to the row. `remove_columns` applies to the row, also when the row itself is
returned, but not to the keys of another dict.

So a removed column is in the result if any call gives it in another dict. Rows that were returned themselves then keep
the value that was assigned to them. No worker knows whether some other call will give the column, so it stores those
values and marks the column as dropped. They show only if another output holds the column without that mark.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.errors import SchemaError
from parmap.table.convert.casting import cast_array
from parmap.table.convert.decode import holds_json, quote_kept
from parmap.table.convert.encode import check_row_keys, encode, infer
from parmap.table.convert.type_stats import TypeStats, ValueStats, leaf
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Features, List, Value, arrow_type
from parmap.table.output import Output, declared_array
from parmap.table.storage.stores import InMemory
from parmap.transform.access import row_access
from parmap.transform.chunks import InputChunk
from parmap.transform.returned import as_table, check_name, column_length, common_length, not_a_row
from parmap.transform.rows import UNREAD, View
from parmap.transform.spec import Spec

_GONE: Any = object()
_NO_CHANGE: dict[str, Any] = {}
_TEXT_FORMS = (Value("string"), Value("large_string"))


class Collector:
    """Turns calls into `Output`. With `merges` off, as under the arrow and pandas formats, a dict replaces the row."""

    def __init__(self, spec: Spec, features: Features, *, merges: bool) -> None:
        self._features, self._declared, self._merges = features, spec.features, merges
        self._removed = frozenset(spec.remove_columns)
        self.base = dict.fromkeys(name for name in features if name not in self._removed)
        self._previous = spec.previous(features)
        declared = spec.features
        self._recast = [name for name in self.base if declared is not None and declared.get(name) != features[name]]
        self._json = {name for name in declared or () if name in features and holds_json(features[name])}
        self.revivable = _revivable(spec)
        """The removed columns that some calls may assign in their returned row, and others give in a new dict."""
        self._ignored_if_returned = self._removed - self.revivable
        self._uneven_keys: set[str] = set()

    def rows(
        self, chunk: InputChunk, offsets: Sequence[int], rows: Sequence[Any] | None, outputs: list[Any], *, edited: bool
    ) -> Iterator[Output]:
        """Collect unbatched calls at `offsets` of the chunk. `rows` is None where changes to them do not count."""
        types = set(map(type, outputs))
        if types <= {type(None)}:
            yield from [self.unchanged(chunk, offsets)] if offsets else []
            return
        if not self._merges or not all(issubclass(type_, Mapping | None) for type_ in types):
            yield from self._one_by_one(chunk, offsets, rows, outputs)
            return
        ignored: frozenset[str] = frozenset()
        if rows is not None and all(map(is_, outputs, rows)) and (types == {dict} or not edited):
            patches, ignored = outputs if edited else [], self._ignored_if_returned
        elif types == {dict} and not edited and not (rows and self._removed and any(map(is_, outputs, rows))):
            patches = outputs
        else:
            patches = list(map(self._patch, [None] * len(outputs) if rows is None else rows, outputs))
        silent = [i for i, output in enumerate(outputs) if output is None] if type(None) in types else []
        build = partial(self._from_patches, chunk, offsets, patches, silent, counts=rows is not None)
        yield self._with_assigned(build, ignored, patches, outputs, rows) if edited else build(ignored)

    def rows_by_shape(
        self, chunk: InputChunk, offsets: Sequence[int], rows: Sequence[Any] | None, outputs: list[Any], *, edited: bool
    ) -> Iterator[Output]:
        """Collect apart the calls that set other columns or dtypes, so that no output owes anything to another row."""
        groups: dict[object, list[int]] = {}
        for index, (row, output) in enumerate(zip(rows or repeat(None), outputs, strict=False)):
            shape: object = type(output)
            if isinstance(output, Mapping):
                patch = self._patch(row, output) if edited or type(output) is not dict else output
                dtypes = [value is _GONE or getattr(value, "dtype", None) for value in patch.values()]
                shape = shape, output is row, isinstance(output, View) or len(output), *patch, *map(str, dtypes)
            groups.setdefault(shape, []).append(index)
        if len(groups) == 1:
            yield from self.rows(chunk, offsets, rows, outputs, edited=edited)
            return
        for indices in groups.values():
            some, answers = [offsets[i] for i in indices], [outputs[i] for i in indices]
            yield from self.rows(chunk, some, rows and [rows[i] for i in indices], answers, edited=edited)

    def has_uneven_keys(self, outputs: Sequence[Output]) -> bool:
        """Tell whether rows differ in their keys, at any depth. The order of the keys is then that of the rows."""
        nodes = [column.stats.node for output in outputs for column in output.columns.values()]
        for node in nodes:
            nodes += [*filter(None, [node.item]), *(node.fields or {}).values()]
        return bool(self._uneven_keys) or any(node.ragged for node in nodes)

    def batch(self, chunk: InputChunk, batch: Any, output: Any, where: str) -> Output:
        """Collect one batched call. `batch` is None where changes to it do not count."""
        offsets = range(len(chunk.rows))
        if output is None:
            return self.unchanged(chunk, offsets)
        if not isinstance(output, Mapping):
            return self._from_table(chunk, offsets, output, where)
        patch = self._patch(batch, output)
        if not self._merges:
            patch = dict.fromkeys(self.base, _GONE) | patch
        for name in chunk.may_have_changed() if batch is not None else ():
            if name in self.base and name not in patch:
                patch[name] = chunk.current(name)
        build = partial(self._from_batch, chunk, patch, where)
        return self._with_assigned(build, frozenset(), [patch], [output], [batch])

    def _with_assigned(
        self,
        build: Callable[[frozenset[str]], Output],
        ignored: frozenset[str],
        patches: Sequence[Mapping[str, Any]],
        outputs: Sequence[Any],
        rows: Sequence[Any] | None,
    ) -> Output:
        """Build an output without the `ignored` columns, and mark the removed ones that only returned rows hold."""
        held = self.revivable and self.revivable.intersection(chain.from_iterable(patches))
        if not held or self._declared is not None or rows is None:
            return build(ignored)
        others = (new for new, row in zip(outputs, rows, strict=True) if new is not row and not isinstance(new, View))
        assigned = held.difference(*(output for output in others if output is not None))
        try:
            output = build(ignored)
        except SchemaError:
            if not assigned:
                raise
            # A function may leave anything in a column that is removed.
            output = build(ignored | assigned)
        output.dropped |= assigned
        return output

    def _from_batch(self, chunk: InputChunk, patch: dict[str, Any], where: str, ignored: frozenset[str]) -> Output:
        offsets = range(len(chunk.rows))
        dropped = {name for name, values in patch.items() if values is _GONE}
        columns = {name: values for name, values in patch.items() if values is not _GONE and name not in ignored}
        unchanged = [name for name, values in columns.items() if self._is_input(chunk, name, values, offsets)]
        for name in unchanged:
            del columns[name]
        # As in {"labels": batch["input_ids"].copy()}. A feature that guides the conversion may treat arrays otherwise.
        for name in columns.keys() - self._previous.keys() if unchanged and self._declared is None else ():
            twins = (chunk.as_arrays(source, columns[name]) for source in unchanged)
            columns[name] = next(filter(None, twins), columns[name])
        kept = [name for name in self.base if name not in dropped and name not in columns]
        lengths = {name: column_length(name, values, where) for name, values in columns.items()}
        count = common_length(lengths, kept, len(offsets), where)
        row_of = self._row_of(chunk, offsets, count)
        for name in self._json.intersection(columns):
            source, target = self._features[name], self._declared_feature(name, where)
            columns[name] = quote_kept(columns[name], chunk.stored(name), List(source), List(target))
        arrays = {name: self._encoded(name, values, row_of, where) for name, values in columns.items()}
        return self._output(chunk, offsets, count, arrays, dropped)

    def columns(self, chunk: InputChunk, columns: Mapping[str, Any]) -> Output:
        """Collect whole columns that stand for Python's values: lists, arrays of numbers, or Arrow's strings."""
        offsets, start = range(len(chunk.rows)), chunk.rows[0]
        row_of, arrays = self._row_of(chunk, offsets, len(offsets)), {}
        for name, values in columns.items():
            previous = self._previous.get(name)
            if isinstance(values, pa.Array):
                form = Value("string") if previous is None else previous
                if self._declared is None and form in _TEXT_FORMS:
                    array = values if values.type == arrow_type(form) else values.cast(arrow_type(form))
                    arrays[name] = TypedArray(array, TypeStats(leaf("str", ValueStats(start)), (form,), inferred=True))
                    continue
                values = values.to_pylist()
            elif isinstance(values, np.ndarray) and (self._declared or not isinstance(previous, Value | None)):
                values = values.tolist()
            arrays[name] = self._encoded(name, values, row_of, f"row {start:,}")
        return self._output(chunk, offsets, len(offsets), arrays, set())

    def unchanged(self, chunk: InputChunk, offsets: Sequence[int]) -> Output:
        output = self._output(chunk, offsets, len(offsets), {}, set())
        output.returned = self._declared is not None
        return output

    def _is_input(self, chunk: InputChunk, name: str, values: Any, offsets: Sequence[int]) -> bool:
        return name in self.base and type(values) is list and chunk.is_input(name, values, offsets)

    def _patch(self, row: Any, output: Any) -> dict[str, Any]:
        """Return the columns that one call set or deleted."""
        if output is None:
            return _NO_CHANGE
        patch = {} if row is None else self._changes(row, self._ignored_if_returned if output is row else self._removed)
        if isinstance(output, View) and output is not row:
            if output._chunk is not getattr(row, "_chunk", None) or output._index != row._index:
                return patch | {name: output[name] for name in output if name not in self._removed}
            changes = self._changes(output, self._ignored_if_returned)
            patch.update((name, value) for name, value in changes.items() if value is not _GONE)
        elif output is not row:
            patch.update(output)
        return patch

    def _changes(self, row: Any, ignored: frozenset[str]) -> dict[str, Any]:
        own = row if type(row) is dict else row._own
        if own is None:
            return {}
        changes = {name: value for name, value in own.items() if value is not UNREAD and name not in ignored}
        if own is not row and not own.keys() >= self.base.keys():
            changes.update((name, _GONE) for name in self.base if name not in own)
        return changes

    def _from_patches(
        self,
        chunk: InputChunk,
        offsets: Sequence[int],
        patches: list[dict[str, Any]],
        silent: list[int],
        ignored: frozenset[str],
        *,
        counts: bool,
    ) -> Output:
        def kept_values(name: str) -> list[Any]:
            values = chunk.current(name) if counts else chunk.stored(name)
            values = list(map(values.__getitem__, offsets))
            if silent and counts and not chunk.is_input(name, values, offsets):
                pristine = chunk.stored(name)
                for index in silent:
                    values[index] = pristine[offsets[index]]
            return values

        columns, dropped = {}, set()
        for name, values in _transpose(patches, ignored, self._uneven_keys):
            if isinstance(values, _Sparse):
                fill = kept_values(name) if name in self.base else repeat(None)
                values = [kept if value is UNREAD else value for value, kept in zip(values, fill, strict=False)]
            if name in self.base and any(map(is_, values, repeat(_GONE))):
                if all(map(is_, values, repeat(_GONE))):
                    dropped.add(name)
                    continue
                values = [None if value is _GONE else value for value in values]
            columns[name] = chunk.stored_if_unchanged(name, values, offsets) if name in self.base else values
        for name in chunk.may_have_changed() if counts else ():
            if name not in columns and name not in dropped:
                columns[name] = kept_values(name)
        row_of, arrays = self._row_of(chunk, offsets, len(offsets)), {}
        for name, values in columns.items():
            if not self._is_input(chunk, name, values, offsets):
                first = next((i for i, patch in enumerate(patches) if name in patch), 0)
                where = f"row {row_of(first):,}"
                if name in self._json:
                    old, pair = chunk.stored(name), (self._features[name], self._declared_feature(name, where))
                    values = [quote_kept(value, old[at], *pair) for value, at in zip(values, offsets, strict=True)]
                arrays[name] = self._encoded(name, values, row_of, where)
        return self._output(chunk, offsets, len(offsets), arrays, dropped)

    def _one_by_one(
        self, chunk: InputChunk, offsets: Sequence[int], rows: Sequence[Any] | None, outputs: list[Any]
    ) -> Iterator[Output]:
        for index, (offset, output) in enumerate(zip(offsets, outputs, strict=True)):
            where = f"row {chunk.rows[offset]:,}"
            if output is None or (self._merges and isinstance(output, Mapping)):
                yield from self.rows(chunk, [offset], rows and [rows[index]], [output], edited=True)
            elif isinstance(output, Mapping):
                patch = dict.fromkeys(self.base, _GONE) | dict(output)
                yield self._from_patches(chunk, [offset], [patch], [], frozenset(), counts=False)
            else:
                result = self._from_table(chunk, [offset], output, where)
                if result.count != 1:
                    raise SchemaError(
                        f"The function returned a table of {result.count:,} rows at {where}. "
                        "Pass batched=True to change the number of rows."
                    )
                yield result

    def _from_table(self, chunk: InputChunk, offsets: Sequence[int], output: Any, where: str) -> Output:
        if (table := as_table(output)) is None:
            raise not_a_row(output, where)
        if len(set(table.column_names)) < table.num_columns:
            raise SchemaError(f"The function returned a table with a repeated column at {where}: {table.column_names}.")
        row_of = self._row_of(chunk, offsets, table.num_rows)
        arrays = {name: self._encoded(name, table[name], row_of, where) for name in table.column_names}
        return self._output(chunk, offsets, table.num_rows, arrays, self.base.keys() - arrays.keys())

    @staticmethod
    def _row_of(chunk: InputChunk, offsets: Sequence[int], count: int) -> Callable[[int], int]:
        """Where a batch changed its number of rows, the best that can be said of a value is its batch."""
        rows = chunk.rows
        return (lambda index: rows[offsets[index]]) if count == len(offsets) else (lambda _: rows[offsets[0]])

    def _encoded(self, name: str, values: Any, row_of: Callable[[int], int], where: str) -> TypedArray:
        check_name(name, where)
        if self._declared is None:
            return infer(values, column=name, row_of=row_of, previous=self._previous.get(name))
        feature = self._declared_feature(name, where)
        return declared_array(encode(values, feature, column=name, row_of=row_of), feature)

    def _declared_feature(self, name: str, where: str) -> Any:
        assert self._declared is not None
        if name not in self._declared:
            raise SchemaError(
                f"The result has the column {name!r} at {where}, but features= lists only {list(self._declared)}. "
                "Add it there, or name it in remove_columns."
            )
        return self._declared[name]

    def _output(
        self, chunk: InputChunk, offsets: Sequence[int], count: int, arrays: dict[str, TypedArray], dropped: set[str]
    ) -> Output:
        start, stop = chunk.rows[offsets[0]], chunk.rows[offsets[-1]] + 1
        rows = None if len(offsets) == stop - start else np.array([chunk.rows[at] for at in offsets], dtype=np.int64)
        for name in self._recast:
            if name not in arrays and name not in dropped:
                feature = self._declared_feature(name, f"row {start:,}")
                array = chunk.arrow(name)
                kept = InMemory(array, array.type).read(np.array(offsets, dtype=np.int64))
                row_of = self._row_of(chunk, offsets, len(offsets))
                array = cast_array(pa.chunked_array(kept), self._features[name], feature, column=name, row_of=row_of)
                arrays[name] = declared_array(array, feature)
        return Output(start, stop, count, arrays, frozenset(dropped), rows)


def _revivable(spec: Spec) -> frozenset[str]:
    if not spec.remove_columns or spec.input_columns is not None:
        return frozenset()
    access = row_access(spec.function)
    if access is not None and not (access.writes and access.returns and access.returns_other):
        return frozenset()
    return frozenset(name for name in spec.remove_columns if spec.features is None or name in spec.features)


class _Sparse(list[Any]):
    """A column that some rows lack."""


def _transpose(patches: list[dict[str, Any]], ignored: frozenset[str], seen: set[str]) -> list[tuple[str, list[Any]]]:
    if not patches:
        return []
    if sum(map(len, patches)) == len(patches[0]) * len(patches):
        try:
            return [(name, list(map(itemgetter(name), patches))) for name in patches[0] if name not in ignored]
        except KeyError:
            pass
    names = [name for name in dict.fromkeys(chain.from_iterable(patches)) if name not in ignored]
    check_row_keys(patches, names, seen)
    return [(name, _Sparse([patch.get(name, UNREAD) for patch in patches])) for name in names]
