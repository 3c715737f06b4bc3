"""Fetching many small files at once, as a batch of media needs, and telling later whether they have changed."""

import io
import os
from collections.abc import Callable, Iterable
from functools import partial

import xxhash

from parmap.files.content.stamps import MISSING, holds, read_stamped
from parmap.files.datafile import DataFile
from parmap.files.hub_urls import endpoint, hub_path
from parmap.files.threads import concurrently
from parmap.files.urls import is_http, is_url
from parmap.system.identity import file_identity

OnVersion = Callable[[str, str], None]

_CONTENT = "content "
_PINNED = "pinned"


def fetch_many(locations: Iterable[str | os.PathLike[str]], on_version: OnVersion | None = None) -> list[bytes]:
    """Return the bytes at each path or URL, in order. One that is named twice is fetched once.

    `on_version` gets each location with a text for `has_version`, also where the file is missing.
    """
    names = [os.fspath(location) for location in locations]
    distinct = list(dict.fromkeys(names))
    contents = concurrently(partial(_fetch, on_version), distinct, when=any(map(is_url, distinct)))
    fetched = dict(zip(distinct, contents, strict=True))
    return [fetched[name] for name in names]


def has_version(location: str, version: str) -> bool:
    """Tell whether a file is as `fetch_many` found it. A server that cannot be asked is an error."""
    if not is_url(location):
        return holds(os.path.expanduser(location), version)
    try:
        if version == _PINNED:
            return True
        if version.startswith(_CONTENT):
            return version == _download(location, versioned=True)[1]
        if is_http(location := _as_http(location)):
            from parmap.files import http

            return version == http.describe(location, {}).version
        from parmap.files import filesystems

        return version == filesystems.describe(location).version
    except (FileNotFoundError, NotADirectoryError):
        return version == MISSING


def _fetch(on_version: OnVersion | None, location: str) -> bytes:
    try:
        data, version = _download(location, versioned=on_version is not None)
    except (FileNotFoundError, NotADirectoryError):
        if on_version is not None:
            on_version(location, MISSING)
        raise
    if on_version is not None:
        on_version(location, version)
    return data


def _download(location: str, *, versioned: bool) -> tuple[bytes, str]:
    """The version is taken before the bytes, so that a change between the two is noticed later."""
    if not is_url(location):
        with open(os.path.expanduser(location), "rb") as opened:
            return read_stamped(file_identity(opened.fileno()), opened.read) if versioned else (opened.read(), "")
    is_pinned = (path := hub_path(location)) is not None and path.is_pinned
    if is_http(location := _as_http(location)):
        from parmap.files import http, opening

        file, data = http.download(location)
        if file.codings:
            data = b"".join(iter(partial(opening.decoded(io.BytesIO(data), file).read, 1 << 20), b""))
    else:
        from parmap.files import filesystems

        file = filesystems.describe(location) if versioned else DataFile(location, None)
        data = filesystems.download(location)
    return data, _PINNED if is_pinned else file.version or _CONTENT + xxhash.xxh3_64_hexdigest(data)


def _as_http(url: str) -> str:
    """The Hub's own file system would list a folder for each file."""
    if (path := hub_path(url)) is None:
        return url
    from parmap.files.hub import refuse_if_offline

    refuse_if_offline(url)
    return path.resolve_url(endpoint({}))
