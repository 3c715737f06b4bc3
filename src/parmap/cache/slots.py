"""All entries of one key, and the lock that lets one process at a time change them."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from parmap.alerts import warn
from parmap.cache.entry import About, DamagedEntryError, Entry, NewerFormatError
from parmap.cache.records import Commit, Conditions, Result
from parmap.files.scratch import Lease, leased_entries

logger = logging.getLogger("parmap")


@dataclass
class Claim:
    """An entry that this process uses, and that cleaning therefore leaves alone."""

    entry: Entry
    lease: Lease


@dataclass(frozen=True)
class Slot:
    cache: Path
    key: str

    @property
    def folder(self) -> Path:
        return self.cache / "entries" / self.key

    @property
    def lock_file(self) -> Path:
        return self.cache / "locks" / f"{self.key}.lock"

    def entries(self) -> list[Entry]:
        """Newest first."""
        try:
            return [Entry(path) for path in sorted(self.folder.iterdir(), reverse=True) if path.is_dir()]
        except OSError:
            return []

    @contextlib.contextmanager
    def locked(self, waiting_for: str | None) -> Iterator[bool]:
        """Hold the lock, which dies with its holder. With no `waiting_for`, yield False in place of waiting."""
        from filelock import FileLock, Timeout

        self.lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.lock_file)
        with contextlib.suppress(Timeout):
            lock.acquire(blocking=False)
        try:
            if not lock.is_locked and waiting_for is not None:
                logger.warning("Another process is computing %s. Waiting for its result.", waiting_for)
                lock.acquire()
            yield lock.is_locked
        finally:
            lock.release()

    def find(self, conditions: Conditions, *, repair: bool) -> tuple[Claim, Result] | None:
        """Return the whole result, if there is one. With `repair`, under the lock, report and drop damage."""
        for entry in self.entries():
            # The lease comes before the look, as cleaning hides an entry before it looks for leases.
            claim = Claim(entry, Lease(self.cache, entry.id))
            try:
                if entry.state not in ("whole", "damaged"):
                    continue
                result = entry.result()
                if not result.holds_under(conditions):
                    return None
                entry.touch()
                return claim, result
            except NewerFormatError:
                continue
            except DamagedEntryError as error:
                claim.lease.release()
                if repair:
                    self._discard(entry, error)
                return None
        return None

    def begin(self, about: About, *, resume: bool) -> tuple[Claim, list[Commit]]:
        """Under the lock: take over the partial entry with its commits, or start a new one."""
        partial = next((entry for entry in self.entries() if entry.state == "partial"), None)
        if resume and partial is not None:
            try:
                commits = partial.commits()
            except DamagedEntryError as error:
                self._discard(partial, error)
            except NewerFormatError:
                pass
            else:
                if is_resumable(commits):
                    return Claim(partial, Lease(self.cache, partial.id)), commits
        for entry in self.entries():
            if entry.state == "partial":
                self.drop(entry)
        entry_id = Entry.new_id()
        lease = Lease(self.cache, entry_id)
        return Claim(Entry.create(self.folder, entry_id, about), lease), []

    def replace_others(self, latest: Entry) -> None:
        for entry in self.entries():
            if entry != latest and entry.state != "newer":
                self.drop(entry)

    def drop(self, entry: Entry) -> None:
        """Under the lock: stop serving an entry, and remove it unless it is open somewhere."""
        with contextlib.suppress(OSError):
            entry.retire()
            if entry.id not in leased_entries(self.cache):
                entry.remove()
                self.folder.rmdir()

    def _discard(self, entry: Entry, error: DamagedEntryError) -> None:
        warn(f"The cache entry {entry.path} is damaged ({error}), so it is computed again.")
        self.drop(entry)


def is_resumable(commits: list[Commit]) -> bool:
    """Saved rows cannot stand in for calls that built up state, or that were made only for their side effects."""
    spans = [span for commit in commits for span in commit.spans]
    return all(commit.state is None for commit in commits) and any(span.returned for span in spans)
