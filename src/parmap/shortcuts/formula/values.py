"""What a variable of a formula can hold.

A value is the same for all rows (an *atom*: None, a bool, an int, a float or a str; or a `Captured` object), or it is a
*vector* with one item for each row. A vector is an array of bool, int64 or float64, a list of str, or an `ArrowVector`.
It never holds None: the rows that would have it split from the others, and get the atom.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, islice, repeat
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.table.arrow.arrays import numpy_dtype, raw_values, validity

Flags: TypeAlias = NDArray[np.bool_]

ATOMS = frozenset({type(None), bool, int, float, str})
DTYPES = {bool: np.dtype(np.bool_), int: np.dtype(np.int64), float: np.dtype(np.float64)}
MOST_CHARACTERS = 1 << 23
"""Of captured text, once it is repeated for each row. Real calls go in smaller chunks."""

_SAMPLE = 1000
_TEXT_TYPES = (pa.string().id, pa.large_string().id)


class NeedsCallsError(Exception):
    """These rows need real calls."""


class SplitRowsError(Exception):
    """The instruction must be run again, for the flagged rows and for the others."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags


@dataclass(eq=False)
class Captured:
    """An object that the function captured. It is only looked into, and by no means that could run its own code."""

    value: Any
    parts: dict[Any, Any] = field(default_factory=dict)
    """The attributes and items that were looked up."""

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one of Python's containers, of atoms. A look-up in a set meets few, so a sample will do."""
        if type(self.value) in (set, frozenset, dict):
            return ATOMS.issuperset(map(type, islice(self.value, _SAMPLE)))
        return type(self.value) in (tuple, list) and ATOMS.issuperset(map(type, self.value))

    @cached_property
    def members(self) -> Container[Any]:
        """A plain container, in a form where `in` takes no time. A long search could not be interrupted."""
        return frozenset(self.value) if type(self.value) in (tuple, list) else self.value


def captured(value: Any) -> Any:
    return value if type(value) in ATOMS else Captured(value)


@dataclass(eq=False)
class ArrowVector:
    """Texts, lists or structs that stay in Arrow form: all of an array, or its items at some positions."""

    array: Any
    positions: NDArray[np.int64] | None = None
    _shared: dict[Any, Any] = field(default_factory=dict)

    @property
    def is_text(self) -> bool:
        return self.array.type.id in _TEXT_TYPES

    def at(self, positions: NDArray[np.int64] | None) -> "ArrowVector":
        return ArrowVector(self.array, positions, self._shared)

    def once(self, compute: Callable[..., Any], *arguments: str) -> Any:
        """Return a function of the whole array, worked out once for all the branches that ask."""
        key = compute, *arguments
        if key not in self._shared:
            self._shared[key] = compute(self.array, *arguments)
        return self._shared[key]

    def pick(self, whole: Any) -> Any:
        """Return these cells' part of an array or list that has an item for each of the Arrow array's."""
        if self.positions is None:
            return whole
        return list(map(whole.__getitem__, self.positions.tolist())) if type(whole) is list else whole[self.positions]


def is_vector(value: Any) -> bool:
    return type(value) in (np.ndarray, list, ArrowVector)


def is_number(value: Any) -> bool:
    return type(value) in (np.ndarray, bool, int, float)


def is_text(value: Any) -> bool:
    return type(value) in (str, list) or (type(value) is ArrowVector and value.is_text)


def agreed(flags: Flags | bool) -> bool:
    """Return the answer that all rows give, or split them."""
    if isinstance(flags, bool):
        return flags
    count = np.count_nonzero(flags)
    if 0 < count < len(flags):
        raise SplitRowsError(flags)
    return bool(count)


def from_cells(cells: ArrowVector) -> Any:
    """Return the value for cells that are fresh from a column, and may be numbers or null."""
    type_ = cells.array.type
    if pa.types.is_null(type_) or (cells.array.null_count and not agreed(cells.pick(cells.once(validity)))):
        return None
    if pa.types.is_boolean(type_):
        return cells.pick(cells.once(raw_values))
    dtype = numpy_dtype(type_)
    if dtype is None:
        return cells
    numbers = cells.pick(raw_values(cells.array))
    if dtype == np.float16 or (dtype == np.uint64 and int(numbers.max()) >> 63):
        raise NeedsCallsError
    return numbers.astype(np.float64 if dtype.kind == "f" else np.int64, copy=False)


def from_python(values: list[Any]) -> Any:
    """Return the value for Python objects of any type."""
    types = set(map(type, values))
    if not types <= ATOMS:
        raise NeedsCallsError
    first = type(values[0])
    if len(types) > 1:
        raise SplitRowsError(flags_of(type(value) is first for value in values))
    if first is str and sum(map(len, values)) > MOST_CHARACTERS:
        raise NeedsCallsError
    # `in` finds a NaN by its identity, which an array does not keep.
    if first is float and any(map(math.isnan, values)):
        raise NeedsCallsError
    return np.array(values, DTYPES[first]) if first in DTYPES else values if first is str else None


def flags_of(answers: Iterable[bool]) -> Flags:
    return np.frombuffer(bytes(answers), np.bool_)


def each(value: Any) -> Iterable[Any]:
    """Return each row's Python object. For an atom there is no end to them."""
    if type(value) in ATOMS:
        return repeat(value)
    if type(value) is np.ndarray:
        return value.tolist()  # type: ignore[no-any-return]
    if not is_text(value):
        raise NeedsCallsError
    texts: Sequence[str] = value if type(value) is list else value.pick(value.once(pa.Array.to_pylist))
    return texts


def narrowed(vector: Any, flags: Flags) -> Any:
    """Return a vector's items for the flagged rows."""
    if type(vector) is list:
        return list(compress(vector, flags.tobytes()))
    if type(vector) is ArrowVector:
        return vector.at(np.flatnonzero(flags) if vector.positions is None else vector.positions.compress(flags))
    return vector.compress(flags)
