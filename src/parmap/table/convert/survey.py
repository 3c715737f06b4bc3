"""The stats of values that are in Arrow already: the same that a scan of them as Python values would find."""

import numpy as np
import pyarrow as pa

from parmap.table.arrow import arrays
from parmap.table.arrow.location import Location
from parmap.table.convert import leaves
from parmap.table.convert.type_stats import EMPTY, Node, ValueStats, dict_node, leaf, list_node, media_name
from parmap.table.convert.value_types import type_of_feature
from parmap.table.features import Feature, Json, LargeList, List, Value, is_file, layout


def survey(array: pa.Array, feature: Feature, location: Location) -> Node:
    """Gather the stats of an array in the storage form of `feature`."""
    if array.null_count == len(array):
        return EMPTY
    valid = arrays.validity(array)
    row = location.row_of(0 if valid is None else int(valid.argmax()))
    if is_file(feature) and not isinstance(feature, dict):
        return leaf(feature._type, ValueStats(row, types=frozenset([media_name(feature)])))
    if isinstance(feature, Json) and feature.decode:
        return leaf("Json", ValueStats(row))
    plain = layout(feature)
    if isinstance(plain, dict):
        parts = arrays.struct_parts(array)
        return dict_node(row, {name: survey(parts[name], inner, location.field(name)) for name, inner in plain.items()})
    if isinstance(plain, List | LargeList):
        offsets, items = arrays.list_parts(array)
        lengths = np.diff(offsets) if valid is None else np.diff(offsets)[valid]
        item = survey(items, plain.feature, location.items(offsets))
        return list_node(ValueStats(row, int(lengths.min()), int(lengths.max())), item)
    return _flat(array, plain, row)


def _flat(array: pa.Array, feature: Value, row: int) -> Node:
    type_, value_type = array.type, type_of_feature(feature)
    if value_type in ("int", "float"):
        return leaf(value_type, leaves.number_stats(arrays.present_values(array), row, frozenset([f"{value_type}64"])))
    if value_type == "bytes":
        if pa.types.is_fixed_size_binary(type_):
            return leaf(value_type, ValueStats(row, type_.byte_width, type_.byte_width))
        return leaf(value_type, ValueStats(row, 0, arrays.MAX_OFFSET))
    if value_type == "Decimal":
        import pyarrow.compute as pc

        extremes = leaves.decimal_stats(list(pc.min_max(array).as_py().values()), Location("", lambda _: row))
        return leaf(value_type, extremes._replace(low=-type_.scale))
    if value_type in ("bool", "str", "date"):
        return leaf(value_type, ValueStats(row))
    return leaf(value_type, leaves.temporal_stats(arrays.present_values(array), type_, row, frozenset([feature.dtype])))
