"""Lists the cache, and removes entries that nothing needs."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from parmap.alerts import warn
from parmap.cache.entry import About, DamagedEntryError, Entry, NewerFormatError
from parmap.cache.lookup import KeyFolder
from parmap.cache.row_index import Family
from parmap.files.content.aliases import aliases_of
from parmap.files.content.digests import forget_digests
from parmap.files.owners import remove_owned
from parmap.files.scratch import leased_entries, sweep
from parmap.system.files import is_read_only

POINTERS = "loads"
"""The folder in which one version of a data file leads to the latest load of it."""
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
    lent: dict[str, dict[str, int]] = field(default_factory=dict)
    """The ids of the entries that have borrowed from it, each with the sizes of the files that it needs."""

    def lent_size(self, but: Collection[str] = ()) -> int:
        needs = (sizes for borrower, sizes in self.lent.items() if borrower not in but)
        return sum({name: size for sizes in needs for name, size in sizes.items()}.values())


def list_entries(cache: Path, abandoned: Collection[Path] = ()) -> list[ListedEntry]:
    """Return all entries, the one used last first. The leases in `abandoned` homes do not count."""
    leased, listed = leased_entries(cache, abandoned), []
    for path in (cache / "entries").glob("*"):
        folder = KeyFolder(cache, path.name)
        for entry in folder.entries():
            # Another process may remove an entry while we look at it.
            with contextlib.suppress(OSError):
                state, rows = _examine(entry)
                sizes, used, in_use = entry.sizes(), entry.last_used(), entry.id in leased
                lent = {other: {it: sizes.get(it, 0) for it in names} for other, names in entry.borrowers().items()}
                size = sum(sizes.values())
                listed.append(ListedEntry(folder, entry, entry.about(), state, size, used, rows, in_use, lent))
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
    cache: Path,
    *,
    older_than: float | None = None,
    max_size: int | None = None,
    abandoned: Collection[Path] = (),
    dry_run: bool = False,
) -> list[ListedEntry]:
    """Remove unusable entries, those unused for `older_than` seconds, and the oldest until `max_size` bytes remain.

    `abandoned` are homes of processes on other machines that the user takes for ended.
    """
    now = time.time()

    def unwanted(item: ListedEntry, total: int) -> bool:
        too_old = older_than is not None and now - item.last_used >= older_than
        is_useless = item.state in ("retired", "damaged") or _is_overtaken(item)
        return is_useless or too_old or (max_size is not None and total > max_size)

    if not dry_run:
        _refuse_if_read_only(cache)
        sweep(cache / "tmp")
        for home in abandoned:
            remove_owned(home)
    entries = list_entries(cache, abandoned)
    removed = _remove_where(entries, unwanted, dry_run=dry_run)
    if not dry_run:
        _forget(cache, [item for item in entries if item.entry.path.exists()], older_than)
        Family.forget_gone(cache)
    return removed


def _forget(cache: Path, left: list[ListedEntry], older_than: float | None) -> None:
    """Remove what the cache knows of source files, unless an entry that is left is found through it."""
    origins = {origin for item in left for origin in item.about.origins}
    needed = {aliases_of(cache, origin) for origin in origins}
    forget_digests(cache, _DIGESTS_KEPT_SECONDS if older_than is None else older_than, but=needed)
    for pointer in (cache / POINTERS).glob("*"):
        with contextlib.suppress(OSError):
            if not (cache / "entries" / pointer.read_text(errors="replace")).exists():
                pointer.unlink()


def _is_overtaken(item: ListedEntry) -> bool:
    """Tell whether this is the unfinished entry of a step that another machine has finished since."""
    later = (entry for entry in item.folder.entries() if entry.id > item.entry.id) if item.state == "partial" else ()
    return any(entry.state == "whole" for entry in later)


def _refuse_if_read_only(cache: Path) -> None:
    if cache.exists() and is_read_only(cache):
        raise PermissionError("it is read-only here. Clean it as a user, and on a machine, that may write to it")


def clean_family(cache: Path, origins: Collection[str]) -> list[ListedEntry]:
    """Remove the maps and filters that descend from the same files or loads."""

    def unwanted(item: ListedEntry, _total: int) -> bool:
        return item.about.operation in ("map", "filter") and any(origin in origins for origin in item.about.origins)

    try:
        _refuse_if_read_only(cache)
        return _remove_where(list_entries(cache), unwanted, dry_run=False)
    except OSError as error:
        warn(f"Cannot clean the cache {cache}: {error}.")
        return []


def _remove_where(
    entries: list[ListedEntry], unwanted: Callable[[ListedEntry, int], bool], *, dry_run: bool
) -> list[ListedEntry]:
    """Return what is removed. Of an entry whose segments others still need, the size is that of the rest."""
    left = entries[::-1]
    total = sum(item.size for item in left)
    removed: dict[str, ListedEntry] = {}
    children: dict[str, set[str]] = {}
    for item in left:
        for parent in item.about.parents if item.in_use or item.state != "retired" else ():
            children.setdefault(parent, set()).add(item.entry.id)
    candidates = [item for item in left if not item.in_use and item.state != "newer"]

    def is_needed(item: ListedEntry) -> bool:
        if item.state == "retired" and item.lent:
            return 0 < item.size <= item.lent_size(but=removed)
        # An entry holds only new columns, so it is of no use without the entries that it was built on.
        return item.state == "whole" and bool(children.get(item.entry.id))

    while chosen := next((item for item in candidates if not is_needed(item) and unwanted(item, total)), None):
        candidates.remove(chosen)
        if dry_run or _remove(chosen):
            kept, earlier = chosen.lent_size(but=removed), removed.get(chosen.entry.id, replace(chosen, size=0))
            removed[chosen.entry.id] = replace(earlier, size=earlier.size + chosen.size - kept)
            total -= chosen.size - kept
            candidates += [replace(chosen, state="retired", size=kept)] if kept else []
            for parent in chosen.about.parents:
                children.get(parent, set()).discard(chosen.entry.id)
    return list(removed.values())


def _remove(item: ListedEntry) -> bool:
    folder, entry = item.folder, item.entry
    with folder.locked(None) as held:
        if not held or not entry.path.exists():
            return False
        # Hidden first: a reader that takes its lease after our look then finds nothing, and waits for the lock.
        is_served = entry.state in ("whole", "partial")
        entry.retire()
        if entry.id in leased_entries(folder.cache):
            if is_served:
                entry.reinstate()
            return False
        if not entry.remove() and not entry.borrowers():
            return False
        # The empty lock file stays: one process could lock the removed file, and another a new one of its name.
        with contextlib.suppress(OSError):
            folder.path.rmdir()
    return True
