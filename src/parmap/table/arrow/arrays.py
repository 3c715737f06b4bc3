"""Arrow arrays built from, and taken apart into, plain buffers.

`pa.array`, `pa.scalar` and `Array.to_numpy` import pandas where it is installed, which costs each fresh worker more
than many whole jobs. Nothing here does.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Mask: TypeAlias = NDArray[np.bool_] | None
"""True where a value is present; None when all are."""
Offsets: TypeAlias = NDArray[np.int64]

ARROW_VERSION = int(pa.__version__.partition(".")[0])

MAX_OFFSET = 2**31 - 2
"""The most bytes or items that one array of an ordinary (not "large") type holds."""

_NUMBERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64")
_ARROW_OF = {np.dtype(name): pa.from_numpy_dtype(np.dtype(name)) for name in _NUMBERS}
_NUMPY_OF = {type_.id: dtype for dtype, type_ in _ARROW_OF.items()}


def numpy_dtype(type_: pa.DataType) -> np.dtype[Any] | None:
    """Return the dtype of an Arrow integer or float type, and None for any other."""
    return _NUMPY_OF.get(type_.id)


def is_list(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def innermost(type_: pa.DataType) -> pa.DataType:
    """Return the type inside any number of lists."""
    return innermost(type_.value_type) if is_list(type_) else type_


def numpy_to_arrow(data: NDArray[Any], valid: Mask = None, type_: pa.DataType | None = None) -> pa.Array:
    """Wrap flat numbers or bools. Contiguous numbers are not copied. `type_` reads integers as times or dates."""
    if data.ndim != 1:
        raise ValueError(f"expected a flat array, got the shape {data.shape}")
    if data.dtype.kind == "b":
        return pa.Array.from_buffers(pa.bool_(), len(data), [_bitmap(valid), _bitmap(data)])
    data = np.ascontiguousarray(data, None if data.dtype.isnative else data.dtype.newbyteorder("="))
    type_ = _ARROW_OF[data.dtype] if type_ is None else type_
    return pa.Array.from_buffers(type_, len(data), [_bitmap(valid), pa.py_buffer(data)])


def arrow_to_numpy(array: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """View flat numbers or bools, read-only. Times and dates come as their integers. Nulls are refused."""
    if array.null_count:
        raise ValueError("an array with nulls has no NumPy form")
    if isinstance(array, pa.ChunkedArray):
        parts = [raw_values(chunk) for chunk in array.chunks or [pa.nulls(0, array.type)]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    return raw_values(array)


def raw_values(array: pa.Array) -> NDArray[Any]:
    """View the slots of a flat array. Those of nulls hold anything."""
    type_ = array.type
    if pa.types.is_boolean(type_):
        return _bits(array.buffers()[1], array.offset, len(array))
    dtype = _NUMPY_OF.get(type_.id)
    if dtype is None:
        if not pa.types.is_temporal(type_):
            raise TypeError(f"expected flat numbers, got {type_}")
        dtype = np.dtype(f"int{type_.bit_width}")
    if not len(array):
        return np.empty(0, dtype)
    view = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    view.flags.writeable = False
    return view


def present_values(array: pa.Array) -> NDArray[Any]:
    """Return the values of a flat array that are not null."""
    valid = validity(array)
    return raw_values(array) if valid is None else raw_values(array)[valid]


def validity(array: pa.Array) -> Mask:
    """Tell which values are present."""
    if not array.null_count:
        return None
    if array.null_count == len(array):
        return np.zeros(len(array), np.bool_)
    return _bits(array.buffers()[0], array.offset, len(array))


def scatter(dense: NDArray[Any], valid: Mask) -> NDArray[Any]:
    """Spread values over the places where `valid` is true, with zeros between."""
    if valid is None:
        return dense
    spread = np.zeros((len(valid), *dense.shape[1:]), dense.dtype)
    spread[valid] = dense
    return spread


def offsets_of(lengths: NDArray[Any]) -> Offsets:
    """Turn lengths into offsets, which start at 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def lengths_of(values: Sequence[Any]) -> Offsets:
    """Return the `len` of each value."""
    return np.fromiter(map(len, values), np.int64, len(values))


