"""Takes a table's rows through a formula, in strips as large as the processor's cache allows."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa

from parmap.errors import SchemaError
from parmap.shortcuts.formula import machine, operations
from parmap.shortcuts.formula.machine import KEPT, ROW, Input, Path
from parmap.shortcuts.formula.reading import Formula, read_formula
from parmap.shortcuts.formula.values import ATOMS, DTYPES, Cells, UnfitError, each
from parmap.table.features import ClassLabel, Feature, LargeList, List, Value, arrow_type, contains
from parmap.table.output import Output
from parmap.transform.collect import Collector
from parmap.transform.plan import Plan
from parmap.transform.returned import kept_rows
from parmap.transform.strip import Layout, Source, Strip

_STRIP_BYTES = 1 << 20
_STRIP_ROWS = 1 << 15
_FIRST_STRIP_ROWS = 1024
_SAMPLE_ROWS = 16
# Reading copies the rows of a shuffled table, before their size is known.
_READ_ROWS = 4096
# Beyond the rows that were fit, so many may be unfit before the formula is given up.
_PATIENCE_ROWS = 4096
# Python's own operations raise these, where the function would have raised too.
_FAULTS = (UnfitError, SchemaError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Sweep:
    """One process's part in a map or filter whose function is a formula."""

    def __init__(self, formula: Formula, plan: Plan, source: Source) -> None:
        self._formula, self._spec = formula, plan.spec
        self._collector = Collector(plan.spec, source.features, merges=True)
        self._layout = Layout.of(source, ())
        self._strip_rows = 0
        self._patience = _PATIENCE_ROWS
        self._unfit = range(0)

    @classmethod
    def of(cls, plan: Plan, source: Source) -> Self | None:
        """Return None if the function has to be called."""
        # Only a real call can be timed.
        formula = read_formula(plan.spec) if plan.format.is_plain and plan.timeout is None else None
        return None if formula is None else cls(formula, plan, source)

    def step(self, start: int, stop: int) -> Output | None:
        """Compute a strip of the rows from `start` on, or return None if the first of them needs a real call."""
        if start in self._unfit or self._patience < 0:
            return None
        size = self._strip_rows or self._first_size(start, stop)
        strip = Strip(self._layout, range(start, min(start + size, stop)))
        try:
            with np.errstate(all="ignore"):
                output = self._compute(strip)
        except _FAULTS:
            self._unfit, self._patience = strip.rows, self._patience - len(strip.rows)
            return None
        self._patience += len(strip.rows)
        written = sum(piece.array.nbytes for piece in output.columns.values())
        most = min(max(64 * len(strip.rows), self._strip_rows), _STRIP_ROWS)
        self._strip_rows = _rows_for((strip.nbytes + written) / len(strip.rows), most)
        return output

    def _first_size(self, start: int, stop: int) -> int:
        source = self._layout.source
        names = (self._formula.columns & self._layout.names.keys()) - self._layout.media
        if stop - start <= 8 * _SAMPLE_ROWS or all(_has_one_size(source.features[name]) for name in names):
            return _rows_for(8 * len(names), _STRIP_ROWS)
        size = sum(source.read(name, range(start, start + _SAMPLE_ROWS)).nbytes for name in names)
        return _rows_for(size / _SAMPLE_ROWS, _FIRST_STRIP_ROWS)

    def _compute(self, strip: Strip) -> Output:
        formula, rows, layout = self._formula, strip.rows, self._layout
        variables = dict(formula.variables)
        if formula.index is not None:
            variables[formula.index] = np.arange(rows.start, rows.stop, dtype=np.int64)
        given = Input(len(rows), layout.names, cache(partial(_cells, strip)), bool(layout.media))
        ends = list(machine.run(formula.program, Path(given, variables)))
        paths = [path for path, _ in ends]
        if self._spec.is_filter:
            return kept_rows(rows.start, _merged(paths, [operations.truth(answer) for _, answer in ends]))
        patches = [self._patch(path, answer) for path, answer in ends]
        if any(list(patch) != list(patches[0]) for patch in patches):
            raise UnfitError
        columns = {}
        for name in patches[0]:
            parts = [patch[name] for patch in patches]
            if name not in self._collector.base or not all(map(partial(_is_input, name), paths, parts)):
                columns[name] = _merged(paths, parts)
        return self._collector.columns(strip, columns)

    def _patch(self, path: Path, answer: Any) -> dict[str, Any]:
        """Return the columns that the calls set, by the rules in `collect.py`."""
        if answer is not ROW and type(answer) is not dict:
            raise UnfitError
        edits = {name: value for name, value in path.edits.items() if name not in self._spec.remove_columns}
        return edits if answer is ROW else edits | answer


def _rows_for(row_bytes: float, most: int) -> int:
    return max(1, min(most, int(_STRIP_BYTES / (row_bytes + 1))))


def _is_opaque(feature: Feature) -> bool:
    """Tell whether the function would see other values than the stored ones, as with Json and media."""
    return not isinstance(feature, Value | ClassLabel | List | LargeList | dict)


def _has_one_size(feature: Feature) -> bool:
    return bool(pa.types.is_primitive(arrow_type(feature)))


def _cells(strip: Strip, name: str) -> Cells:
    if contains(strip.layout.source.features[name], _is_opaque):
        raise UnfitError
    source, rows, chunks = strip.layout.source, strip.rows, []
    step = len(rows) if _has_one_size(source.features[name]) else _READ_ROWS
    for start in range(0, len(rows), step):
        part = source.read(name, rows[start : start + step])
        strip.nbytes += part.nbytes
        chunks += part.chunks
        # The rows have grown since the strip's size was chosen, and real calls go in smaller strips.
        if strip.nbytes > 16 * _STRIP_BYTES:
            raise UnfitError
    return Cells(chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks))


def _is_input(name: str, path: Path, value: Any) -> bool:
    return value is KEPT or (name in path.read and value is path.read[name])


def _merged(paths: Sequence[Path], parts: Sequence[Any]) -> Any:
    """Return one column of all the paths' values: an array of numbers, Arrow's strings, or a list."""
    count, first = paths[0].input.count, parts[0]
    if len(parts) == 1 and type(first) in (np.ndarray, list):
        return first
    if len(parts) == 1 and type(first) is Cells and first.is_text and first.positions is None:
        return first.array
    dtypes = {part.dtype if type(part) is np.ndarray else DTYPES.get(type(part)) for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    merged = np.empty(count, object if dtype is None else dtype)
    for path, part in zip(paths, parts, strict=True):
        as_it_is = dtype is not None or type(part) in ATOMS
        values = part if as_it_is else np.fromiter(islice(each(part), path.count), object, path.count)
        merged[slice(None) if path.positions is None else path.positions] = values
    return merged.tolist() if dtype is None else merged
