"""Guards against a function that fills one list or array again at each call, and returns it each time.

Outputs are stored a strip at a time, so all its rows would show the last content. Copying each output would slow
every map. So the first calls are copied, and copying goes on only where two of them share something.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from parmap.table.plain import is_instance
from parmap.transform.copies import ATOMS, DEEPEST, copied, is_canvas, is_flat, is_tensor
from parmap.transform.rows import View
from parmap.transform.strip import Strip

_TRIAL_CALLS = 8
_TRIAL_BATCHES = 3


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
            return self._copy_values(dict(output), strip, index) if isinstance(output, Mapping) else copied(output)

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
            if type(value) not in ATOMS and not strip.gave(name, index, value):
                self._note(value)
                values[name] = copied(value)
        return values


class RowCopier:
    """The same guard for a stream, whose rows wait in batches, windows and queues as the objects that they are."""

    def __init__(self, *, batched: bool) -> None:
        self.is_needed = True
        self._originals: list[Any] = []
        self._trials_left = _TRIAL_BATCHES if batched else _TRIAL_CALLS

    def __call__(self, rows: Any) -> Any:
        """Take a call's row, or its list of rows."""
        if self._trials_left:
            self._originals.append(rows)
            self._trials_left -= 1
            if not self._trials_left:
                self.is_needed, self._originals = _share(self._originals), []
        return copied(rows, keep_types=True) if self.is_needed else rows


def _own(row: Any) -> dict[str, Any] | None:
    return row if row is None or type(row) is dict else row._own


def _memory(value: Any) -> int | None:
    """Identify what can be filled again. Views of one array count as that array."""
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    if isinstance(value, memoryview):
        value = value.obj
    if is_tensor(value):
        return id(value) if value.is_sparse else int(value.untyped_storage().data_ptr())
    mutable = isinstance(value, list | deque | Mapping | np.ndarray | set | bytearray) or is_canvas(value)
    return id(value) if mutable or is_instance(value, "pandas", "Series", "DataFrame") else None


def _share(values: Sequence[Any]) -> bool:
    """Tell whether something that can change is among the values twice, at any depth."""
    seen: set[int] = set()
    level = list(values)
    for _ in range(DEEPEST):
        level = [value for value in level if type(value) not in ATOMS]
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
    return value if isinstance(value, list | tuple | deque) and not is_flat(value) else ()
