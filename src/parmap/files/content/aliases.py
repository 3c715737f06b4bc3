"""Names for files that are too large to read just to make a key, such as the shards of a saved dataset.

Such a file is called by its path and identity, which costs nothing. Its digest is taken later, when a step has cost
much more than that read. From then on, the same bytes in the same place get the name that they had first.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from parmap import config
from parmap.contexts import contextmanager
from parmap.files.content.digests import FOLDER, content_digest
from parmap.files.scratch import write_atomically
from parmap.system.identity import Identity
from parmap.system.paths import resolved

CHEAP_BYTES = 64 << 20
# A file in the system's cache is digested some twenty times as fast.
_BYTES_FOR_A_SECOND = 256 << 20
_VERSIONS_KEPT = 64
# When its source was touched, HF writes the same bytes into a folder with another hash in its name.
_HASH = re.compile(r"[0-9a-f]{16,}")

_unread: dict[tuple[Path, str], Identity] = {}
"""By cache and path: the files that this process has named without a digest."""


def own_name(path: str, identity: Identity) -> str:
    return f"{resolved(path)}{identity}"


def first_name(path: str, identity: Identity, name: str) -> str:
    """Return the name that a file's bytes had first. `name` is its `own_name`.

    The file is read only if it was touched, and one of its size has been digested in its place.
    """
    cache = config.cache_dir()
    if any(key.startswith(f"{identity[0]} ") for key in _read(aliases_of(cache, path))):
        return _note(cache, path, identity, name)
    _unread[cache, path] = identity
    return name


@contextmanager
def digesting_sources() -> Iterator[None]:
    """Around a cached step: digest small files first, in case it is killed, and then as many as its time is worth."""
    _catch_up(CHEAP_BYTES)
    start = time.monotonic()
    yield
    _catch_up((time.monotonic() - start) * _BYTES_FOR_A_SECOND)


def aliases_of(cache: Path, path: str) -> Path:
    place = _HASH.sub("", str(resolved(path)))
    return cache / FOLDER / f"{xxhash.xxh3_64_hexdigest(os.fsencode(place))}.names.v1"


def _catch_up(budget: float) -> None:
    for (cache, path), identity in sorted(_unread.copy().items(), key=lambda item: item[1]):
        if (budget := budget - identity[0]) < 0:
            return
        _unread.pop((cache, path), None)
        _note(cache, path, identity, own_name(path, identity))


def _note(cache: Path, path: str, identity: Identity, name: str) -> str:
    with contextlib.suppress(OSError):
        if digest := content_digest(path, identity, cache):
            key, names = f"{identity[0]} {digest}", _read(place := aliases_of(cache, path))
            if key in names:
                name = names[key]
                os.utime(place)
            else:
                place.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(place, json.dumps([(key, name), *names.items()][:_VERSIONS_KEPT]))
    return name


def _read(place: Path) -> dict[str, str]:
    try:
        pairs: Iterable[tuple[str, str]] = json.loads(place.read_bytes())
        return dict(pairs)
    except (OSError, ValueError, TypeError):
        return {}
