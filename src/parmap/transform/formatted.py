"""Finds the columns that a function handed back just as a format showed them.

The NumPy, torch and pandas formats lose something: floats become float32, and integers beside a None become floats.
So for such a column the input's own values are kept. A column counts by what it holds, so a copy of it counts too.
"""

from collections.abc import Callable, Collection, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from parmap.alerts import warn
from parmap.table.codecs.plain import is_instance
from parmap.table.convert.encode import check_frame_keys
from parmap.table.features import Features
from parmap.table.formatting import Format, stored_again, with_hf_schema
from parmap.transform.copies import copy_cells, exact_copy

_IMMUTABLE = (type(None), int, float, str, bytes, date, time, timedelta, Decimal)


class FormattedInput(NamedTuple):
    """A row or batch under a format that loses something."""

    given: Mapping[str, Any]
    """The very objects that the function gets. It is empty for a DataFrame, whose columns have no identity."""
    copy: Any
    """As it was before the call."""
    movable: Collection[str] = ()
    """The columns that keep their values under another name too. None do if the user chose the format's dtype."""


def before_call(format: Format, shown: Any) -> FormattedInput | None:
    """Note a formatted row or batch, to compare an output with. Return None if the format loses nothing."""
    if format.type in ("numpy", "torch"):
        movable = () if "dtype" in format.kwargs else tuple(shown)
        return FormattedInput(dict(shown), copy_cells(dict(shown), shown, exact_copy), movable)
    return FormattedInput({}, exact_copy(shown)) if format.type == "pandas" else None


def unchanged_columns(
    output: Mapping[str, Any], before: FormattedInput, stored: Callable[[str], Any]
) -> dict[str, str]:
    """Return the columns of a returned dict that the function left alone, each with its name in the input.

    `stored` gives the input's Python values.
    """
    same = (name for name in output if name in before.copy and _is_same(output[name], before.copy[name]))
    # A new array that equals the old one may have been rounded or clipped, with an effect that float32 does not show.
    return {
        name: name
        for name in same
        if name not in before.given or output[name] is before.given[name] or not _is_nearly_whole(stored(name))
    } | _moved_columns(output, before)


def _moved_columns(output: Mapping[str, Any], before: FormattedInput) -> dict[str, str]:
    """Under another name only the very object counts, since another column may be equal by chance."""
    sources = {id(before.given[name]): name for name in before.movable}
    return {
        name: old
        for name, now in output.items()
        if (old := sources.get(id(now), name)) != name and _has_floats(now) and _is_same(now, before.copy[old])
    }


def _has_floats(shown: Any) -> bool:
    if type(shown) is dict:
        return any(map(_has_floats, shown.values()))
    if type(shown) is list or (type(shown) is np.ndarray and shown.dtype == object):
        return any(map(_has_floats, getattr(shown, "flat", shown)))
    return "float" in str(getattr(shown, "dtype", ""))


def picked_columns(
    output: Mapping[str, Any], before: FormattedInput, stored: Callable[[str], Any], unchanged: Collection[str]
) -> dict[str, Any]:
    """Return the input's own values for the columns of a batch whose rows were only picked or sorted.

    Warn of a column that keeps some rounded values beside changes, since we cannot tell which the function meant.
    """
    pairs = {name: (output[name], before.copy[name]) for name in output if name in before.copy}
    arrays = {name: (_array(now), _array(old)) for name, (now, old) in pairs.items() if name not in unchanged}
    lossy = {
        name: pair for name, pair in arrays.items() if pair[1].dtype.kind in "fO" and pair[0].size and pair[1].size
    }
    if not lossy:
        return {}
    # If one column came back as it was, the rows are in their old order.
    rows = None if len(arrays) < len(pairs) else next(filter(None, (_rows(*pair) for pair in arrays.values())), None)
    picked = {}
    for name, (now, old) in lossy.items():
        if rows is not None and _is_same(now, old[rows]) and not _is_nearly_whole(values := stored(name)):
            picked[name] = [values[row] for row in rows]
        elif _holds_rounded(now, old, partial(stored, name)):
            warn(
                f"The column {name!r} is stored with values that the format has rounded, since the function "
                "changed a part of it. To keep all digits, map without a format."
            )
    return picked


def _holds_rounded(now: Any, old: Any, stored: Callable[[], Any]) -> bool:
    if not (now.ndim == old.ndim == 1 and now.dtype.kind == old.dtype.kind == "f"):
        return False
    kept = np.flatnonzero(now == old if len(now) == len(old) else np.isin(old, now))
    values = stored() if len(kept) else []
    return any(values[row] != float(old[row]) for row in kept)


