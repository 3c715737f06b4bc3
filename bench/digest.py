"""A digest of a table's rows in order, blind to what systems may differ in: chunking, widths and column order."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash


def digest(table: pa.Table) -> str:
    hashers: defaultdict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    for name in table.column_names:
        for chunk in table[name].chunks:
            if len(chunk):
                for path, data in _leaves(chunk, name):
                    hashers[path].update(data)
    parts = sorted((path, hasher.hexdigest()) for path, hasher in hashers.items())
    return f"{table.num_rows}:{xxhash.xxh3_64_hexdigest(repr(parts).encode())}"


def _numbers(array: pa.Array, wide: pa.DataType) -> bytes:
    return bytes(array.cast(wide).fill_null(0).to_numpy().tobytes())


def _leaves(array: pa.Array, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind, types = array.type, pa.types
    yield f"{path} nulls", _numbers(array.is_null(), pa.int8())
    if types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            yield from _leaves(child, f"{path}.{field.name}")
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        yield f"{path} lengths", _numbers(pc.list_value_length(array), pa.int64())
        yield from _leaves(array.flatten(), f"{path}[]")
    elif types.is_integer(kind) or types.is_boolean(kind):
        yield f"{path} {'bool' if types.is_boolean(kind) else 'int'}", _numbers(array, pa.int64())
    elif types.is_floating(kind):
        yield f"{path} float", _numbers(array, pa.float64())
    else:
        array = array.cast(pa.large_binary())
        yield f"{path} lengths", _numbers(pc.binary_length(array), pa.int64())
        _, offsets, data = array.buffers()
        ends = memoryview(offsets).cast("B")[: 8 * (array.offset + len(array) + 1)].cast("q")
        yield f"{path} bytes", memoryview(data or b"")[ends[array.offset] : ends[-1]]
