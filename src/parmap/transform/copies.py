"""Copies of what a function or a generator gave, which it may fill again before we have stored it."""

import copy
import gc
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from parmap.table.plain import is_instance
from parmap.transform.rows import UNREAD, View

ATOMS = frozenset({type(None), bool, int, float, str, bytes, type(UNREAD)})
_DEEPEST = 16
_DICT = frozenset({dict})


def copied(value: Any, *, keep_types: bool = False) -> Any:
    """Copy the containers, arrays and canvases in a value. Any other object is the same one.

    Sequences become lists and mappings become dicts. With `keep_types`, those of the user's own classes are not copied.
    """
    if type(value) is list and value:
        # Flat lists and lists of flat dicts, such as tokens and messages, are copied by loops of C.
        if type(value[0]) is not dict:
            if _is_flat(value):
                return value.copy()
        elif _DICT.issuperset(map(type, value)) and _is_flat(gc.get_referents(*value)):
            return list(map(dict.copy, value))
    return _copy(value, keep_types, {}, 0)


def _copy(value: Any, keep_types: bool, copies: dict[int, Any], depth: int) -> Any:
    kind = type(value)
    if kind in ATOMS or depth > _DEEPEST:
        return value
    if kind is np.ndarray:
        return value.copy("K")
    is_sequence = kind is list or kind is tuple
    if not (is_sequence or kind is dict):
        is_sequence = isinstance(value, list | tuple | deque)
        if keep_types or isinstance(value, View) or not (is_sequence or isinstance(value, Mapping)):
            return _copy_whole(value)
    if id(value) in copies:
        return copies[id(value)][1]
    twin: Any = list(value) if is_sequence else dict(value)
    if not _is_flat(twin if is_sequence else twin.values()):
        # Noted before its parts, for a value that holds itself. The original is held, or another could get its id.
        copies[id(value)] = value, value if keep_types and kind is tuple else twin
        for key, item in enumerate(twin) if is_sequence else twin.items():
            if type(item) not in ATOMS:
                twin[key] = _copy(item, keep_types, copies, depth + 1)
    return tuple(twin) if keep_types and kind is tuple else twin


def _copy_whole(value: Any) -> Any:
    if isinstance(value, np.ndarray | set | bytearray | deque):
        return copy.copy(value)
    if (
        _is_canvas(value)
        or is_instance(value, "pandas", "Series", "DataFrame")
        or is_instance(value, "cupy", "ndarray")
    ):
        return value.copy()
    return value.clone() if _is_tensor(value) else value


def _is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def _is_canvas(value: Any) -> bool:
    # The copy of an image that was read from a file or a column would not be stored as that file.
    return is_instance(value, "PIL.Image", "Image") and value.format is None and not hasattr(value, "_parmap_source")


def _is_flat(items: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, items))
