"""Guards against a function that fills one list or array again at each call, and returns it each time.

Outputs are stored a strip at a time, so all its rows would show the last content. Copying each output would slow
every map. So the first calls are copied, and copying goes on only where two of them share something.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from parmap.table.plain import is_instance
from parmap.transform.rows import UNREAD, View
from parmap.transform.strip import Strip

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, type(UNREAD)})
_TRIAL_CALLS = 8
# A list that holds itself is reported when it is stored.
_DEEPEST = 16


class ReuseGuard:
    """One worker's guard. `changed` names something that the function captured and has changed, if there is any."""

    def __init__(self, mark: Any, changed: Callable[[], str | None], *, always: bool) -> None:
        self._mark, self._changed, self._always = mark, changed, always
        self._copies = True
        self._originals: list[Any] = []
        self.warnings: list[str] = []

    def copier(self, strips: Sequence[Strip], rows: Sequence[Any] | None) -> Callable[[Any], Any] | None:
        """Return what to apply to each output as soon as its call ends. `rows` holds each call's row or batch."""
        if not self._copies:
            return None
        first, size = strips[0].rows.start, len(strips[0].rows)

        def copier(output: Any) -> Any:
            call = (self._mark[0] - first) // (size if len(strips) > 1 else 1)
            strip, index = (strips[call], 0) if len(strips) > 1 else (strips[0], call)
            row = None if rows is None else rows[call]
            if own := _own(row):
                self._copy_values(own, strip, index)
            if output is None or output is row:
                return output
            if isinstance(output, View):
                self._copy_values(output._own or {}, strip, index)
                return output
            if type(output) is not dict:
                self._note(output)
            return self._copy_values(dict(output), strip, index) if isinstance(output, Mapping) else _copy(output)

        return copier

    def review(self, strip: Strip, rows: Sequence[Any] | None, outputs: Sequence[Any], *, nested: bool) -> None:
        """Decide, after a strip's calls, whether those of the next are copied. `nested`: did any give a container?"""
        originals, self._originals = self._originals, []
        if self._always:
            return
        if self._copies:
            self._always = _share(originals)
            self._copies = self._always or len(outputs) < _TRIAL_CALLS
        # Only a function that has changed something can have filled it again. Most have not.
        elif nested and (state := self._changed()) is not None:
            self._copies = self._always = True
            edited = [_own(row) for row, output in zip(rows or (), outputs, strict=False) if row is not output]
            if _share([*edited, *(_own(output) if isinstance(output, View) else output for output in outputs)]):
                self.warnings.append(
                    f"The function changes {state}, and returned one and the same list or array for several of the "
                    f"rows {strip.rows[0]:,} to {strip.rows[len(outputs) - 1]:,}. If it fills that object again at "
                    "each call, those rows all hold its last content, which is wrong: return a copy."
                )

    def _note(self, original: Any) -> None:
        if not self._always:
            self._originals.append(original)

    def _copy_values(self, values: dict[str, Any], strip: Strip, index: int) -> dict[str, Any]:
        for name, value in values.items():
            if type(value) not in _ATOMS and not strip.gave(name, index, value):
                self._note(value)
                values[name] = _copy(value)
        return values


def _own(row: Any) -> dict[str, Any] | None:
    return row if row is None or type(row) is dict else row._own


def _is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def _is_canvas(value: Any) -> bool:
    # The copy of an image that was read from a file or a column would not be stored as that file.
    return is_instance(value, "PIL.Image", "Image") and value.format is None and not hasattr(value, "_parmap_source")


def _is_flat(items: Iterable[Any]) -> bool:
    return _ATOMS.issuperset(map(type, items))


def _copy(value: Any, depth: int = 0) -> Any:
    if type(value) in _ATOMS or depth > _DEEPEST:
        return value
    if isinstance(value, list | tuple | deque):
        return list(value) if _is_flat(value) else [_copy(item, depth + 1) for item in value]
    if isinstance(value, Mapping) and not isinstance(value, View):
        return {key: _copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, np.ndarray | set | bytearray):
        return copy.copy(value)
    if _is_canvas(value) or is_instance(value, "pandas", "Series", "DataFrame"):
        return value.copy()
    return value.clone() if _is_tensor(value) else value


def _memory(value: Any) -> int | None:
    """Identify what can be filled again. Views of one array count as that array."""
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    if isinstance(value, memoryview):
        value = value.obj
    if _is_tensor(value):
        return id(value) if value.is_sparse else int(value.untyped_storage().data_ptr())
    mutable = isinstance(value, list | deque | Mapping | np.ndarray | set | bytearray) or _is_canvas(value)
    return id(value) if mutable or is_instance(value, "pandas", "Series", "DataFrame") else None


def _share(values: Sequence[Any]) -> bool:
    """Tell whether something that can change is among the values twice, at any depth."""
    seen: set[int] = set()
    level = list(values)
    for _ in range(_DEEPEST):
        level = [value for value in level if type(value) not in _ATOMS]
        for memory in map(_memory, level):
            if memory in seen:
                return True
            if memory is not None:
                seen.add(memory)
        level = list(chain.from_iterable(map(_items, level)))
    return False


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping) and not isinstance(value, View):
        return value.values()
    return value if isinstance(value, list | tuple | deque) and not _is_flat(value) else ()
