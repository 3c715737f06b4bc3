"""Finds the entry of a key that may serve a run, or starts a new one. A lock lets one process at a time change them.

A key can have several whole entries, since the key does not hold what the calls turned out to use. Each has a record of
that, and the newest entry whose record still holds is the hit.

The lock only spares work, since it may not reach other machines. What keeps two writers apart is the lease: each has an
entry of its own, and copies the saved rows of one that another may still be filling.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from parmap import usage
from parmap.alerts import warn
from parmap.cache.entry import About, DamagedEntryError, Entry, NewerFormatError
from parmap.cache.keys import listed
from parmap.cache.media import MediaCheck
from parmap.cache.records import REVISION, Commit, Conditions, Result
from parmap.contexts import contextmanager
from parmap.files.scratch import Lease, has_locks, leased_entries
from parmap.introspect import UNCHECKED, state_reason
from parmap.system.locks import NO_LOCKS
from parmap.usage.kinds import MEDIA, of_code, of_failed_calls, of_kept_rows

logger = logging.getLogger("parmap")

# How many results stay beside the newest, of those that were made from other files.
_VERSIONS_KEPT = 3

Heeded = Callable[[str | None], str | None]
"""Takes what is known of a function's state, and returns it, or None if this run overlooks it."""


@dataclass
class LeasedEntry:
    """An entry that this process uses, and that cleaning therefore leaves alone."""

    entry: Entry
    lease: Lease


@dataclass(frozen=True)
class KeyFolder:
    """All entries of one key."""

    cache: Path
    key: str

    @property
    def path(self) -> Path:
        return self.cache / "entries" / self.key

    def entries(self) -> list[Entry]:
        """Newest first."""
        try:
            return [Entry(path) for path in sorted(self.path.iterdir(), reverse=True) if path.is_dir()]
        except OSError:
            return []

    @contextmanager
    def locked(self, waiting_for: str | None) -> Iterator[bool]:
        """Hold the lock, if there are locks. It dies with its holder. With no `waiting_for`, yield False if taken."""
        from filelock import FileLock, Timeout

        (self.cache / "locks").mkdir(parents=True, exist_ok=True)
        lock, may_go_on = FileLock(self.cache / "locks" / f"{self.key}.lock"), True
        try:
            try:
                # filelock would fall back on a file whose existence is the lock, and which a dead machine leaves.
                if has_locks(self.cache):
                    with contextlib.suppress(Timeout):
                        lock.acquire(blocking=False)
                    if not lock.is_locked and waiting_for is not None:
                        logger.warning("Another process is computing %s. Waiting for its result.", waiting_for)
                        lock.acquire()
                    may_go_on = lock.is_locked
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
            yield may_go_on
        finally:
            lock.release()

    def drop(self, entry: Entry) -> None:
        """Under the lock: stop serving an entry, and remove it unless it is open somewhere."""
        with contextlib.suppress(OSError):
            if entry.state in ("partial", "retired") and entry.id in leased_entries(self.cache):
                return
            entry.retire()
            if entry.id not in leased_entries(self.cache):
                entry.remove()
                self.path.rmdir()


