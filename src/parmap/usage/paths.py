"""The stamps of a folder's listing, of a path's status and of a whole tree, and the checks of those and of a file."""

import json
import math
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import xxhash

from parmap.files.content.stamps import MISSING, Stamper, holds
from parmap.system.paths import resolved
from parmap.usage.kinds import DECLARED, FILE, LISTING, LOOK, NAMED

MOST_NAMED_FILES = 2000
"""A folder with more entries than this does not count merely because a string names it."""
# Sources count by their code once they are imported. The others change with no bearing on a row.
_NOT_DATA = (".py", ".pyc", ".ipynb", ".log", ".out", ".lock", ".tmp", "-shm", "-journal")
_NOISE = frozenset({"__pycache__", ".git", ".DS_Store"})
_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_SAVED = re.compile(rf"{_STATE}|{_INFO}|{_SPLITS}|(data|cache)-[\w-]+\.arrow")


def listing_stamp(path: str) -> str:
    """The order is the file system's, and differs in a copy."""
    try:
        with os.scandir(path) as entries:
            names = (os.fsencode(entry.name) for entry in entries if entry.name not in _NOISE)
            return f"{sum(map(xxhash.xxh3_128_intdigest, names)) % (1 << 128):x}"
    except OSError:
        return MISSING


def look_stamp(path: str, fields: Collection[str]) -> str:
    """Stamp what kind of thing is there, and these fields of a file's status."""
    try:
        status = os.stat(path)
    except OSError:
        return MISSING
    if stat.S_ISDIR(status.st_mode):
        return "folder"
    return " ".join(["file", *(f"{field} {getattr(status, field)}" for field in fields)])


def files_under(root: str, kind: str, cache: Path) -> dict[str, str] | None:
    """Return the path of each file that counts, by what follows `root` in it. None if a named folder has too many."""
    if not os.path.isdir(root):
        found = {end: root + end for end in ("", "-wal")}  # SQLite keeps the latest changes in that file.
    else:
        found, left = {}, MOST_NAMED_FILES if kind == NAMED else math.inf
        for entry in _entries(root, cache, skips_hidden=kind == NAMED):
            if (left := left - 1) < 0:
                return None
            if kind == DECLARED or not entry.name.endswith(_NOT_DATA):
                found[entry.path.removeprefix(root)] = entry.path
        found = _without_saves(found, kind)
    # Locks and flags come and go, and compiled code would read nothing from them.
    return {end: path for end, path in found.items() if _size(path) > (-1 if kind == DECLARED and end != "-wal" else 0)}


def _without_saves(files: dict[str, str], kind: str) -> dict[str, str]:
    """Leave out saved datasets, or of a declared one its state, which has a random fingerprint.

    Such a dataset is most often the script's own result. Whoever loads one opens its state, which the hooks see.
    """

    def is_saved(end: str) -> bool:
        name = os.path.basename(end)
        if not (_SAVED.fullmatch(name) if kind == NAMED else name == _STATE):
            return False
        return name == _SPLITS or all(end.removesuffix(name) + mark in files for mark in (_STATE, _INFO))

    return {end: path for end, path in files.items() if not is_saved(end)}


def tree_stamp(root: str, kind: str, stamper: Stamper) -> str | None:
    files = files_under(root, kind, stamper.cache)
    return None if files is None else json.dumps({end: stamper(path) for end, path in sorted(files.items())})


def _entries(root: str, cache: Path, *, skips_hidden: bool) -> Iterator[os.DirEntry[str]]:
    pending, seen = [root], {resolved(cache)}
    while pending:
        if (real := resolved(folder := pending.pop())) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name not in _NOISE and not (skips_hidden and entry.name.startswith(".")):
                        pending += [entry.path] if entry.is_dir() else []
                        yield entry
        except OSError:
            continue


def _size(path: str) -> int:
    """It is -1 for all but a regular file."""
    try:
        status = os.stat(path)
    except OSError:
        return -1
    return status.st_size if stat.S_ISREG(status.st_mode) else -1


def _check_file(path: str, stamp: str, cache: Path) -> str | None:
    return None if holds(path, stamp, cache) else f"file {path}"


def _check_listing(path: str, stamp: str, _: Path) -> str | None:
    return None if listing_stamp(path) == stamp else f"the list of files in {path}"


def _check_look(path: str, stamp: str, _: Path) -> str | None:
    now = look_stamp(path, stamp.split()[1::2])
    return None if now == stamp else f"{'folder' if 'folder' in (now, stamp) else 'file'} {path}"


def _check_tree(kind: str) -> Callable[[str, str, Path], str | None]:
    def check(root: str, stamp: str, cache: Path) -> str | None:
        stamps, files = json.loads(stamp), files_under(root, kind, cache)
        if files is None:
            return f"the list of files in {root}"
        edited = (end for end, old in stamps.items() if not holds(root + end, old or MISSING, cache))
        end = min(stamps.keys() ^ files.keys()) if stamps.keys() != files.keys() else next(edited, None)
        return None if end is None else f"file {root}{end}"

    return check


CHECKS: dict[str, Callable[[str, str, Path], str | None]] = {
    FILE: _check_file,
    LISTING: _check_listing,
    LOOK: _check_look,
    NAMED: _check_tree(NAMED),
    DECLARED: _check_tree(DECLARED),
}