def text_array(values: Sequence[str], valid: Mask = None) -> pa.Array:
    """Build strings from the values that are present. Raises TypeError at one that is no `str`."""
    # Many short strings are cheapest encoded as one, with NULs to show where each ends, unless they hold NULs too.
    if len(values) > 100 and sum(map(len, values[:: len(values) // 4][:4])) < 200:
        with suppress(UnicodeEncodeError):  # raised again below, for the one string
            data = "\0".join(values).encode()
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
            if len(ends) == len(values) - 1:
                lengths = np.append(ends, len(data))
                lengths[1:] -= ends + 1
                return _varying(data.translate(None, b"\0"), lengths, valid, text=True)
    encoded = list(map(str.encode, values))
    return _varying(b"".join(encoded), lengths_of(encoded), valid, text=True)


def binary_array(values: Sequence[bytes], valid: Mask = None) -> pa.Array:
    """Build binary values from those that are present."""
    return _varying(b"".join(values), lengths_of(values), valid, text=False)


def split_nulls(values: Sequence[Any]) -> tuple[Sequence[Any], Mask]:
    """Return the values that are not None, and where they were."""
    dense = [value for value in values if value is not None]
    if len(dense) == len(values):
        return values, None
    return dense, np.frombuffer(bytearray([value is not None for value in values]), np.bool_)


def list_array(offsets: Offsets, items: pa.Array, valid: Mask = None, *, large: bool = False) -> pa.Array:
    """Build lists, of the large type if asked or if the items need it."""
    if large or len(items) > MAX_OFFSET:
        type_, buffer = pa.large_list(items.type), pa.py_buffer(offsets)
    else:
        type_, buffer = pa.list_(items.type), pa.py_buffer(offsets.astype(np.int32))
    return pa.Array.from_buffers(type_, len(offsets) - 1, [_bitmap(valid), buffer], children=[items])


def fixed_list_array(size: int, count: int, items: pa.Array, valid: Mask = None) -> pa.Array:
    """Build `count` lists of one size from the items of those that are present."""
    if valid is not None:
        present = np.repeat(valid, size)
        items = pick(items, numpy_to_arrow(scatter(np.arange(len(items)), present), present))
    return pa.Array.from_buffers(pa.list_(items.type, size), count, [_bitmap(valid)], children=[items])


def struct_array(fields: dict[str, pa.Array], count: int, valid: Mask = None) -> pa.Array:
    """Build structs from fields of full length."""
    type_ = pa.struct([(name, array.type) for name, array in fields.items()])
    return pa.Array.from_buffers(type_, count, [_bitmap(valid)], children=list(fields.values()))


def list_parts(array: pa.Array) -> tuple[Offsets, pa.Array]:
    """Take lists of any layout apart, into offsets from 0 and just the items that they cover. A null covers none."""
    type_ = array.type
    valid = validity(array)
    if not len(array):
        return np.zeros(1, np.int64), array.values.slice(0, 0)
    if pa.types.is_map(type_):
        array = array.view(pa.list_(pa.field("item", array.values.type, nullable=False)))
    if pa.types.is_fixed_size_list(type_):
        lengths = np.full(len(array), type_.list_size)
    elif pa.types.is_list_view(type_) or pa.types.is_large_list_view(type_):
        lengths = raw_values(array.sizes).astype(np.int64)
    else:
        width = np.dtype(np.int64 if pa.types.is_large_list(type_) else np.int32)
        offsets = np.frombuffer(array.buffers()[1], width, len(array) + 1, array.offset * width.itemsize)
        if valid is None or not np.diff(offsets)[~valid].any():
            first, last = int(offsets[0]), int(offsets[-1])
            return np.subtract(offsets, first, dtype=np.int64), array.values.slice(first, last - first)
        lengths = np.diff(offsets).astype(np.int64)
    return offsets_of(lengths if valid is None else lengths * valid), array.flatten()


def struct_parts(array: pa.Array) -> dict[str, pa.Array]:
    """Take structs apart. Each field is null where its struct is."""
    return dict(zip(array.type.names, array.flatten(), strict=True))


def has_nulls(array: pa.Array | pa.ChunkedArray) -> bool:
    """Tell whether a value is missing at any depth."""
    if isinstance(array, pa.ChunkedArray):
        return any(map(has_nulls, array.chunks))
    if (array := unwrap(array)).null_count:
        return True
    if pa.types.is_struct(array.type):
        return any(map(has_nulls, array.flatten()))
    return is_list(array.type) and has_nulls(list_parts(array)[1])


def unwrap(array: pa.Array) -> pa.Array:
    """Remove extension types, dictionaries and run lengths from the top level of an array."""
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.DictionaryArray):
            array = pick(array.dictionary, array.indices)
        elif isinstance(array, pa.RunEndEncodedArray):
            import pyarrow.compute as pc

            array = pc.run_end_decode(array)
        else:
            return array


def pick(array: pa.Array, indices: pa.Array) -> pa.Array:
    """Like `Array.take`, which has no kernel for string and binary views."""
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:
        return array.cast(without_views(array.type)).take(indices).cast(array.type)


def spread(array: pa.Array, indices: Sequence[int] | NDArray[np.int64], count: int) -> pa.Array:
    """Return `count` values: those of `array` at `indices`, and nulls elsewhere."""
    order = np.full(count, -1)
    order[indices] = np.arange(len(array))
    return pick(array, numpy_to_arrow(order, order >= 0))


def without_views(type_: pa.DataType) -> pa.DataType:
    """Return a type for the same values that Arrow can take rows from, and sort."""
    if pa.types.is_struct(type_):
        return pa.struct([field.with_type(without_views(field.type)) for field in type_])
    if is_list(type_):
        return pa.large_list(without_views(type_.value_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(type_, type_)


def chunks_of(array: pa.Array | pa.ChunkedArray) -> list[pa.Array]:
    """Return the plain arrays that make up a column."""
    return list(array.chunks) if isinstance(array, pa.ChunkedArray) else [array]


def _varying(data: bytes, lengths: Offsets, valid: Mask, *, text: bool) -> pa.Array:
    offsets: NDArray[Any] = offsets_of(scatter(lengths, valid))
    if len(data) > MAX_OFFSET:
        type_ = pa.large_string() if text else pa.large_binary()
    else:
        type_, offsets = pa.string() if text else pa.binary(), offsets.astype(np.int32)
    return pa.Array.from_buffers(type_, len(offsets) - 1, [_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)])


def _bitmap(flags: Mask) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _bits(buffer: pa.Buffer, offset: int, count: int) -> NDArray[np.bool_]:
    if not count:
        return np.empty(0, np.bool_)
    first, skip = divmod(offset, 8)
    packed = np.frombuffer(buffer, np.uint8, (skip + count + 7) // 8, first)
    return np.unpackbits(packed, bitorder="little")[skip : skip + count].view(np.bool_)
