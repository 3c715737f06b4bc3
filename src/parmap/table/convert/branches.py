"""Lists, arrays and dicts, as an Arrow array with the facts about them. `leaves` does the same for flat values."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.table.arrow import arrays
from parmap.table.arrow.arrays import Mask
from parmap.table.arrow.location import Location
from parmap.table.convert import leaves
from parmap.table.convert.leaves import Scanned, value_of
from parmap.table.convert.type_stats import EMPTY, Node, ValueStats, list_node
from parmap.table.features import LargeList, List


def from_arrays(values: Sequence[Any], valid: Mask, place: Location) -> Scanned:
    """Store NumPy arrays of numbers that have one dtype and one depth."""
    dtype, ndim = values[0].dtype, values[0].ndim
    sizes = map(len, values) if ndim == 1 else chain.from_iterable(map(attrgetter("shape"), values))
    shapes = np.fromiter(sizes, np.int64, len(values) * ndim).reshape(-1, ndim)
    try:
        # For each array this costs a third of what NumPy's own concatenation does.
        data = np.frombuffer(b"".join(values), dtype)
    except TypeError:  # one of them is not contiguous
        data = np.concatenate(values, axis=None)
    return from_shapes(shapes, data, valid, place)


def from_nulls(count: int) -> Scanned:
    """Store values that are all None."""
    return Scanned(EMPTY, pa.nulls(count), value_of(pa.null()))


def from_shapes(shapes: NDArray[np.int64], data: NDArray[Any], valid: Mask, place: Location) -> Scanned:
    """Store arrays, one for each row of `shapes`, whose numbers lie end to end in `data`."""
    if not shapes.shape[1]:
        return leaves.from_numbers(data, valid, place)
    lengths = shapes[:, 0]
    offsets = arrays.offsets_of(arrays.scatter(lengths, valid))
    if not offsets[-1]:
        items = from_nulls(0)._replace(node=Node({}, hint=(shapes.shape[1] - 1, data.dtype.name)))
    elif shapes.shape[1] == 1:
        items = leaves.from_numbers(data, None, place.items(offsets))
    else:
        items = from_shapes(shapes[:, 1:].repeat(lengths, 0), data, None, place.items(offsets))
    return from_items(items, lengths, offsets, valid, place)


def from_items(items: Scanned, lengths: NDArray[Any], offsets: arrays.Offsets, valid: Mask, place: Location) -> Scanned:
    """Store lists, given all their items end to end."""
    array = arrays.list_array(offsets, items.array, valid)
    facts = ValueStats(place.present(valid).row_of(0), int(np.minimum.reduce(lengths)), int(np.maximum.reduce(lengths)))
    form = LargeList(items.form) if pa.types.is_large_list(array.type) else List(items.form)
    return Scanned(list_node(facts, items.node), array, form)


def from_fields(node: Node, fields: dict[str, Scanned], count: int, valid: Mask) -> Scanned:
    """Store dicts, given each field at full length."""
    array = arrays.struct_array({name: field.array for name, field in fields.items()}, count, valid)
    return Scanned(node, array, {name: field.form for name, field in fields.items()})
