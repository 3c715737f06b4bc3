"""Two records of a column's Python values, to compare with a later one: which objects they are, or what they hold."""

import gc
import io
import pickle
from dataclasses import dataclass, field
from itertools import chain
from operator import is_
from typing import Any

import xxhash

from parmap.table.codecs.audio import AudioDecoder
from parmap.table.codecs.plain import is_instance

_DEEPEST = 6
_LONG_LIST = 16
_NUMBERS = (int, float)
_CONTAINERS = frozenset({list, dict})
_BUILT_IN = _CONTAINERS | {str, bytes, int, float, bool, type(None)}


@dataclass(eq=False)
class Outline:
    """The very objects at each depth, and how their containers hold them. No text is copied."""

    levels: list[list[Any]] = field(default_factory=list)
    shapes: list[object] = field(default_factory=list)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Outline) or self.shapes != other.shapes:
            return False
        # `==` would take 1.0 and True for 1.
        return all(all(map(is_, mine, theirs)) for mine, theirs in zip(self.levels, other.levels, strict=True))


def outline(values: list[Any]) -> Outline | None:
    """Return None unless the values are built of lists and dicts, and not deeply."""
    found, level = Outline(), list(values)
    for _ in range(_DEEPEST):
        if _are_runs_of_numbers(level):
            found.shapes.append(pickled(level))
            return found
        found.levels.append(level)
        found.shapes.append(len(level))
        inner = gc.get_referents(*level)  # the items of lists and the values of dicts, in one loop of C
        if not inner:
            return found
        types = set(map(type, level))
        if not types <= _BUILT_IN:
            return None
        found.shapes.append(list(map(len, _only(_CONTAINERS, level, types))))
        found.shapes.append(list(chain.from_iterable(_only(frozenset({dict}), level, types))))
        level = inner
    return None


def pickled(values: list[Any]) -> object:
    """Return bytes for any values, which hold an image's pixels and a sound's file by their digests."""
    buffer = io.BytesIO()
    pickler = _MediaPickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # no record of which objects are shared
    try:
        pickler.dump(values)
    except Exception:  # whatever this is, it was not read from a column
        return object()
    return buffer.getvalue()


class _MediaPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if is_instance(value, "PIL.Image", "Image"):
            pixels = xxhash.xxh3_128_digest(value.tobytes())
            return list, ((value.mode, value.size, pixels, value.getpalette(), value.info.get("transparency")),)
        if isinstance(value, AudioDecoder):
            return list, ((value._stored, xxhash.xxh3_128_digest(value._data), repr(value._feature)),)
        return NotImplemented


def _only(wanted: frozenset[type], level: list[Any], types: set[type]) -> list[Any]:
    if types <= wanted:
        return level
    return [value for value in level if type(value) in wanted] if types & wanted else []


def _are_runs_of_numbers(level: list[Any]) -> bool:
    if not level or type(level[0]) is not list or len(level[0]) < _LONG_LIST:
        return False
    return all(value is None or (type(value) is list and (not value or type(value[0]) in _NUMBERS)) for value in level)
