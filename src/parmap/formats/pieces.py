"""From a chunk's columns to pieces, with errors that point into the file."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from parmap.errors import DataFileError, SchemaError
from parmap.table.arrow.arrays import binary_array
from parmap.table.convert.casting import cast_array
from parmap.table.convert.encode import encode, infer, stored
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Features, arrow_type

Where = Callable[[int], object]
"""Names the file and the line of a chunk's row."""


def to_pieces(
    columns: Mapping[str, Any],
    features: Features | None,
    first_row: int,
    where: Where,
    own: Features | None = None,
    advice: str = "",
) -> dict[str, TypedArray]:
    """Infer the columns' types, or cast them to `features`, from their `own` if they have some."""
    count = len(next(iter(columns.values()), ()))

    def piece(name: str) -> TypedArray:
        values, row_of = columns.get(name), first_row.__add__
        if features is None:
            return infer(values, token_widths=False, column=name, row_of=row_of)
        feature = features[name]
        if values is None:
            values = pa.nulls(count, arrow_type(feature))
        elif own is None:
            values = encode(values, feature, column=name, row_of=row_of)
        else:
            values = cast_array(values, own[name], feature, column=name, row_of=row_of)
        return stored(values, feature, column=name, row_of=row_of)

    try:
        return {name: piece(name) for name in (columns if features is None else features)}
    except SchemaError as error:
        match = re.search(r", row ([\d,]+)(?=:)", str(error))
        row = int(match[1].replace(",", "")) - first_row if match else 0
        cause = str(error).replace(match[0], "", 1) if match else str(error)
        advice = "" if features is None or features is own else f" Give the column another type in features={advice}."
        raise DataFileError(f"{where(row)}: {cause[0].lower()}{cause[1:]}{advice}") from None


def refuse_undeclared(names: Iterable[str], features: Features | None, where: Callable[[str], object]) -> None:
    for name in names:
        if features is not None and name not in features:
            raise DataFileError(
                f"{where(name)}: there is a column {name!r}, but features= has only {list(features)}. "
                "Add it to features=, and drop it afterwards if you do not need it."
            )


def strings(values: list[bytes]) -> pa.Array:
    """Build a column from UTF-8."""
    return binary_array(values).view(pa.string())