@dataclass
class Lookup:
    """One run's search among the entries of its key."""

    folder: KeyFolder
    conditions: Conditions
    media: MediaCheck
    correction: Callable[[Result], str | None]
    """Says why a result of an earlier revision may be wrong, if it may."""
    rows_per_unit: int = 1
    retries_skipped: bool = False
    heeded: Heeded = lambda state: state
    reasons: list[str] = field(default_factory=list)
    """Why each entry that was passed over does not serve this run, newest first."""
    _refused: set[Entry] = field(default_factory=set)
    _for_other_runs: set[Entry] = field(default_factory=set)
    _with_skipped: Entry | None = None
    _outdated: set[Entry] = field(default_factory=set)

    def find(self, *, repair: bool) -> tuple[LeasedEntry, Result] | None:
        """Return the whole result, if there is one. With `repair`, under the lock, report and drop damage."""
        for entry in self.folder.entries():
            # A lease on an unfinished entry would look like a writer's.
            if entry in self._refused or entry.state == "partial":
                continue
            # The lease comes before the look, as cleaning hides an entry before it looks for leases.
            lease = Lease(self.folder.cache, entry.id)
            if entry.state not in ("whole", "damaged"):
                continue
            try:
                result = entry.result()
                if (reason := self._why_not_whole(entry, result)) is None:
                    entry.touch()
                    return LeasedEntry(entry, lease), result
                self._refused.add(entry)
                self.reasons.append(reason)
            except NewerFormatError:
                pass
            except DamagedEntryError as error:
                lease.release()
                if repair:
                    _warn_of_damage(entry, error)
                    self.folder.drop(entry)
        return None

    def begin(self, about: About, *, resume: bool, borrows: bool = False) -> tuple[LeasedEntry, list[Commit]]:
        """Under the lock: return the entry to fill, with the commits that are known already.

        Those come from an unfinished run, whose entry is taken over or copied, or from a whole one that skipped rows.
        A run that `borrows` gets the rows of an entry with an index in its own way.
        """
        states = {entry: entry.state for entry in self.folder.entries()}
        self._outdated = {entry for entry, state in states.items() if state != "partial"}
        others = [entry for entry in states if not (borrows and entry.is_indexed)]
        sources = [entry for entry in others if entry == self._with_skipped]
        for entry in (entry for entry in others if entry not in self._outdated):
            lease = Lease(self.folder.cache, entry.id)
            if not lease.is_alone() or entry.state != "partial":
                lease.release()
                sources.append(entry)
                continue
            try:
                if resume and (commits := self._usable(entry.commits())):
                    entry.restart(commits)
                    return LeasedEntry(entry, lease), commits
            except DamagedEntryError as error:
                _warn_of_damage(entry, error)
            except NewerFormatError:
                pass
            lease.release()
            self.folder.drop(entry)
        entry_id = Entry.new_id()
        lease = Lease(self.folder.cache, entry_id)
        entry = Entry.create(self.folder.path, entry_id, about)
        for source in sorted(sources, key=lambda it: (it != self._with_skipped, it.id), reverse=True) if resume else ():
            # An earlier release kept no journal, and another machine may finish or drop its entry meanwhile.
            with contextlib.suppress(DamagedEntryError, NewerFormatError, FileNotFoundError):
                if commits := self._usable(source.commits(), warns=self.retries_skipped):
                    entry.take_from(source, commits)
                    return LeasedEntry(entry, lease), commits
        return LeasedEntry(entry, lease), []

    def drop_others(self, latest: Entry) -> None:
        """Keep those made with other variables, modules or files, or two ranks would replace each other's for ever.

        Two machines that finish side by side keep both results, too.
        """
        others = [entry for entry in self.folder.entries() if entry != latest and entry not in self._for_other_runs]
        for entry in others:
            if (state := entry.state) != "newer" and (state != "whole" or entry in self._outdated):
                self.folder.drop(entry)

    def _why_not_whole(self, entry: Entry, result: Result) -> str | None:
        workers = self.conditions.workers
        # Asking may cost a pass over the input, so a good answer is remembered.
        if result.revision < REVISION and not (mark := entry.path / f"right-{REVISION}-{workers}").exists():
            if correction := self.correction(result):
                return f"the cached result is from parmap {entry.about().release}, which {correction}"
            with contextlib.suppress(OSError):
                mark.touch()
        if (state := self.heeded(result.state)) is not None and not result.conditions.has_workers_of(self.conditions):
            origin = "another number of workers" if result.conditions.workers else "several runs or workers"
            return f"the cached result is from {origin}, and {state_reason(state)}"
        repaired: list[str] = []
        for used in entry.used(result):
            changed = list(usage.changes(used))
            if changed and (of_code(used) or len(self._for_other_runs) < _VERSIONS_KEPT):
                self._for_other_runs.add(entry)
            if changed := changed or self.media.describe(self.media.changed(used)):
                return f"changed since the cached result was computed: {listed(changed)}"
            repaired += usage.changes(of_failed_calls(used))
            if usage.is_recording():
                usage.replay(used)  # This step runs inside the function of another.
        if repaired:
            self._with_skipped = self._with_skipped or entry
            return f"changed since the cached result skipped rows: {listed(repaired)}"
        if result.errors and (self.retries_skipped or result.conditions.fault_policy != self.conditions.fault_policy):
            self._with_skipped = self._with_skipped or entry
            why = ", and retry_skipped=True" if self.retries_skipped else " under another on_error, timeout or retries"
            return f"the cached result skipped rows{why}"
        return None

    def _usable(self, commits: list[Commit], *, warns: bool = False) -> list[Commit]:
        doubt, commits = state_of(commits), heeding(commits, self.heeded)
        commits = [replace(commit, used=of_kept_rows(commit.used)) for commit in commits]
        if (reason := self._why_not_resumed(commits)) is None:
            if doubt and doubt != UNCHECKED:
                warn(
                    f"Saved calls are not made again, although {state_reason(doubt)}. If its results depend on that, "
                    "pass load_from_cache_file=False to start from the first row."
                )
            # The repair of a file that stopped the map costs only the rows of its task.
            changed = [self.media.changed(commit.used) for commit in commits]
            files = [file for files in changed for file in files]
            if self.media.are_inputs(files):
                intact = [commit for commit, files in zip(commits, changed, strict=True) if not files]
                return _with_record(resumable(intact, self.rows_per_unit, trusts_effects=self.retries_skipped), commits)
            reason = f"changed since the unfinished run: {listed(self.media.describe(files))}"
        self.reasons.insert(0, f"started from the first row: {reason}")
        if warns:
            warn(f"Despite retry_skipped=True, all rows are called again: {reason}.")
        return []

    def _why_not_resumed(self, commits: list[Commit]) -> str | None:
        if any(commit.revision < REVISION for commit in commits):
            return "an earlier release of parmap left the unfinished result, and its rows cannot be vouched for"
        if state := state_of(commits):
            return state_reason(state)
        runs = sorted((run.start, run.stop) for commit in commits for run in commit.known())
        if any(stop > start for (_, stop), (start, _) in pairwise(runs)):
            return "the earlier run made some rows twice, as the function may have state"
        parts = usage.settled(lambda: (commit.used for commit in commits))
        changed = next(filter(None, (list(usage.changes(part)) for part in parts)), None)
        return f"changed since the unfinished run: {listed(changed)}" if changed else None


