"""Lists the cache, and removes entries that nothing needs."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from parmap.cache.entry import About, DamagedEntryError, Entry, NewerFormatError
from parmap.cache.lookup import KeyFolder
from parmap.files.digests import forget_digests
from parmap.files.scratch import leased_entries, sweep

_DIGESTS_KEPT_SECONDS = 90 * 86400


@dataclass(frozen=True)
class ListedEntry:
    folder: KeyFolder
    entry: Entry
    about: About
    state: str
    size: int
    last_used: float
    rows: int | None
    in_use: bool


def list_entries(cache: Path) -> list[ListedEntry]:
    """Return all entries, the one used last first."""
    leased, listed = leased_entries(cache), []
    for path in (cache / "entries").glob("*"):
        folder = KeyFolder(cache, path.name)
        for entry in folder.entries():
            # Another process may remove an entry while we look at it.
            with contextlib.suppress(OSError):
                state, rows = _examine(entry)
                size, used = entry.size(), entry.last_used()
                listed.append(ListedEntry(folder, entry, entry.about(), state, size, used, rows, entry.id in leased))
    return sorted(listed, key=lambda item: (item.last_used, item.entry.id), reverse=True)


def _examine(entry: Entry) -> tuple[str, int | None]:
    state = entry.state
    try:
        if state == "whole":
            return state, entry.result().num_rows
        if state == "partial":
            return state, sum(chunk.count for commit in entry.commits(verify=False) for chunk in commit.outputs)
    except DamagedEntryError:
        return "damaged", None
    except NewerFormatError:
        return "newer", None
    return state, None


def clean(
    cache: Path, *, older_than: float | None = None, max_size: int | None = None, dry_run: bool = False
) -> list[ListedEntry]:
    """Remove unusable entries, those unused for `older_than` seconds, and the oldest until `max_size` bytes remain."""
    now = time.time()

    def unwanted(item: ListedEntry, total: int) -> bool:
        too_old = older_than is not None and now - item.last_used >= older_than
        return item.state in ("retired", "damaged") or too_old or (max_size is not None and total > max_size)

    if not dry_run:
        sweep(cache / "tmp")
        forget_digests(cache, _DIGESTS_KEPT_SECONDS if older_than is None else older_than)
    return _remove_where(cache, unwanted, dry_run=dry_run)


def clean_family(cache: Path, origins: Collection[str]) -> list[ListedEntry]:
    """Remove the maps and filters that descend from the same files or loads."""

    def unwanted(item: ListedEntry, _total: int) -> bool:
        return item.about.operation in ("map", "filter") and any(origin in origins for origin in item.about.origins)

    return _remove_where(cache, unwanted, dry_run=False)


def _remove_where(cache: Path, unwanted: Callable[[ListedEntry, int], bool], *, dry_run: bool) -> list[ListedEntry]:
    left = list_entries(cache)[::-1]
    total, removed = sum(item.size for item in left), []
    children: dict[str, set[str]] = {}
    for item in left:
        for parent in item.about.parents:
            children.setdefault(parent, set()).add(item.entry.id)
    candidates = [item for item in left if not item.in_use and item.state != "newer"]

    def is_needed(item: ListedEntry) -> bool:
        # An entry holds only new columns, so it is of no use without the entries that it was built on.
        return item.state == "whole" and bool(children.get(item.entry.id))

    while chosen := next((item for item in candidates if not is_needed(item) and unwanted(item, total)), None):
        candidates.remove(chosen)
        if dry_run or _remove(chosen):
            removed.append(chosen)
            total -= chosen.size
            for parent in chosen.about.parents:
                children[parent].discard(chosen.entry.id)
    return removed


def _remove(item: ListedEntry) -> bool:
    folder, entry = item.folder, item.entry
    with folder.locked(None) as held:
        if not held or not entry.path.exists():
            return False
        # Hidden first: a reader that takes its lease after our look then finds nothing, and waits for the lock.
        if whole := entry.state == "whole":
            entry.retire()
        if entry.id in leased_entries(folder.cache):
            if whole:
                entry.reinstate()
            return False
        entry.remove()
        # The empty lock file stays: one process could lock the removed file, and another a new one of its name.
        with contextlib.suppress(OSError):
            folder.path.rmdir()
    return True
