"""What each operation of a formula does to each type of value. All else needs real calls."""

import operator
from collections.abc import Callable
from functools import partial
from inspect import getattr_static
from itertools import repeat
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.shortcuts.formula import numbers, texts
from parmap.shortcuts.formula.texts import SplitText
from parmap.shortcuts.formula.values import (
    ATOMS,
    ArrowVector,
    Captured,
    NeedsCallsError,
    agreed,
    captured,
    each,
    flags_of,
    from_cells,
    from_python,
    is_number,
    is_text,
    is_vector,
)
from parmap.table.arrow.arrays import list_parts

_PLAIN_LOOKUPS: list[Any] = [kind.__getattribute__ for kind in (object, ModuleType, SimpleNamespace)]


def _is_list(value: Any) -> bool:
    return type(value) is ArrowVector and type(value.array.type) in (
        pa.ListType,
        pa.LargeListType,
        pa.FixedSizeListType,
    )


def _is_container(value: Any) -> bool:
    return type(value) is Captured and value.is_plain


def _number(value: Any) -> Any:
    if not is_number(value):
        raise NeedsCallsError
    return value


def binary(symbol: str, left: Any, right: Any) -> Any:
    if symbol == "+" and is_text(left) and is_text(right):
        return texts.join(left, right)
    return numbers.arithmetic(symbol, _number(left), _number(right))


def negative(value: Any) -> Any:
    return numbers.signed(operator.neg, _number(value))


def compare(symbol: str, left: Any, right: Any) -> Any:
    if is_number(left) and is_number(right):
        return numbers.compare(symbol, left, right)
    if is_text(left) and is_text(right):
        return texts.compare(symbol, left, right)
    if symbol in ("==", "!=") and all(side is None or is_number(side) or is_text(side) for side in (left, right)):
        return (left is right) == (symbol == "==")
    raise NeedsCallsError


def same(left: Any, right: Any) -> Any:
    """Apply `is`, which has a meaning only for None, True and False."""
    if left is None or right is None:
        return left is right
    if type(right) is not bool or not (is_number(left) or is_text(left)):
        raise NeedsCallsError
    return left == right if type(left) is np.ndarray and left.dtype.kind == "b" else left is right


def truth(value: Any) -> Any:
    if type(value) in ATOMS:
        return bool(value)
    if type(value) is np.ndarray:
        return value if value.dtype.kind == "b" else value != 0
    return texts.truth(value) if is_text(value) else length(value) != 0


def untrue(value: Any) -> Any:
    flags = truth(value)
    return not flags if isinstance(flags, bool) else ~flags


def length(value: Any) -> Any:
    if is_text(value):
        return texts.lengths(value)
    if type(value) is SplitText:
        return np.fromiter(map(len, value), np.int64)
    if _is_list(value):
        return value.pick(np.diff(value.once(_items)[0]))
    if _is_container(value):
        return len(value.value)
    raise NeedsCallsError


def contains(container: Any, item: Any) -> Any:
    if not (_is_container(container) or is_text(container)):
        raise NeedsCallsError
    containers = repeat(container.members) if type(container) is Captured else each(container)
    answers = map(operator.contains, containers, each(item))
    return flags_of(answers) if is_vector(container) or is_vector(item) else next(answers)


def item(value: Any, key: Any) -> Any:
    """Apply `value[key]`."""
    if type(value) is ArrowVector and pa.types.is_struct(value.array.type) and type(key) is str:
        return from_cells(value.once(_field, key).at(value.positions))
    if _is_list(value) and type(key) is int:
        offsets, items = value.once(_items)
        starts, stops = value.pick(offsets[:-1]), value.pick(offsets[1:])
        if (stops - starts).min() <= (key if key >= 0 else -key - 1):
            raise NeedsCallsError
        return from_cells(items.at((starts if key >= 0 else stops) + key))
    if _is_container(value):
        return look_up(value, operator.getitem, key)
    if type(value) is SplitText and type(key) is int:
        return list(map(operator.itemgetter(key), value))
    if is_text(value) and type(key) in (int, slice):
        return value[key] if type(value) is str else list(map(operator.itemgetter(key), each(value)))
    raise NeedsCallsError


def _field(structs: Any, name: str) -> ArrowVector:
    return ArrowVector(structs.field(name))


def _items(lists: Any) -> tuple[Any, ArrowVector]:
    offsets, items = list_parts(lists)
    return offsets, ArrowVector(items)


def look_up(container: Captured, how: Callable[..., Any], *operands: Any) -> Any:
    found = map(partial(how, container.value), *map(each, operands))
    return from_python(list(found)) if any(map(is_vector, operands)) else _part(container, next(found))


def attribute(owner: Captured, name: str) -> Any:
    """Read a setting from a module or an object. A property or a method comes as itself, and is of no use."""
    if type(owner.value).__getattribute__ not in _PLAIN_LOOKUPS:
        raise NeedsCallsError
    value = getattr_static(owner.value, name)
    if hasattr(type(value), "__get__"):
        raise NeedsCallsError
    return _part(owner, value)


def _part(owner: Captured, value: Any) -> Any:
    """Keep one wrapper for each part, so that a large container is looked through only once."""
    return owner.parts.setdefault(id(value), captured(value))


def as_text(value: Any) -> Any:
    """Apply `str`, which is also what an f-string does to these values."""
    if is_text(value):
        return value
    return str(value) if type(value) in ATOMS else list(map(str, each(value)))


def _convert(kind: type, value: Any) -> Any:
    if is_text(value):
        return kind(value) if type(value) is str else from_python(list(map(kind, each(value))))
    return numbers.convert(kind, _number(value))


def _choose(symbol: str, first: Any, second: Any) -> Any:
    return second if agreed(compare(symbol, second, first)) else first


BUILTINS: dict[Any, Callable[..., Any]] = {
    abs: lambda value: numbers.signed(abs, _number(value)),
    bool: truth,
    float: partial(_convert, float),
    int: partial(_convert, int),
    len: length,
    max: partial(_choose, ">"),
    min: partial(_choose, "<"),
    str: as_text,
}
