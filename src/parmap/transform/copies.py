"""Copies of what a function or a generator gave, which it may fill again before we have stored it.

Outputs are stored many at a time, so all rows would show a buffer's last content. Any call may be the first to reuse
one, and by the next the content is gone. So maps, streams and generators all copy each output as soon as its call
ends. The input's own values are left alone: that they are the same objects is how an unchanged column is known.
"""

import copy
import gc
from array import array
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.table.codecs.plain import is_instance, plain_value
from parmap.transform.chunks import InputChunk
from parmap.transform.rows import UNREAD, LazyRow, View

ATOMS = frozenset({type(None), bool, int, float, str, bytes, type(UNREAD)})
_DEEPEST = 16
_DICT = frozenset({dict})
_COLLECTIONS = frozenset({deque, UserList, Counter, OrderedDict, defaultdict, UserDict})
_ARROW = (pa.Array, pa.ChunkedArray, pa.RecordBatch, pa.Table)


def copied(value: Any, *, keep_types: bool = False) -> Any:
    """Copy the containers, arrays, tables and canvases in a value. Any other object is the same one.

    A container of another class becomes the list, dict or array that it is stored as. With `keep_types` it stays of its
    class, and is not copied unless we know that class.
    """
    if type(value) is list and value:
        # Flat lists and lists of flat dicts, such as tokens and messages, are copied by loops of C.
        if type(value[0]) is not dict:
            if ATOMS.issuperset(map(type, value)):
                return value.copy()
        elif _DICT.issuperset(map(type, value)) and _is_flat(gc.get_referents(*value)):
            return list(map(dict.copy, value))
    return _copy(value, keep_types, {}, 0)


def exact_copy(value: Any) -> Any:
    """Copy a value that is handed on as it is, and not stored."""
    return copied(value, keep_types=True)


def copy_cells(
    cells: dict[str, Any],
    names: Iterable[str],
    copy_value: Callable[[Any], Any],
    is_input: Callable[[str, Any], bool] | None = None,
) -> dict[str, Any]:
    """Replace the values that can change in these columns of a row or batch by copies, and return it."""
    for name in names:
        if type(value := cells.get(name)) not in ATOMS and (is_input is None or not is_input(name, value)):
            if type(value) is list and ATOMS.issuperset(map(type, value)):
                cells[name] = value.copy()
            elif type(value) is np.ndarray and not value.dtype.hasobject:
                cells[name] = value.copy("K")
            else:
                cells[name] = copy_value(value)
    return cells


def output_copier(mark: Any, chunks: Sequence[InputChunk], rows: Sequence[Any] | None) -> Callable[[Any], Any]:
    """Return the copier of a dataset's map, for one chunk of rows or for several chunks that are a batch each.

    `rows` holds each call's row or batch, if the function may edit or return it.
    """
    first, batched = chunks[0].rows[0], len(chunks) > 1
    copy_value = _copied_column if batched else copied
    marks = [chunk.rows[0] for chunk in chunks] if batched else chunks[0].rows
    places = None if isinstance(marks, range) else {row: call for call, row in enumerate(marks)}
    only = None if batched else chunks[0]

    def is_input(name: str, value: Any) -> bool:
        if only is not None and name not in only and not only.shown:
            return False
        call = mark[0] - first if places is None else places[mark[0]]
        return chunks[call].gave(name, 0, value) if batched else chunks[0].gave(name, call, value)

    def copy_output(output: Any) -> Any:
        if type(output) is dict:
            for value in output.values():
                if type(value) not in ATOMS:
                    return copy_cells(output.copy(), output, copy_value, is_input)
            return output.copy()
        if type(output) is LazyRow:
            copy_cells(own := output._own or {}, own, copy_value, is_input)
            return output
        if isinstance(output, Mapping):
            return copy_cells(own := dict(output), own, copy_value, is_input)
        return exact_copy(output.to_arrow() if is_instance(output, "polars", "DataFrame") else output)

    def copy_output_and_row(output: Any) -> Any:
        row = rows[mark[0] - first if places is None else places[mark[0]]]  # type: ignore[index]
        if own := (row if type(row) is dict else row._own):
            for value in own.values():
                if type(value) not in ATOMS:
                    copy_cells(own, own, copy_value, is_input)
                    break
        return output if output is row or output is None else copy_output(output)

    return copy_output if rows is None else copy_output_and_row