def _array(column: Any) -> Any:
    """Return a column as a NumPy array, which is empty if it cannot be one."""
    if type(column) is list and not (column and type(column[0]) is float):
        return np.fromiter(column, object, len(column))
    try:
        return np.asarray(column)
    except (TypeError, ValueError, RuntimeError):  # Such as a tensor on a GPU.
        return np.empty(0)


def _rows(now: Any, old: Any) -> list[int] | None:
    """Return the row that each value came from, if the column tells its rows apart and has no new value."""
    if now.ndim != 1 or old.ndim != 1 or now.dtype.kind != old.dtype.kind:
        return None
    if old.dtype == object and not all(isinstance(value, _IMMUTABLE) for value in (*now, *old)):
        return None
    row_of = {repr(value): row for row, value in enumerate(old.tolist())}
    rows = [row_of.get(repr(value), -1) for value in now.tolist()]
    return rows if len(row_of) == len(old) and -1 not in rows else None


def restored_frame(output: Any, shown: FormattedInput, read: Callable[[str], pa.Table]) -> Any:
    """Turn a returned DataFrame into an Arrow table whose unchanged columns are the input's. Leave any other output.

    `read` gives one column of the call's input. Rows that were picked or sorted are followed by their index.
    """
    if not is_instance(output, "pandas", "DataFrame") or not output.columns.is_unique:
        return output
    before, rows = shown.copy, output.index.to_numpy()
    is_picked = is_instance(before, "pandas", "DataFrame") and rows.dtype.kind == "i" and len(rows) > 0
    is_picked = is_picked and rows.min() >= 0 and rows.max() < len(before)
    restored, frame = {}, output.copy(deep=False)
    for name in (name for name in output.columns if name in before):
        if _is_same(output[name], before[name]):
            restored[name] = read(name).column(0)
        elif is_picked and _is_same(output[name], before[name].iloc[rows]):
            restored[name] = read(name).column(0).take(rows)
        else:
            continue
        frame[name] = 0  # It keeps the column's place, and Arrow need not convert values that it may not know.
    check_frame_keys(frame)
    table = pa.Table.from_pandas(frame).replace_schema_metadata()
    for name, column in restored.items():
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def table_of(name: str, values: list[Any], features: Features | None = None) -> pa.Table:
    """Return a column of Python values as `restored_frame` reads it."""
    return with_hf_schema(*stored_again({name: values}, features or {}))


def _is_nearly_whole(value: Any) -> bool:
    """Tell whether a value holds a float, such as 1.00000001, that only float32 takes for a whole number."""
    if type(value) is float:
        return 0.5 < abs(value) < 2**23 and 0 < abs(value - round(value)) < 1e-6 and np.float32(value) == round(value)
    return type(value) in (list, dict) and any(map(_is_nearly_whole, value.values() if type(value) is dict else value))


def _is_same(now: Any, before: Any) -> bool:
    """Tell whether a value holds just what an earlier copy does. For an object that we cannot look into, it is no."""
    if type(now) is not type(before):
        pair = [value.to_numpy() if is_instance(value, "pandas", "Series") else value for value in (now, before)]
        return type(pair[0]) is type(pair[1]) is np.ndarray and _is_same(*pair)
    if isinstance(now, np.ndarray | np.generic):
        if now.dtype != before.dtype or now.shape != before.shape:
            return False
        return all(map(_is_same, now.flat, before.flat)) if now.dtype == object else now.tobytes() == before.tobytes()
    if isinstance(now, _IMMUTABLE):
        return now is before or repr(now) == repr(before)  # `==` fails for NaN, and takes -0.0 for 0.0.
    if now is before:
        return False
    if type(now) is dict:
        return now.keys() == before.keys() and all(_is_same(value, before[key]) for key, value in now.items())
    if type(now) in (list, tuple):
        return len(now) == len(before) and all(map(_is_same, now, before))
    if is_instance(now, "torch", "Tensor"):
        if (now.dtype, now.shape, now.device, now.layout) != (before.dtype, before.shape, before.device, before.layout):
            return False
        return bool(now.equal(before) or now.isclose(before, rtol=0, atol=0, equal_nan=True).all())
    if is_instance(now, "pandas", "Series") and now.dtype == before.dtype:
        return (
            _is_same(now.to_numpy(), before.to_numpy()) if now.dtype == object else bool(now.array.equals(before.array))
        )
    return False
