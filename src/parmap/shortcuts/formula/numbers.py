"""Python's arithmetic on vectors. Rows need real calls where 64 bits give another answer, or where Python raises."""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from parmap.shortcuts.formula.values import DTYPES, NeedsCallsError

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
# The least int64 is left out, because it has no opposite.
_INT64 = 2**63 - 1
# Up to here each int is a float too.
_EXACT_AS_FLOAT = 2**53


def arithmetic(symbol: str, left: Any, right: Any) -> Any:
    operation = ARITHMETIC[symbol]
    if _are_atoms(left, right):
        return operation(left, right)
    if symbol in ("&", "|", "^"):
        return operation(_array(left), _array(right))
    left, right = _counted(left), _counted(right)
    if symbol in ("/", "//", "%") and not right.all():
        raise NeedsCallsError
    if "f" in (left.dtype.kind, right.dtype.kind):
        if symbol in ("//", "%"):
            raise NeedsCallsError
    elif symbol in ("+", "-", "*"):
        _require(_INT64, *(operation(*ends) for ends in product(_ends(left), _ends(right))))
    else:
        _require(_EXACT_AS_FLOAT if symbol == "/" else _INT64, *_ends(left), *_ends(right))
    return operation(left, right)


def compare(symbol: str, left: Any, right: Any) -> Any:
    if not _are_atoms(left, right):
        left, right = _array(left), _array(right)
        # Python compares an int with a float exactly, and NumPy rounds the int first.
        if {left.dtype.kind, right.dtype.kind} == {"i", "f"}:
            _require(_EXACT_AS_FLOAT, *_ends(left if left.dtype.kind == "i" else right))
    return COMPARISONS[symbol](left, right)


def signed(operation: Callable[[Any], Any], value: Any) -> Any:
    """Negate a value, or take its size."""
    if not _are_atoms(value) and (value := _counted(value)).dtype.kind == "i":
        _require(_INT64, *_ends(value))
    return operation(value)


def convert(kind: type, value: Any) -> Any:
    """Apply `int` or `float`."""
    if _are_atoms(value):
        return kind(value)
    if kind is int and value.dtype.kind == "f":
        _require(_INT64, *_ends(value))
    return value.astype(DTYPES[kind], copy=False)


def _are_atoms(*values: Any) -> bool:
    return np.ndarray not in map(type, values)


def _array(value: Any) -> Any:
    return value if type(value) is np.ndarray else np.array(value, DTYPES[type(value)])


def _counted(value: Any) -> Any:
    """Python adds bools as ints, and NumPy does not."""
    array = _array(value)
    return array.astype(np.int64) if array.dtype.kind == "b" else array


def _ends(array: Any) -> tuple[Any, ...]:
    return (array.min().item(), array.max().item()) if array.ndim else (array.item(),)


def _require(limit: int, *numbers: Any) -> None:
    if not all(-limit <= number <= limit for number in numbers):
        raise NeedsCallsError
