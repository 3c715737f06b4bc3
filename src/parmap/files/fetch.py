"""Fetching many small files at once, as a batch of media needs."""

import os
from collections.abc import Iterable

from parmap.files.datafile import is_http, is_url
from parmap.files.threads import concurrently


def fetch_many(locations: Iterable[str | os.PathLike[str]]) -> list[bytes]:
    """Return the bytes at each path or URL, in order. One that is named twice is fetched once."""
    names = [os.fspath(location) for location in locations]
    distinct = list(dict.fromkeys(names))
    fetched = dict(zip(distinct, concurrently(fetch, distinct, when=any(map(is_url, distinct))), strict=True))
    return [fetched[name] for name in names]


def fetch(location: str) -> bytes:
    if is_http(location):
        from parmap.files import http

        return http.download(location)
    if is_url(location):
        from parmap.files import filesystems

        return filesystems.download(location)
    with open(os.path.expanduser(location), "rb") as file:
        return file.read()
