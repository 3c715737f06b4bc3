"""Checks on the shape of what a function returned, each with an error that says where."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from operator import truth
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.errors import SchemaError
from parmap.table.codecs.plain import is_instance
from parmap.table.convert.encode import check_frame_keys
from parmap.table.output import Output

_AWAITABLE_HINT = " Pass the async function itself, not a lambda that calls it."


def as_table(output: Any) -> Any:
    """Return an Arrow table for a table of Arrow, pandas or polars, and None for anything else."""
    if isinstance(output, pa.Table):
        return output
    if isinstance(output, pa.RecordBatch):
        return pa.Table.from_batches([output])
    if is_instance(output, "pandas", "DataFrame"):
        check_frame_keys(output)
        return pa.Table.from_pandas(output)
    return output.to_arrow() if is_instance(output, "polars", "DataFrame") else None


def not_a_row(output: object, where: str) -> SchemaError:
    hint = ' To store it, wrap it: {"name": value}.'
    if hasattr(output, "__await__"):
        hint = _AWAITABLE_HINT
    return SchemaError(
        f"The function returned {type(output).__name__} at {where}. It must return a dict, a table or None.{hint}"
    )


def check_name(name: object, where: str) -> None:
    if not isinstance(name, str):
        raise SchemaError(f"The function returned the key {name!r} at {where}. A column's name must be a string.")


def column_length(name: str, values: Any, where: str) -> int:
    """Return the number of rows in one column of a returned batch."""
    listlike = isinstance(values, Sized) and hasattr(values, "__getitem__") and getattr(values, "ndim", 1) > 0
    if not listlike or isinstance(values, str | bytes | bytearray | Mapping):
        raise SchemaError(
            f"The function returned {type(values).__name__} for the column {name!r} at {where}. "
            "With batched=True each column must be a list or an array, with one value for each row."
        )
    return len(values)


def common_length(lengths: Mapping[str, int], kept: Sequence[str], given: int, where: str) -> int:
    """Return the number of rows in a returned batch, which the input's `kept` columns must fit too."""
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
        raise SchemaError(f"The function returned columns of unequal length at {where}: {listed}.")
    count = next(iter(lengths.values()), given if kept else 0)
    if kept and count != given:
        raise SchemaError(
            f"The function returned {count:,} rows for the {given:,} of {where}, so they do not line up with the "
            f"input's columns {list(kept)}. Return those columns too, or name them in remove_columns."
        )
    return count


def truth_now(answer: Any) -> Any:
    """Return the truth of a filter's answer. One that has none is left for the check that names its row."""
    try:
        return answer if hasattr(answer, "__await__") else bool(answer)
    except Exception:
        return answer


def truths(answers: Sequence[Any], where: Callable[[int], str]) -> NDArray[np.bool_]:
    """Return the truth of each of a filter's answers."""
    if len(answers) and hasattr(answers[0], "__await__"):
        raise SchemaError(f"The filter returned {type(answers[0]).__name__} at {where(0)}.{_AWAITABLE_HINT}")
    try:
        return np.frombuffer(bytes(map(truth, answers)), dtype=np.bool_)
    except Exception:
        for offset, answer in enumerate(answers):
            try:
                truth(answer)
            except Exception as error:
                raise SchemaError(
                    f"The filter returned {type(answer).__name__} at {where(offset)}, which is neither true nor "
                    f"false: {error}"
                ) from None
        raise


def batch_mask(mask: Any, given: int, where: str) -> NDArray[np.bool_]:
    if isinstance(mask, pa.Array | pa.ChunkedArray):
        mask = mask.to_pylist()
    elif hasattr(mask, "tolist"):
        mask = mask.tolist()
    if not isinstance(mask, Iterable) or isinstance(mask, str | bytes | Mapping | set):
        raise SchemaError(
            f"The filter returned {type(mask).__name__} at {where}. With batched=True it must return one bool "
            "for each row."
        )
    answers = list(mask)
    if len(answers) != given:
        raise SchemaError(f"The filter returned {len(answers):,} answers for the {given:,} rows of {where}.")
    return truths(answers, lambda _: where)


def kept_rows(start: int, mask: NDArray[np.bool_]) -> Output:
    """Return a filter's output for the rows from `start` on."""
    rows = np.flatnonzero(mask).astype(np.int64, copy=False) + start
    return Output(start, start + len(mask), len(rows), rows=None if len(rows) == len(mask) else rows)
