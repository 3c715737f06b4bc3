"""Audio and images travel through a plan encoded, and are fetched and decoded when first looked at."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from parmap.files.urls import is_url
from parmap.table.codecs.media import decode_media
from parmap.table.features import Feature

borrow_files: ContextVar[Callable[[list[str]], list[bytes]] | None] = ContextVar("borrow_files", default=None)
"""Set in a worker that cannot see the caller's disk: gets the content of local files from the caller."""


class Encoded:
    """A cell that holds media. It keeps what it decodes to, so that nothing is downloaded twice."""

    __slots__ = ("decoded", "feature", "is_decoded", "stored")

    def __init__(self, stored: Any, feature: Feature) -> None:
        self.stored = stored
        self.feature = feature
        self.decoded: Any = None
        self.is_decoded = False


def decode_cells(cells: Iterable[Any]) -> None:
    """Decode those of the cells that are encoded, fetching them together."""
    groups: list[list[Encoded]] = []
    for cell in cells:
        if type(cell) is Encoded and not cell.is_decoded:
            for group in groups:
                if group[0].feature == cell.feature:
                    group.append(cell)
                    break
            else:
                groups.append([cell])
    for group in groups:
        stored = [cell.stored for cell in group]
        if borrow := borrow_files.get():
            missing = list(local_files(stored))
            for media, content in zip(missing, borrow([media["path"] for media in missing]), strict=True):
                media["bytes"] = content
        for cell, value in zip(group, decode_media(stored, group[0].feature), strict=True):
            cell.decoded, cell.is_decoded = value, True


def local_files(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the stored media, at any depth, that are only a path on the caller's disk."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        if value["bytes"] is None and value["path"] and not is_url(value["path"]):
            yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from local_files(item)


def decoded_column(cells: list[Any]) -> list[Any]:
    if Encoded not in set(map(type, cells)):
        return cells
    decode_cells(cells)
    return [cell.decoded if type(cell) is Encoded else cell for cell in cells]


def decoded_row(row: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(row, decoded_column(list(row.values())), strict=True))


class MediaRow(dict[str, Any]):
    """What a function gets in place of a row with media: a dict that decodes a column when it is read."""

    def _decoded(self, value: Any) -> Any:
        return decoded_column([value])[0]

    def _decode_all(self) -> None:
        for name in list(self.keys()):
            self[name]

    def __getitem__(self, name: str) -> Any:
        self[name] = value = self._decoded(super().__getitem__(name))
        return value

    def __iter__(self) -> Iterator[str]:
        # dict(row) and {**row} read a dict's storage directly unless its class has an __iter__ of its own.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        return self._decoded(super().pop(name, *default))

    def popitem(self) -> tuple[str, Any]:
        name, value = super().popitem()
        return name, self._decoded(value)

    def setdefault(self, name: str, default: Any = None) -> Any:
        super().setdefault(name, default)
        return self[name]

    def items(self) -> Any:
        self._decode_all()
        return super().items()

    def values(self) -> Any:
        self._decode_all()
        return super().values()

    def __eq__(self, other: object) -> bool:
        return dict(self) == other

    def __ne__(self, other: object) -> bool:
        return dict(self) != other

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def undecoded(self) -> dict[str, Any]:
        """Return a plain dict in which the columns that were not read are still encoded."""
        return dict(super().items())


class MediaBatch(MediaRow):
    def _decoded(self, value: Any) -> Any:
        return decoded_column(value) if type(value) is list else value
