"""Checks that the image and sound files which a job decoded are still the same."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files.fetch import has_version
from parmap.files.threads import concurrently
from parmap.files.urls import is_url, public_name
from parmap.table.arrow import arrays
from parmap.table.codecs.media import has_media
from parmap.table.features import Feature, LargeList, List
from parmap.table.storage.picking import take_apart
from parmap.table.storage.stores import digest_of
from parmap.table.table import Table
from parmap.usage import MEDIA, Used

_HIDDEN = " #hidden "
_SEARCHED_ROWS = 64


@dataclass
class MediaCheck:
    input: Table
    _remote: dict[tuple[str, str], bool] = field(default_factory=dict)
    _is_offline: bool = False

    def changed(self, used: Used) -> list[str]:
        """Return the stored names of the files in a record that have changed."""
        files = used.get(MEDIA, {}).items()
        remote = [file for file in files if is_url(file[0]) and file not in self._remote]
        try:
            if not self._is_offline:
                self._remote.update(zip(remote, concurrently(self._holds_remotely, remote), strict=True))
        except (OSError, DataFileError) as error:
            # Computing it again would fail too, or under on_error="skip" put an empty result in its place.
            self._is_offline = True
            warn(f"The cached result is used, but it is not known whether its remote media files have changed: {error}")
        return [
            file[0] for file in files if not (self._remote.get(file, True) if is_url(file[0]) else has_version(*file))
        ]

    def describe(self, names: Iterable[str]) -> list[str]:
        return [f"media file {name.partition(_HIDDEN)[0]}" for name in names]

    def are_inputs(self, names: list[str]) -> bool:
        """Tell whether all these files belong to rows of the input. Any row may depend on one that does not."""
        return all(name in self._inputs for name in names)

    @cached_property
    def _inputs(self) -> dict[str, str]:
        return {_stored_name(path): path for path in media_paths(self.input)}

    def _holds_remotely(self, file: tuple[str, str]) -> bool:
        name, version = file
        url = self._inputs.get(name) if _HIDDEN in name else name
        return url is not None and has_version(url, version)


def without_secrets(used: Used) -> Used:
    """Leave passwords and signatures out of a record. The check finds the whole URL again in the input."""
    return used | {MEDIA: {_stored_name(name): stamp for name, stamp in used[MEDIA].items()}} if MEDIA in used else used


def media_paths(table: Table) -> Iterator[str]:
    """Yield the paths and URLs that decoding a table's rows would read, and maybe those of rows filtered out of it."""
    for name, feature in table.features.items():
        if has_media(feature):
            store, _ = take_apart(table.stores[name])  # Rows in another order could be read only by copying them.
            for array in store.read(range(store.length)):
                yield from _paths(array, feature)


def rows_with_media(table: Table, names: set[str], first: int = 0) -> Iterator[int]:
    """Yield the rows that hold one of these files, by the names that a record has for them."""
    for batch in table.batches((len(table) + 1) // 2 if len(table) <= _SEARCHED_ROWS else _SEARCHED_ROWS):
        part = Table.from_arrow(batch, table.features)
        if not names.isdisjoint(map(_stored_name, media_paths(part))):
            yield from [first] if len(part) == 1 else rows_with_media(part, names, first)
        first += len(part)


def _paths(array: Any, feature: Feature) -> Iterator[str]:
    if isinstance(feature, List | LargeList):
        yield from _paths(arrays.list_parts(array)[1], feature.feature)
    elif isinstance(feature, dict):
        for name, part in arrays.struct_parts(array).items():
            yield from _paths(part, feature[name]) if has_media(feature[name]) else ()
    elif (parts := arrays.struct_parts(array))["bytes"].null_count:
        yield from filter(None, parts["path"].filter(parts["bytes"].is_null()).to_pylist())


def _stored_name(location: str) -> str:
    public = public_name(location)
    return location if public == location else f"{public}{_HIDDEN}{digest_of([location])}"
