"""Copies of what a function or a generator gave, which it may fill again before we have stored it."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from parmap.table.plain import is_instance
from parmap.transform.rows import UNREAD, View

ATOMS = frozenset({type(None), bool, int, float, str, bytes, type(UNREAD)})
DEEPEST = 16


def copied(value: Any, *, keep_types: bool = False) -> Any:
    """Copy the containers, arrays and canvases in a value. Any other object is the same one.

    Sequences become lists and mappings become dicts. With `keep_types`, those of the user's own classes are not copied.
    """
    return _copy(value, keep_types, {}, 0)


def _copy(value: Any, keep_types: bool, copies: dict[int, Any], depth: int) -> Any:
    kind = type(value)
    if kind in ATOMS or depth > DEEPEST:
        return value
    is_mapping = kind is dict or (not keep_types and isinstance(value, Mapping) and not isinstance(value, View))
    if not (is_mapping or (kind in (list, tuple) if keep_types else isinstance(value, list | tuple | deque))):
        return _copy_whole(value)
    if id(value) in copies:
        return copies[id(value)][1]
    twin: Any = dict(value) if is_mapping else list(value)
    if not is_flat(twin.values() if is_mapping else twin):
        # Noted before its parts, for a value that holds itself. The original is held, or another could get its id.
        copies[id(value)] = value, value if keep_types and kind is tuple else twin
        for key, item in twin.items() if is_mapping else enumerate(twin):
            if type(item) not in ATOMS:
                twin[key] = _copy(item, keep_types, copies, depth + 1)
    return tuple(twin) if keep_types and kind is tuple else twin


def _copy_whole(value: Any) -> Any:
    if isinstance(value, np.ndarray | set | bytearray | deque):
        return copy.copy(value)
    if is_canvas(value) or is_instance(value, "pandas", "Series", "DataFrame") or is_instance(value, "cupy", "ndarray"):
        return value.copy()
    return value.clone() if is_tensor(value) else value


def is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_canvas(value: Any) -> bool:
    # The copy of an image that was read from a file or a column would not be stored as that file.
    return is_instance(value, "PIL.Image", "Image") and value.format is None and not hasattr(value, "_parmap_source")


def is_flat(items: Iterable[Any]) -> bool:
    return ATOMS.issuperset(map(type, items))
