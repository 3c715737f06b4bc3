"""`cast`, `cast_column` and `class_encode_column`. Only the columns that change are stored anew."""

from collections.abc import Sequence
from functools import partial
from operator import add
from typing import Any

import pyarrow as pa

from parmap.dataset.ops.columns import unique_values
from parmap.dataset.ops.construction import check_same_columns
from parmap.dataset.ops.rewriting import Storing, rewritten
from parmap.table.convert.casting import cast_array
from parmap.table.convert.decode import to_python
from parmap.table.convert.encode import encode
from parmap.table.features import Audio, ClassLabel, Feature, Features, Image, Value, arrow_type
from parmap.table.table import Table


def cast_table(table: Table, features: Features, storing: Storing, step: str = "cast") -> Table:
    """Give the columns these features, and their order. The cache lists the result under `step`."""
    check_same_columns(features, table.column_names)
    changed = Features({name: new for name, new in features.items() if not _same_storage(table.features[name], new)})
    if changed:
        source = table.project(changed)
        table = table.with_columns(rewritten(source, partial(_cast, source.features, changed), changed, step, storing))
    return table.with_features(features)


def class_encoded(table: Table, column: str, include_nulls: bool) -> Table:
    """Turn a column into a `ClassLabel` whose names are its values as text, sorted."""
    if not isinstance(table.features[column], Value):
        raise ValueError(
            f"Class encoding is only supported for Value column, and column {column} is "
            f"{type(table.features[column]).__name__}."
        )
    names = sorted({str(value) for value in unique_values(table, column) if include_nulls or value is not None})
    features = Features({column: ClassLabel(names=names)})
    convert = partial(_labels, table.features[column], {name: code for code, name in enumerate(names)}, include_nulls)
    name = "class_encode_column with nulls" if include_nulls else "class_encode_column"
    return table.with_columns(rewritten(table.project([column]), convert, features, name, Storing()))


def _same_storage(old: Feature, new: Feature) -> bool:
    """Tell whether every value stored for `old` is also a valid one of `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return list(old) == list(new) and all(_same_storage(old[name], new[name]) for name in old)
    if arrow_type(old) != arrow_type(new):
        return False
    if hasattr(old, "feature") and hasattr(new, "feature"):
        return _same_storage(old.feature, new.feature)
    return old == new or isinstance(new, Audio | Image) or (isinstance(old, ClassLabel) and isinstance(new, Value))


def _cast(old: Features, new: Features, rows: pa.Table, start: int) -> Sequence[Any]:
    return [cast_array(rows[name], old[name], new[name], column=name, row_of=partial(add, start)) for name in new]


def _labels(feature: Feature, codes: dict[str, int], include_nulls: bool, rows: pa.Table, start: int) -> Sequence[Any]:
    values = to_python(rows.column(0), feature)
    labels = [codes[str(value)] if include_nulls or value is not None else None for value in values]
    return [encode(labels, Value("int64"), column=rows.column_names[0], row_of=partial(add, start))]
