"""Operations on vectors of text.

Most apply Python's own method to each text. Lengths, equality and case work on the stored bytes, where that is exact.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from parmap.shortcuts.formula.numbers import COMPARISONS
from parmap.shortcuts.formula.values import ArrowVector, Captured, Flags, NeedsCallsError, each, flags_of, is_vector
from parmap.table.arrow.arrays import raw_values, text_array

_GIVE_TEXT = frozenset(
    {"capitalize", "casefold", "lower", "lstrip", "removeprefix", "removesuffix", "replace", "rstrip", "strip"}
    | {"swapcase", "title", "upper"}
)
_GIVE_BOOL = frozenset(
    {"endswith", "isalnum", "isalpha", "isascii", "isdecimal", "isdigit", "islower", "isnumeric", "isprintable"}
    | {"isspace", "istitle", "isupper", "startswith"}
)
_GIVE_INT = frozenset({"count", "find", "rfind"})
_GIVE_PIECES = frozenset({"partition", "rpartition", "rsplit", "split", "splitlines"})
METHODS = _GIVE_TEXT | _GIVE_BOOL | _GIVE_INT | _GIVE_PIECES

_SHORT_TEXT = 32


@dataclass(eq=False)
class SplitText:
    """Texts that are split only as they are counted or indexed, so that one row's pieces exist at a time."""

    method: str
    operands: list[Any]

    def __iter__(self) -> Iterator[Any]:
        return _apply(getattr(str, self.method), *self.operands)


def call(method: str, text: Any, *arguments: Any) -> Any:
    operands = [text, *arguments]
    if not any(map(is_vector, operands)):
        if method in _GIVE_PIECES:
            raise NeedsCallsError
        return next(_apply(getattr(str, method), *operands))
    # Each match is replaced, so this could multiply a chunk's size.
    if method == "replace" and is_vector(text) and (is_vector(arguments[1]) or len(arguments[1]) > _SHORT_TEXT):
        raise NeedsCallsError
    whole = type(text) is ArrowVector and text.positions is None
    if method in ("lower", "upper") and whole and not arguments and (changed := _with_case(text.array, method)):
        return changed
    results = _apply(getattr(str, method), *operands)
    if method in _GIVE_PIECES:
        next(results)  # The function would fail here on bad arguments, even if it never used the pieces.
        if any(map(is_vector, arguments)):
            raise NeedsCallsError
        return SplitText(method, operands)
    if method in _GIVE_BOOL:
        return flags_of(results)
    return np.fromiter(results, np.int64) if method in _GIVE_INT else list(results)


def _apply(function: Callable[..., Any], *operands: Any) -> Iterator[Any]:
    return map(function, *(repeat(o.value) if type(o) is Captured and o.is_plain else each(o) for o in operands))


def join(*parts: Any) -> Any:
    if not any(map(is_vector, parts)):
        return "".join(parts)
    if len(parts) == 2:
        return list(_apply(operator.add, *parts))
    return list(map("".join, zip(*map(each, parts), strict=False)))


def compare(symbol: str, left: Any, right: Any) -> Any:
    if type(left) is str and type(right) is str:
        return COMPARISONS[symbol](left, right)
    cells, text = (right, left) if type(left) is str else (left, right)
    if symbol in ("==", "!=") and type(cells) is ArrowVector and type(text) is str:
        import pyarrow.compute as pc  # Late, since every fresh worker imports this module.

        equal = cells.pick(raw_values(pc.equal(cells.array, text_array([text])[0])))
        return equal if symbol == "==" else ~equal
    return flags_of(_apply(COMPARISONS[symbol], left, right))


def lengths(text: Any) -> Any:
    if type(text) is ArrowVector:
        return text.pick(text.once(_characters))
    return len(text) if type(text) is str else np.fromiter(map(len, text), np.int64, len(text))


def truth(text: Any) -> Any:
    return (text.pick(text.once(_sizes)) if type(text) is ArrowVector else lengths(text)) != 0


def _utf8(array: Any) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Return where each text starts, from 0, and the bytes of all."""
    _, starts, data = array.buffers()
    width = np.dtype(np.int64 if pa.types.is_large_string(array.type) else np.int32)
    offsets = np.frombuffer(starts, width, len(array) + 1, array.offset * width.itemsize)
    first, last = int(offsets[0]), int(offsets[-1])
    return offsets - first if first else offsets, np.frombuffer(data or b"", np.uint8, last - first, first)


def _sizes(array: Any) -> NDArray[np.int64]:
    return _steps(_utf8(array)[0])


def _steps(offsets: NDArray[Any]) -> NDArray[np.int64]:
    return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)  # type: ignore[no-any-return]


def _continues(data: NDArray[np.uint8]) -> Flags:
    """Flag the bytes that begin no character."""
    return data.view(np.int8) < -64


def _characters(array: Any) -> NDArray[np.int64]:
    offsets, data = _utf8(array)
    continues = _continues(data)
    extra = np.count_nonzero(continues)
    if extra > len(array) // 8:
        import pyarrow.compute as pc

        return raw_values(pc.utf8_length(array)).astype(np.int64)
    counts = _steps(offsets)
    if extra:
        np.subtract.at(counts, offsets.searchsorted(np.flatnonzero(continues).astype(offsets.dtype), "right") - 1, 1)
    return counts


def _with_case(array: Any, method: str) -> ArrowVector | None:
    """Change the case of all texts in place of each, or return None where that could give other texts.

    ASCII letters differ by one bit. All other characters are gathered into one string for Python to change.
    """
    if array.null_count:
        return None
    offsets, data = _utf8(array)
    is_other = data.view(np.int8) < 0
    if np.count_nonzero(is_other) > len(data) // 4:  # Gathering them would cost more than it saves.
        return None
    changed = data - np.uint8(ord("A" if method == "lower" else "a"))
    np.less(changed, 26, out=changed.view(np.bool_))
    changed *= 32
    changed ^= data
    if len(others := np.flatnonzero(is_other)):
        before = data[others]
        text = before.tobytes().decode()
        after = np.frombuffer(getattr(text, method)().encode(), np.uint8)
        # A capital sigma's small form depends on its neighbours, and a few characters change their number of bytes.
        if "Σ" in text or len(after) != len(before) or (_continues(after) != _continues(before)).any():
            return None
        changed[others] = after
    return ArrowVector(
        pa.Array.from_buffers(array.type, len(array), [None, pa.py_buffer(offsets), pa.py_buffer(changed)])
    )
