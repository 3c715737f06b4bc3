"""Columns as NumPy arrays and torch tensors, in HF's shapes: integers as int64, floats as float32, stacked if even."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.table.arrow.arrays import arrow_to_numpy, innermost, is_list, list_parts, raw_values, validity
from parmap.table.codecs.plain import is_instance, plain_value
from parmap.table.convert.decode import python_values
from parmap.table.features import Feature, array_shape, arrow_type

_WIDTHS = {"i": np.int64, "u": np.int64, "f": np.float32}


class Converter(ABC):
    """Turns columns into one library's arrays. Results never share memory with the table, so they may be changed."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def column(self, array: pa.ChunkedArray, feature: Feature) -> Any:
        """Convert a column of any number of rows."""
        if _is_number(innermost(array.type)) and not (array.null_count and array_shape(feature)):
            return self._numbers(_single(array))
        return self.values(python_values(array, feature), feature)

    def cell(self, array: pa.ChunkedArray, feature: Feature) -> Any:
        """Convert the value in a column of one row."""
        if not _is_number(innermost(array.type)) or (array.null_count and array_shape(feature)):
            return self.value(python_values(array, feature)[0], feature)
        if is_list(array.type):
            return self._row_of_lists(array[0])
        flat = _even(_single(array))
        return None if flat is None else self._scalar(flat[0])

    def values(self, values: list[Any], feature: Feature | None) -> Any:
        """Convert a column of Python values."""
        if (shape := array_shape(feature)) and any(value is None for value in values) and _holds_numbers(feature):
            # Beside NaN all must be floats, or they could not be stacked.
            return self._gather([self._array(_as_floats(value, shape)) for value in values])
        return self._sequence(values, feature)

    def value(self, value: Any, feature: Feature | None) -> Any:
        """Convert one Python value. What is not made of numbers stays as it is."""
        if value is None and (shape := array_shape(feature)) and _holds_numbers(feature):
            return self._array(_as_floats(None, shape))
        if isinstance(value, np.generic):
            return self._scalar(value) if value.dtype.kind in "biuf" else value
        if isinstance(value, bool | int | float):
            return self._number(value)
        if isinstance(value, Mapping):
            fields = feature if isinstance(feature, Mapping) else {}
            return {key: self.value(item, fields.get(key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return self._sequence(value, getattr(feature, "feature", None))
        if is_instance(value, "PIL.Image", "Image"):
            return self._image(np.array(value))
        if hasattr(type(value), "__array__") and not isinstance(value, np.ndarray):
            # A tensor, a pandas Series, an Arrow array: it is shown as a Dataset would store it.
            if not isinstance(value := plain_value(value), np.ndarray | np.generic):
                return self.value(value, feature)
            value = np.asarray(value)
        if isinstance(value, np.ndarray):
            return self._array(value) if value.dtype.kind in "biuf" else self.value(value.tolist(), feature)
        return value

    def _numbers(self, array: pa.Array) -> Any:
        if (even := _even(array)) is not None:
            return self._array(even)
        if is_list(array.type):
            if (rows := self._ragged(array)) is not None:
                return rows
            return self._gather([self._row_of_lists(row) for row in array])
        return self._gather([self.value(value, None) for value in array.to_pylist()])

    def _ragged(self, array: pa.Array) -> Any:
        """Convert lists of numbers that differ in length, such as token ids, if none is null or holds one."""
        if array.null_count or is_list(array.type.value_type):
            return None
        offsets, items = list_parts(array)
        if items.null_count:
            return None
        numbers = arrow_to_numpy(items)
        return self._gather([self._array(numbers[start:stop]) for start, stop in pairwise(offsets.tolist())])

    def _row_of_lists(self, row: pa.Scalar) -> Any:
        return self._numbers(row.values) if row.is_valid else None

    def _sequence(self, values: list[Any] | tuple[Any, ...], feature: Feature | None) -> Any:
        classes = set(map(type, values))
        stored = None if feature is None else arrow_type(feature)
        declared = stored is not None and _is_number(stored)
        if declared and not values:
            return self._array(arrow_to_numpy(pa.nulls(0, stored)))
        if classes == {bool} or (classes and classes <= {int, float}):
            numbers = np.array(values)
            if classes == {int} and numbers.dtype.kind == "f":
                # NumPy makes floats of small integers beside those of uint64's upper half, such as hashes.
                numbers = np.array(values, dtype=np.uint64 if min(values) >= 0 else object)
            if numbers.dtype != object:
                return self._array(numbers)
        if declared and not pa.types.is_boolean(stored) and classes <= {int, float, type(None)}:
            return self._array(np.array(values, dtype=np.float64))
        return self._gather([self.value(value, feature) for value in values])

    @abstractmethod
    def _array(self, numbers: NDArray[Any]) -> Any: ...

    @abstractmethod
    def _scalar(self, number: np.generic) -> Any: ...

    @abstractmethod
    def _number(self, number: float) -> Any: ...

    @abstractmethod
    def _image(self, pixels: NDArray[Any]) -> Any: ...

    @abstractmethod
    def _gather(self, items: list[Any]) -> Any:
        """Stack converted items if they are arrays of one shape and type; else keep them side by side."""


class NumpyConverter(Converter):
    """For the `"numpy"` format. The options are `numpy.array`'s."""

    def column(self, array: pa.ChunkedArray, feature: Feature) -> Any:
        if _is_instant(array.type):
            return _instants(_single(array))
        return super().column(array, feature)

    def cell(self, array: pa.ChunkedArray, feature: Feature) -> Any:
        if _is_instant(array.type):
            return _instants(_single(array))[0]
        value = super().cell(array, feature)
        return np.str_(value) if type(value) is str else value

    def values(self, values: list[Any], feature: Feature | None) -> Any:
        # NumPy's fixed-width text drops a trailing NUL, so such a column stays one of objects.
        if values and all(type(value) is str and not value.endswith("\0") for value in values):
            return np.array(values)
        return super().values(values, feature)

    def _array(self, numbers: NDArray[Any]) -> Any:
        options: dict[str, Any] = {"dtype": _width(numbers), **self._options, "copy": True}
        return np.array(numbers, **options)

    def _scalar(self, number: np.generic) -> Any:
        return number if isinstance(number, np.number) else self._array(np.asarray(number))

    def _number(self, number: float) -> Any:
        return np.array(number, **self._options)

    def _image(self, pixels: NDArray[Any]) -> Any:
        return np.asarray(pixels, **self._options)

    def _gather(self, items: list[Any]) -> Any:
        if _alike(items, (np.ndarray, np.number)):
            return np.stack(items)
        return np.fromiter(items, dtype=object, count=len(items))


class TorchConverter(Converter):
    """For the `"torch"` format. The options are `torch.tensor`'s."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        import torch

        super().__init__(options)
        self._torch = torch

    def _array(self, numbers: NDArray[Any]) -> Any:
        if not self._options:
            return self._torch.from_numpy(np.array(numbers, dtype=_width(numbers), order="C"))
        if numbers.dtype.kind == "f":
            return self._torch.tensor(numbers, **{"dtype": self._torch.float32, **self._options})
        return self._torch.tensor(numbers.astype(_width(numbers)), **self._options)

    def _scalar(self, number: np.generic) -> Any:
        return self._array(np.asarray(number))

    def _number(self, number: float) -> Any:
        return self._torch.tensor(number, **self._options)

    def _image(self, pixels: NDArray[Any]) -> Any:
        channels_first = pixels[np.newaxis] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
        return self._torch.tensor(channels_first, **self._options)

    def _gather(self, items: list[Any]) -> Any:
        return self._torch.stack(items) if _alike(items, self._torch.Tensor) else items


def _holds_numbers(feature: Any) -> bool:
    return _is_number(innermost(arrow_type(feature)))


def _as_floats(value: Any, shape: tuple[Any, ...]) -> NDArray[Any]:
    """A missing `Array2D` is filled with NaN, or is one NaN where its length is free."""
    return np.full(() if shape[0] is None else shape, np.nan) if value is None else np.array(value, np.float64)


def _width(numbers: NDArray[Any]) -> Any:
    # int64 would turn the upper half of uint64, where hashes live, into negative numbers.
    if numbers.dtype == np.uint64 and numbers.size and int(numbers.max()) >= 2**63:
        return np.uint64
    return _WIDTHS.get(numbers.dtype.kind, numbers.dtype)


def _even(array: pa.Array) -> NDArray[Any] | None:
    """Return numbers, or lists of them, as one block, or None if they are ragged. A missing number is NaN."""
    if not is_list(array.type):
        if not array.null_count:
            return arrow_to_numpy(array)
        if pa.types.is_boolean(array.type):
            return None
        return np.where(np.asarray(validity(array)), raw_values(array), np.nan)
    if array.null_count:
        return None
    if pa.types.is_fixed_size_list(array.type):
        width = array.type.list_size
    else:
        lengths = np.diff(arrow_to_numpy(array.offsets)) if len(array) else np.zeros(1, int)
        width = int(lengths[0])
        if (lengths != width).any():
            return None
    inner = _even(array.flatten())
    return None if inner is None else inner.reshape(len(array), width, *inner.shape[1:])


def _instants(array: pa.Array) -> NDArray[Any]:
    unit = getattr(array.type, "unit", "D" if pa.types.is_date32(array.type) else "ms")
    instants = raw_values(array).astype(
        f"{'timedelta64' if pa.types.is_duration(array.type) else 'datetime64'}[{unit}]"
    )
    if (valid := validity(array)) is not None:
        instants[~valid] = "NaT"
    return instants


def _alike(items: list[Any], cls: Any) -> bool:
    return bool(items) and all(
        isinstance(item, cls) and item.shape == items[0].shape and item.dtype == items[0].dtype for item in items
    )


def _single(array: pa.ChunkedArray) -> pa.Array:
    return array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks or [pa.nulls(0, array.type)])


def _is_number(type_: pa.DataType) -> bool:
    return bool(pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_boolean(type_))


def _is_instant(type_: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(type_) or pa.types.is_date(type_) or pa.types.is_duration(type_))
