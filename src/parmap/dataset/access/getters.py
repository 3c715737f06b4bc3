"""Functions that read one value straight from an Arrow array's buffers.

Arrow wraps each value in a scalar object first, which costs several times as much as the value itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa

Getter: TypeAlias = Callable[[int], Any]

_NUMBER_CODES = {
    type_.id: code
    for type_, code in zip(
        (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()),
        "bhiqBHIQ",
        strict=True,
    )
} | {pa.float32().id: "f", pa.float64().id: "d"}
_TEXT_CODES = {pa.string().id: "i", pa.large_string().id: "q"}
_LIST_CODES = {pa.list_(pa.null()).id: "i", pa.large_list(pa.null()).id: "q"}
# From this many items on, Arrow converts a list faster than a loop over them.
_LONG_LIST = 12


def getter(array: pa.Array) -> Getter:
    """Return a function that gives `array[index].as_py()` for an index from 0."""
    present = _of_present(array) if len(array) else None
    if present is None:
        return lambda index: array.slice(index, 1).to_pylist()[0]
    if not array.null_count:
        return present
    bits, first = memoryview(array.buffers()[0]).cast("B"), array.offset
    return lambda index: present(index) if bits[(first + index) >> 3] >> ((first + index) & 7) & 1 else None


def _of_present(array: pa.Array) -> Getter | None:
    type_ = array.type.id
    if type_ in _NUMBER_CODES:
        number: Getter = _slots(array, _NUMBER_CODES[type_], len(array)).__getitem__
        return number
    if type_ in _TEXT_CODES:
        return _of_text(array, _slots(array, _TEXT_CODES[type_], len(array) + 1))
    if type_ in _LIST_CODES:
        return _of_lists(array.values, _slots(array, _LIST_CODES[type_], len(array) + 1))
    if pa.types.is_struct(array.type):
        fields = [(name, getter(array.field(number))) for number, name in enumerate(array.type.names)]
        return partial(_of_fields, fields)
    if pa.types.is_boolean(array.type):
        return lambda index: array[index].as_py()
    return None


def _of_fields(fields: list[tuple[str, Getter]], index: int) -> dict[str, Any]:
    values = {}
    for name, get in fields:
        values[name] = get(index)
    return values


def _of_text(array: pa.Array, offsets: Any) -> Getter:
    data = memoryview(array.buffers()[2] or b"")
    return lambda index: str(data[offsets[index] : offsets[index + 1]], "utf-8")


def _of_lists(items: pa.Array, offsets: Any) -> Getter:
    if items.type.id in _NUMBER_CODES and len(items) and not items.null_count:
        numbers = _slots(items, _NUMBER_CODES[items.type.id], len(items))
        return lambda index: numbers[offsets[index] : offsets[index + 1]].tolist()
    item, nested = getter(items), items.type.num_fields > 0

    def get(index: int) -> Any:
        start, stop = offsets[index], offsets[index + 1]
        if stop - start == 1:
            return [item(start)]
        if nested or stop - start < _LONG_LIST:
            return list(map(item, range(start, stop)))
        return items.slice(start, stop - start).to_pylist()

    return get


def _slots(array: pa.Array, code: str, count: int) -> Any:
    """View an array's numbers or offsets."""
    size = {"b": 1, "h": 2, "i": 4, "f": 4}.get(code.lower(), 8)
    view: Any = memoryview(array.buffers()[1])
    return view[array.offset * size : (array.offset + count) * size].cast(code)
