"""The facts about values that are in Arrow already: the same that a scan of them as Python values would find."""

import numpy as np
import pyarrow as pa

from parmap.table.arrow import arrays
from parmap.table.arrow.location import Location
from parmap.table.convert import leaves
from parmap.table.convert.type_stats import EMPTY, Node, ValueStats, dict_node, leaf, list_node, media_name
from parmap.table.convert.value_types import sort_of_feature
from parmap.table.features import Feature, Json, LargeList, List, Value, is_file, layout


def survey(array: pa.Array, feature: Feature, place: Location) -> Node:
    """Gather the facts about an array in the storage form of `feature`."""
    if array.null_count == len(array):
        return EMPTY
    valid = arrays.validity(array)
    row = place.row_of(0 if valid is None else int(valid.argmax()))
    if is_file(feature) and not isinstance(feature, dict):
        return leaf(feature._type, ValueStats(row, types=frozenset([media_name(feature)])))
    if isinstance(feature, Json) and feature.decode:
        return leaf("Json", ValueStats(row))
    plain = layout(feature)
    if isinstance(plain, dict):
        parts = arrays.struct_parts(array)
        return dict_node(row, {name: survey(parts[name], inner, place.field(name)) for name, inner in plain.items()})
    if isinstance(plain, List | LargeList):
        offsets, items = arrays.list_parts(array)
        lengths = np.diff(offsets) if valid is None else np.diff(offsets)[valid]
        item = survey(items, plain.feature, place.items(offsets))
        return list_node(ValueStats(row, int(lengths.min()), int(lengths.max())), item)
    return _flat(array, plain, row)


def _flat(array: pa.Array, feature: Value, row: int) -> Node:
    type_, sort = array.type, sort_of_feature(feature)
    if sort in ("int", "float"):
        return leaf(sort, leaves.number_facts(arrays.present_values(array), row, frozenset([f"{sort}64"])))
    if sort == "bytes":
        if pa.types.is_fixed_size_binary(type_):
            return leaf(sort, ValueStats(row, type_.byte_width, type_.byte_width))
        return leaf(sort, ValueStats(row, 0, arrays.MAX_OFFSET))
    if sort == "Decimal":
        import pyarrow.compute as pc

        extremes = leaves.decimal_facts(list(pc.min_max(array).as_py().values()), Location("", lambda _: row))
        return leaf(sort, extremes._replace(low=-type_.scale))
    if sort in ("bool", "str", "date"):
        return leaf(sort, ValueStats(row))
    return leaf(sort, leaves.moment_facts(arrays.present_values(array), type_, row, frozenset([feature.dtype])))
