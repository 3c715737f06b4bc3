"""What the function sees of a row or a batch."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any, Self

from parmap.table.convert.decode import each_row
from parmap.transform.chunks import InputChunk

UNREAD: Any = object()
"""In an edited view: this column still has the input's value."""


class View(MutableMapping[str, Any]):
    """A row that reads its chunk on demand. It owns a dict only once it has been edited."""

    __slots__ = ()
    _chunk: InputChunk
    _index: int
    _own: dict[str, Any] | None

    def __init__(self, chunk: InputChunk, index: int) -> None:
        self._chunk, self._index, self._own = chunk, index, None

    def __getitem__(self, key: str) -> Any:
        if self._own is None or (value := self._own[key]) is UNREAD:
            return self._chunk[key][self._index]
        return value

    def _keys(self) -> Mapping[str, Any]:
        return self._chunk.inputs.names if self._own is None else self._own

    def _editable(self) -> dict[str, Any]:
        if self._own is None:
            self._own = dict.fromkeys(self._chunk.inputs.names, UNREAD)
            self._chunk.edited = True
        return self._own

    def __setitem__(self, key: str, value: Any) -> None:
        self._editable()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._editable()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self._keys()))

    def __len__(self) -> int:
        return len(self._keys())

    def __repr__(self) -> str:
        return repr({**self})

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> Self:
        twin = type(self)(self._chunk, self._index)
        twin._own = None if self._own is None else self._own.copy()
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = self.copy()
        twin.update(copy.deepcopy({**self}, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, ({**self},)

    def __or__(self, other: Mapping[str, Any]) -> Self:
        if not isinstance(other, dict | View):
            return NotImplemented
        return self.copy().__ior__(other)

    def __ror__(self, other: Mapping[str, Any]) -> Self:
        if not isinstance(other, dict):
            return NotImplemented
        twin = self.copy()
        twin._own = {**other, **twin._editable()}
        return twin

    def __ior__(self, other: Mapping[str, Any]) -> Self:
        self.update(other)
        return self


class LazyRow(View):
    """A mapping and no dict, like the row and the batch of HF's `map`."""

    __slots__ = ("_chunk", "_index", "_own")

    @property
    def data(self) -> dict[str, Any]:
        """All columns, in a plain dict."""
        return {**self}

    @property
    def pa_table(self) -> Any:
        """The row or batch as the input stores it."""
        return self._chunk.table(self._index, list(self._chunk.inputs.names))


class DictRow(View, dict[str, Any]):  # type: ignore[misc]
    """A dict, like the row of HF's `filter`.

    C code that reads a dict's storage directly would find no columns. It finds a key that is no string instead, and
    so fails aloud. `json` asks the storage only whether it is empty.
    """

    __slots__ = ("_chunk", "_index", "_own")

    def __init__(self, chunk: InputChunk, index: int) -> None:
        self._chunk, self._index, self._own = chunk, index, None
        dict.__setitem__(self, UNREAD, UNREAD)

    def popitem(self) -> tuple[str, Any]:
        if not self:
            raise KeyError("popitem(): dictionary is empty")
        key = next(reversed(self))
        return key, self.pop(key)


def views(row_type: type[View], chunk: InputChunk) -> list[View]:
    return list(map(row_type, repeat(chunk), range(len(chunk.rows))))


def dicts(chunk: InputChunk, names: Sequence[str]) -> list[dict[str, Any]]:
    """Return plain dicts of some columns."""
    if len(names) == 1:
        [name] = names
        return [{name: value} for value in chunk[name]]
    return list(each_row({name: chunk[name] for name in names})) if names else [{} for _ in chunk.rows]
