"""Other libraries' values and containers, as the built-in or NumPy ones that they stand for. Imports none of them."""

import sys
from collections import UserList, deque
from collections.abc import Mapping, Set, ValuesView
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

_BUILT_IN = frozenset({type(None), bool, int, float, str, bytes, list, tuple, dict})
_KEPT = (np.number, np.bool_, np.datetime64, date, time, timedelta, Decimal)


def is_instance(value: object, module: str, *names: str) -> bool:
    """Test for a class of a library that may not be imported, in which case no value is of that class."""
    loaded = sys.modules.get(module)
    if loaded is not None:
        for name in names:
            if isinstance(value, getattr(loaded, name, ())):
                return True
    return False


def plain_value(value: Any) -> Any:
    """Simplify the top level of a value. What is plain already, or unknown, comes back as it is."""
    if type(value) in _BUILT_IN:
        return value
    if isinstance(value, np.ndarray):
        return _plain_array(value)
    if is_instance(value, "torch", "Tensor"):
        return _plain_array(_tensor_to_numpy(value))
    if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value):
        return None
    if (pandas := sys.modules.get("pandas")) is not None:
        if value is getattr(pandas, "NA", None) or value is getattr(pandas, "NaT", None):
            return None
        if is_instance(value, "pandas", "DataFrame"):
            return {name: value[name] for name in value.columns}
        if is_instance(value, "pandas", "Series", "Index") or is_instance(
            value, "pandas.api.extensions", "ExtensionArray"
        ):
            return _plain_series(pandas.Series(value))
    if isinstance(value, _KEPT):
        return value
    # The base class's own method, since an enum overrides __str__ and may override the others.
    for base, convert in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(value, base):
            return convert(value)  # type: ignore[arg-type]
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple | range | deque | UserList | ValuesView | type({}.keys()) | type({}.items())):
        return list(value)
    if isinstance(value, Set):
        return _in_order(value)
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.to_pylist()
    if is_instance(value, "cupy", "ndarray"):  # Its __array__ refuses to copy from the GPU.
        return _plain_array(value.get())
    if hasattr(type(value), "__array__") and not isinstance(value, np.generic):
        return _plain_array(np.asarray(value))
    return value


def _plain_array(array: Any) -> Any:
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        return array.tolist()
    array = np.asarray(array)
    if array.dtype.names:
        names = array.dtype.names
        return [{name: row[name] for name in names} for row in array] if array.ndim else {n: array[n] for n in names}
    if array.dtype.kind in "OUST":
        return plain_value(array.tolist())
    return array if array.ndim else plain_value(array[()])


def _plain_series(series: Any) -> Any:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return series.to_numpy()
    return [None if missing else value for value, missing in zip(series.tolist(), series.isna().tolist(), strict=True)]


def _tensor_to_numpy(tensor: Any) -> Any:
    if tensor.layout is not sys.modules["torch"].strided:
        tensor = tensor.to_dense()
    try:
        return tensor.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16 or float8; float32 holds them exactly
        return (tensor.dequantize() if tensor.is_quantized else tensor.float()).numpy(force=True)


def _in_order(values: Set[Any]) -> list[Any]:
    # A set's own order follows the hash seed, which differs between workers.
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=repr)