def _with_record(kept: list[Commit], commits: list[Commit]) -> list[Commit]:
    """A worker tells of a file only once, so the rows that are kept may rely on the record of those that are not."""
    records = {id(commit.used) for commit in kept}
    others = (commit.used for commit in commits if kept and id(commit.used) not in records)
    rest = ({kind: stamps for kind, stamps in used.items() if kind != MEDIA} for used in others)
    return [*kept, *(Commit(0, 0, [], used=used, runs=[]) for used in rest if used)]


def _warn_of_damage(entry: Entry, error: DamagedEntryError) -> None:
    warn(f"The cache entry {entry.path} is damaged ({error}), so it is computed again.")


def heeding(commits: list[Commit], heeded: Heeded) -> list[Commit]:
    return [replace(commit, state=heeded(commit.state)) for commit in commits]


def state_of(commits: list[Commit]) -> str | None:
    """Return what keeps the function from being known to be stateless."""
    states = [commit.state for commit in commits]
    # The doubt about a failed task counts only if no other task is left to resume from.
    doubt = UNCHECKED if set(states) == {UNCHECKED} else None
    return next((state for state in states if state not in (None, UNCHECKED)), doubt)


def resumable(commits: list[Commit], rows_per_unit: int, *, trusts_effects: bool) -> list[Commit]:
    """Saved rows cannot stand in for calls that built up state, or that were made only for their side effects.

    Whoever asks for just the skipped rows `trusts_effects` of the others to have lasted.
    """
    if state_of(commits) or not (trusts_effects or any(it.returned for commit in commits for it in commit.outputs)):
        return []
    # Rows that were skipped get another chance: the reason may have passed, or they may no longer be skipped.
    kept = (commit.without_skipped(rows_per_unit) for commit in commits if commit.state is None)
    return [commit for commit in kept if any(commit.known())]
