"""Guards against a function that fills one list or array again at each call, and returns it each time.

Outputs are stored a strip at a time, so all its rows would show the last content. Any call may be the first to do so,
and by the next the content is gone. So each output is copied as soon as its call ends.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parmap.table.codecs.plain import is_instance
from parmap.transform.copies import ATOMS, copied
from parmap.transform.rows import LazyRow
from parmap.transform.strip import Strip

Copier = Callable[[Any], Any]


def settled_answer(answer: Any) -> Any:
    """Return the truth of a filter's answer. One that has none is left for the check that names its row."""
    try:
        return answer if hasattr(answer, "__await__") else bool(answer)
    except Exception:
        return answer


def output_copier(mark: Any, strips: Sequence[Strip], rows: Sequence[Any] | None) -> Copier:
    """Return the copier of a map, for one strip of rows or for several strips that are a batch each.

    `rows` holds each call's row or batch, if the function may edit or return it. The input's own values are not
    copied: that they are the same objects is how an unchanged column is known.
    """
    first, batched = strips[0].rows.start, len(strips) > 1
    size = len(strips[0].rows) if batched else 1

    def copy_values(values: dict[str, Any]) -> dict[str, Any]:
        for name, value in values.items():
            if type(value) is np.ndarray and not value.dtype.hasobject:
                values[name] = value.copy("K")
            elif type(value) not in ATOMS:
                call = (mark[0] - first) // size
                if not (strips[call].gave(name, 0, value) if batched else strips[0].gave(name, call, value)):
                    # A batch's column is read by other rules than a cell, so one that offers an array stays as it is.
                    values[name] = copied(value, keep_types=batched and hasattr(value, "__array__"))
        return values

    def copy_output(output: Any) -> Any:
        if type(output) is dict:
            for value in output.values():
                if type(value) not in ATOMS:
                    return copy_values(output.copy())
            return output.copy()
        if type(output) is LazyRow:
            copy_values(output._own or {})
            return output
        if isinstance(output, Mapping):
            return copy_values(dict(output))
        return copied(output.to_arrow() if is_instance(output, "polars", "DataFrame") else output, keep_types=True)

    if rows is None:
        return copy_output

    def copy_output_and_row(output: Any) -> Any:
        row = rows[(mark[0] - first) // size]
        if own := (row if type(row) is dict else row._own):
            for value in own.values():
                if type(value) not in ATOMS:
                    copy_values(own)
                    break
        return output if output is row or output is None else copy_output(output)

    return copy_output_and_row
