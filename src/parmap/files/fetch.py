"""Fetching many small files at once, as a batch of media needs."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from parmap.files.datafile import is_http, is_url

T = TypeVar("T")
R = TypeVar("R")

THREADS = 16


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


def concurrently(function: Callable[[T], R], items: Sequence[T], *, when: bool = True) -> list[R]:
    """Map on threads that have all ended on return, since a live thread would keep the next map from forking."""
    if not when or len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    failures: dict[int, BaseException] = {}
    waiting = list(enumerate(items))[::-1]

    def work() -> None:
        while not failures:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                failures[index] = error

    # Daemons, so that Ctrl-C need not wait for a server.
    threads = [threading.Thread(target=work, name="parmap-fetch", daemon=True) for _ in items[:THREADS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(items))]
