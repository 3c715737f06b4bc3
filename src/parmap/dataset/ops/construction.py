"""Tables from values in memory, and from other libraries' tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import pyarrow as pa

from parmap.alerts import warn
from parmap.errors import SchemaError
from parmap.table.codecs.plain import is_instance
from parmap.table.convert.casting import cast_array
from parmap.table.convert.encode import check_frame_keys, encode_column
from parmap.table.features import Features, LargeList, List, Value, as_features
from parmap.table.table import Table


def declared_features(features: Any, info: Any) -> Features | None:
    """Return the features that the caller gave, directly or in `info`."""
    given = [as_features(value) for value in (features, getattr(info, "features", None)) if value is not None]
    if len(given) == 2 and given[0] != given[1]:
        raise ValueError(f"Features in `features` and `info.features` can't be different:\n{given[0]}\n{given[1]}")
    return given[0] if given else None


def table_from_columns(mapping: Mapping[str, Any], features: Features | None, **inference: Any) -> Table:
    """Encode each column, to its feature if there are any. The columns keep the mapping's order."""
    if not hasattr(mapping, "items"):
        raise TypeError(
            f"from_dict() takes a dict of columns, not {type(mapping).__name__}. For rows, use from_list()."
        )
    columns = {name: _as_values(name, values) for name, values in mapping.items()}
    if features is not None:
        columns = columns or {name: [] for name in features}
        check_same_columns(features, columns)
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise SchemaError(f"Columns must have the same number of rows, but they have {lengths}.")
    arrays, found = {}, Features()
    for name, values in columns.items():
        feature = None if features is None else features[name]
        arrays[name], found[name] = encode_column(values, column=name, feature=feature, **inference)
    return Table.from_arrow(pa.table(arrays), found)


def table_from_arrow(source: Any, features: Features | None) -> Table:
    """Take a `pyarrow.Table`, or anything with the Arrow C stream interface, without a copy where the types allow."""
    if not isinstance(source, pa.Table):
        if not hasattr(source, "__arrow_c_stream__"):
            raise TypeError(
                f"Dataset() takes an Arrow table or an object with __arrow_c_stream__, not {type(source).__name__}. "
                "See Dataset.from_dict, from_list, from_pandas and from_hf."
            )
        source = pa.RecordBatchReader.from_stream(source).read_all()
    found = Features.from_arrow_schema(source.schema)
    if features is None:
        features = Features({name: _without_views(feature) for name, feature in found.items()})
    check_same_columns(features, found)
    arrays = {name: cast_array(source[name], found[name], feature, column=name) for name, feature in features.items()}
    return Table.from_arrow(pa.table(arrays), features)


def table_from_frame(frame: Any, features: Features | None, preserve_index: bool | None) -> Table:
    if not is_instance(frame, "pandas", "DataFrame"):
        raise TypeError(f"from_pandas() takes a pandas.DataFrame, not {type(frame).__name__}.")
    check_frame_keys(frame)
    try:
        converted = pa.Table.from_pandas(frame, preserve_index=preserve_index, nthreads=1)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise SchemaError(
            f"{': '.join(map(str, reversed(error.args)))}. Give the column one type, or use "
            'Dataset.from_dict(df.to_dict("list"), on_mixed_types="use_json").'
        ) from None
    _warn_of_lost_times(frame, converted.schema)
    return table_from_arrow(converted, features)


def _warn_of_lost_times(frame: Any, schema: pa.Schema) -> None:
    """Arrow takes a datetime for a date if a date came first."""
    for index, field in enumerate(list(schema)[: frame.shape[1]]):
        if pa.types.is_date(field.type) and any(isinstance(value, datetime) for value in frame.iloc[:, index].dropna()):
            warn(
                f"Column {field.name!r} mixes dates and datetimes, and is stored as dates, without the times. "
                "To keep them, convert it with pandas.to_datetime first."
            )


def check_same_columns(features: Features, names: Iterable[str]) -> None:
    if set(features) != set(names):
        raise SchemaError(f"The columns in features ({list(features)}) must be those of the data: {list(names)}")


def _as_values(name: object, values: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"A column's name must be a string, not {name!r}.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"Column {name!r} must be a list with a value for each row, not {type(values).__name__}.")
    if isinstance(values, list | tuple) or (hasattr(values, "__array__") and not isinstance(values, Sequence)):
        return values
    return list(values)


def _without_views(feature: Any) -> Any:
    """Arrow cannot take rows from the view types that polars hands over, nor sort by them."""
    if isinstance(feature, dict):
        return {name: _without_views(inner) for name, inner in feature.items()}
    if isinstance(feature, List | LargeList):
        return replace(feature, feature=_without_views(feature.feature))
    if isinstance(feature, Value) and feature.dtype.endswith("_view"):
        return Value(f"large_{feature.dtype.removesuffix('_view')}")
    return feature