def _copied_column(values: Any) -> Any:
    """A batch's column is read by other rules than a cell, so one that offers an array stays of its class."""
    return copied(values, keep_types=hasattr(values, "__array__"))


def copied_arrow(value: Any) -> Any:
    """Copy an array or a table of Arrow, which may be a view on a NumPy array."""
    if isinstance(value, pa.Array):
        return pa.concat_arrays([value])
    if isinstance(value, pa.ChunkedArray):
        return pa.chunked_array(list(map(copied_arrow, value.chunks)), value.type)
    columns = list(map(copied_arrow, value.columns))
    return type(value).from_arrays(columns, schema=value.schema) if columns else value


def _copy(value: Any, keep_types: bool, copies: dict[int, Any], depth: int) -> Any:
    kind = type(value)
    if kind in ATOMS or depth > _DEEPEST:
        return value
    if id(value) in copies:
        return copies[id(value)][1]
    if kind is list or kind is dict:
        twin = value.copy()
    elif kind is tuple or (isinstance(value, tuple) and (not keep_types or hasattr(kind, "_make"))):
        twin = list(value)
    elif (twin := _twin(value, keep_types)) is None:
        return _copy_whole(value, keep_types, copies, depth)
    is_mapping = kind is dict or (kind is not list and isinstance(twin, Mapping))
    is_tuple = keep_types and isinstance(value, tuple)
    if not _is_flat(twin.values() if is_mapping else twin):
        # Noted before its parts, for a value that holds itself. The original is held, or another could get its id.
        copies[id(value)] = value, value if is_tuple else twin
        for key, item in list(twin.items() if is_mapping else enumerate(twin)):
            if type(item) not in ATOMS:
                twin[key] = _copy(item, keep_types, copies, depth + 1)
    if is_tuple:
        twin = tuple(twin) if kind is tuple else kind._make(twin)
        copies[id(value)] = value, twin
    return twin


def _twin(value: Any, keep_types: bool) -> Any:
    """Return a container of the same items, or None for a value that is not copied item by item."""
    if keep_types:
        return copy.copy(value) if type(value) in _COLLECTIONS else None
    if isinstance(value, np.ndarray | np.generic | View):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | deque | UserList):
        return list(value)
    return plain_value(value) if isinstance(value, MappingView) else None


def _copy_whole(value: Any, keep_types: bool, copies: dict[int, Any], depth: int) -> Any:
    def items_copied(objects: Any) -> Any:
        twin = objects.copy("K")
        copies[id(objects)] = objects, twin
        for index, item in () if _is_flat(objects.flat) else np.ndenumerate(objects):
            twin[index] = _copy(item, keep_types, copies, depth + 1)
        return twin

    def column_copied(series: Any) -> Any:
        return type(series)(items_copied(series.to_numpy()), index=series.index, name=series.name, dtype=object)

    if isinstance(value, np.ndarray):
        return items_copied(value) if type(value) is np.ndarray and value.dtype == object else copy.copy(value)
    if isinstance(value, np.generic):
        return value.copy() if isinstance(value, np.void) else value
    if is_instance(value, "torch", "Tensor"):
        return value.clone()
    if isinstance(value, set | bytearray | array | deque):
        return copy.copy(value)
    if isinstance(value, memoryview):
        return np.array(value).data
    if isinstance(value, _ARROW):
        return copied_arrow(value)
    if is_instance(value, "pandas", "DataFrame"):
        frame = value.copy()
        for position in np.flatnonzero(value.dtypes == np.dtype(object)):
            frame.isetitem(position, column_copied(value.iloc[:, position]))
        return frame
    if is_instance(value, "pandas", "Series") and value.dtype == object:
        return column_copied(value)
    if is_instance(value, "pandas", "Series", "Index"):
        return value.copy(deep=True)
    if _is_canvas(value) or is_instance(value, "cupy", "ndarray"):
        return value.copy()
    if not keep_types and hasattr(type(value), "__array__"):
        return _copy(plain_value(value), keep_types, copies, depth + 1)
    return value


def _is_canvas(value: Any) -> bool:
    # The copy of an image that was read from a file or a column would not be stored as that file.
    return is_instance(value, "PIL.Image", "Image") and value.format is None and not hasattr(value, "_parmap_source")


def _is_flat(items: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, items))
