"""Takes a table's rows through a formula, in chunks as large as the processor's cache allows."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.errors import SchemaError
from parmap.shortcuts.formula import machine, operations
from parmap.shortcuts.formula.machine import KEPT, ROW, Branch, InputRows
from parmap.shortcuts.formula.reading import Formula
from parmap.shortcuts.formula.values import ATOMS, DTYPES, ArrowVector, NeedsCallsError, each
from parmap.table.features import ClassLabel, Feature, LargeList, List, Value, arrow_type, contains
from parmap.table.output import Output
from parmap.transform.chunks import ColumnReader, InputChunk, InputColumns
from parmap.transform.collect import Collector
from parmap.transform.returned import kept_rows
from parmap.transform.spec import Spec

_CHUNK_BYTES = 1 << 20
_CHUNK_ROWS = 1 << 15
_FIRST_CHUNK_ROWS = 1024
_SAMPLE_ROWS = 16
# Reading copies the rows of a shuffled table, before their size is known.
_READ_ROWS = 4096
# Beyond the rows that it computed, so many may need real calls before the formula is given up.
_WASTED_ROWS = 4096
# Python's own operations raise these, where the function would have raised too.
_FAULTS = (NeedsCallsError, SchemaError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class FormulaShortcut:
    """One process's part in a map or filter whose function is a formula."""

    reason = "the function ran as a formula, on whole columns (shortcuts=False calls it for each row)"

    def __init__(self, formula: Formula, spec: Spec, source: ColumnReader) -> None:
        self._formula, self._spec = formula, spec
        self._collector = Collector(spec, source.features, merges=True)
        self._inputs = InputColumns.of(source, ())
        self._chunk_rows = 0
        self._rows_to_waste = _WASTED_ROWS
        self._refused = range(0)

    def step(self, start: int, stop: int) -> Output | None:
        """Compute a chunk of the rows from `start` on, or return None if the first of them needs a real call."""
        if start in self._refused or self._rows_to_waste < 0:
            return None
        size = self._chunk_rows or self._first_size(start, stop)
        chunk = InputChunk(self._inputs, rows := range(start, min(start + size, stop)))
        try:
            with np.errstate(all="ignore"):
                output = self._compute(chunk)
        except _FAULTS:
            self._refused, self._rows_to_waste = rows, self._rows_to_waste - len(chunk.rows)
            return None
        self._rows_to_waste += len(chunk.rows)
        written = sum(column.array.nbytes for column in output.columns.values())
        most = min(max(64 * len(chunk.rows), self._chunk_rows), _CHUNK_ROWS)
        self._chunk_rows = _rows_for((chunk.nbytes + written) / len(chunk.rows), most)
        return output

    def _first_size(self, start: int, stop: int) -> int:
        source = self._inputs.source
        names = (self._formula.columns & self._inputs.names.keys()) - self._inputs.media
        if stop - start <= 8 * _SAMPLE_ROWS or all(_has_one_size(source.features[name]) for name in names):
            return _rows_for(8 * len(names), _CHUNK_ROWS)
        size = sum(source.read(name, range(start, start + _SAMPLE_ROWS)).nbytes for name in names)
        return _rows_for(size / _SAMPLE_ROWS, _FIRST_CHUNK_ROWS)

    def _compute(self, chunk: InputChunk) -> Output:
        formula, rows, inputs = self._formula, chunk.rows, self._inputs
        variables = dict(formula.variables)
        if formula.index is not None:
            variables[formula.index] = np.arange(rows[0], rows[-1] + 1, dtype=np.int64)
        given = InputRows(len(rows), inputs.names, cache(partial(_cells, chunk)), bool(inputs.media))
        ends = list(machine.run(formula.program, Branch(given, variables)))
        branches = [branch for branch, _ in ends]
        if self._spec.is_filter:
            return kept_rows(rows[0], _merged(branches, [operations.truth(answer) for _, answer in ends]))
        patches = [self._patch(branch, answer) for branch, answer in ends]
        if any(list(patch) != list(patches[0]) for patch in patches):
            raise NeedsCallsError
        columns = {}
        for name in patches[0]:
            parts = [patch[name] for patch in patches]
            if name not in self._collector.base or not all(map(partial(_is_input, name), branches, parts)):
                columns[name] = _merged(branches, parts)
        return self._collector.columns(chunk, columns)

    def _patch(self, branch: Branch, answer: Any) -> dict[str, Any]:
        """Return the columns that the calls set, by the rules in `collect.py`."""
        if answer is not ROW and type(answer) is not dict:
            raise NeedsCallsError
        if answer is ROW and not self._collector.revivable.isdisjoint(branch.edits):
            raise NeedsCallsError
        edits = {name: value for name, value in branch.edits.items() if name not in self._spec.remove_columns}
        return edits if answer is ROW else edits | answer


def _rows_for(row_bytes: float, most: int) -> int:
    return max(1, min(most, int(_CHUNK_BYTES / (row_bytes + 1))))


def _is_opaque(feature: Feature) -> bool:
    """Tell whether the function would see other values than the stored ones, as with Json and media."""
    return not isinstance(feature, Value | ClassLabel | List | LargeList | dict)


def _has_one_size(feature: Feature) -> bool:
    return bool(pa.types.is_primitive(arrow_type(feature)))


def _cells(chunk: InputChunk, name: str) -> ArrowVector:
    if contains(chunk.inputs.source.features[name], _is_opaque):
        raise NeedsCallsError
    source, rows, chunks = chunk.inputs.source, range(chunk.rows[0], chunk.rows[-1] + 1), []
    step = len(rows) if _has_one_size(source.features[name]) else _READ_ROWS
    for start in range(0, len(rows), step):
        part = source.read(name, rows[start : start + step])
        chunk.nbytes += part.nbytes
        chunks += part.chunks
        # The rows have grown since the chunk's size was chosen, and real calls go in smaller chunks.
        if chunk.nbytes > 16 * _CHUNK_BYTES:
            raise NeedsCallsError
    return ArrowVector(chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks))


def _is_input(name: str, branch: Branch, value: Any) -> bool:
    return value is KEPT or (name in branch.read and value is branch.read[name])


def _merged(branches: Sequence[Branch], parts: Sequence[Any]) -> Any:
    """Return one column of all the branches' values: an array of numbers, Arrow's strings, or a list."""
    count, first = branches[0].input.count, parts[0]
    if len(parts) == 1 and type(first) in (np.ndarray, list):
        return first
    if len(parts) == 1 and type(first) is ArrowVector and first.is_text and first.positions is None:
        return first.array
    dtypes = {part.dtype if type(part) is np.ndarray else DTYPES.get(type(part)) for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    merged = np.empty(count, object if dtype is None else dtype)
    for branch, part in zip(branches, parts, strict=True):
        as_it_is = dtype is not None or type(part) in ATOMS
        values = part if as_it_is else np.fromiter(islice(each(part), branch.count), object, branch.count)
        merged[slice(None) if branch.positions is None else branch.positions] = values
    return merged.tolist() if dtype is None else merged
