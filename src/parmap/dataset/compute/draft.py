"""A result while it is computed: the commits that have come in, and the gaps between them."""

import contextlib
from dataclasses import replace
from itertools import pairwise

from parmap.alerts import warn
from parmap.cache.assembly import BlobReader
from parmap.cache.entry import Entry
from parmap.cache.lookup import state_of
from parmap.cache.media import without_secrets
from parmap.cache.records import Commit, Conditions, Result, StoredChunk
from parmap.cache.segments import Segment
from parmap.cache.unifying import SchemaUnifier
from parmap.dataset.compute.work import Work
from parmap.usage import Witness, is_recording, replay


class StartOverError(Exception):
    """The rows that a draft took for known are of no use."""


class Draft:
    """A result while its commits come in."""

    def __init__(self, work: Work, reader: BlobReader, entry: Entry | None, commits: list[Commit], head: Commit | None):
        self.work, self.reader, self.entry, self.commits = work, reader, entry, commits
        self.head = head
        """The rows that this process computed before any worker was asked. They are yet to be added."""
        self.has_record = any(commit.used for commit in commits)
        self.reused = 0
        """The rows beside the work's units, whose results other entries have."""
        self.notes: list[str] = []
        """Lines for the report."""
        self._segment = Segment(work.destination)
        self._witness = Witness(work.recorder)

    def prepare(self) -> None:
        """Settle which units the work has."""

    def release(self) -> None:
        """Let go of the other entries that the result needed until its own was finished."""

    def saved(self) -> int | None:
        """Return what the next run would not compute again, where that is not what it can resume from."""
        return None

    def start_over(self) -> None:
        self.discard_from(0)
        if self.entry is not None:
            self.entry.restart([])
        self._witness = Witness(self.work.recorder)

    def _journaled(self, commit: Commit) -> Commit:
        return commit

    def gaps(self) -> list[range]:
        return gaps_between(self.commits, self.work.units())

    def add(self, commit: Commit) -> int:
        """Save a commit, and return what it counts for on the progress bar."""
        if commit.runs:
            commit.start, commit.stop = commit.runs[0].start, commit.runs[-1].stop
        for category, message in commit.warnings:
            warn(message, category)
        if commit.carries_bytes and self.work.destination.folder is not None:
            for blob in (blob for blob in commit.blobs() if not blob.file):
                self._segment.adopt(blob)
            self._segment.flush()
        self._save(replace(self._journaled(commit), used=self._witness.complete(commit.used)))
        commit.used = {}  # The journal has it, and it may name millions of files.
        self.commits.append(commit)
        return amount_of(self.work, [commit])

    def _save(self, commit: Commit) -> None:
        if self.entry is not None and (self.work.resumes or commit.used):
            self.entry.record(replace(commit, used=without_secrets(commit.used)))
        if commit.used and is_recording():
            replay(commit.used)
        self.has_record |= bool(commit.used)

    def discard_from(self, unit: int) -> int:
        """Forget the commits from a unit on, and return what they counted for."""
        later = [commit for commit in self.commits if commit.start >= unit]
        self.commits[:] = [commit for commit in self.commits if commit.start < unit]
        return amount_of(self.work, later)

    def result(self, conditions: Conditions, warnings: list[str]) -> Result:
        if used := self._witness.complete({}, is_last=True):
            self._save(Commit(0, 0, [], used=used, runs=[]))
        commits = sorted(self.commits, key=lambda commit: commit.start)
        chunks = sorted((chunk for commit in commits for chunk in commit.outputs), key=lambda chunk: chunk.start)
        # A segment of its own, since unifying reads ours, and a file must not grow while it is mapped.
        with contextlib.closing(Segment(self.work.destination)) as segment:
            base = self.work.base(returned=has_returned(chunks))
            features, chunks = SchemaUnifier(base, self.work.type_options(), self.reader, segment).unify(chunks)
        errors = sorted(error for commit in commits for error in commit.errors)
        return Result(features, chunks, errors, state_of(commits), conditions, warnings)

    def close(self) -> None:
        self._segment.close()


def amount_of(work: Work, commits: list[Commit]) -> int:
    return sum(work.amount(run.start, run.stop) for commit in commits for run in commit.known())


def has_returned(chunks: list[StoredChunk]) -> bool:
    """False if the function was called and never gave anything to store."""
    return not chunks or any(chunk.returned for chunk in chunks)


def gaps_between(commits: list[Commit], units: int) -> list[range]:
    edges = [(0, 0), *sorted((run.start, run.stop) for commit in commits for run in commit.known()), (units, units)]
    return [range(stop, start) for (_, stop), (start, _) in pairwise(edges) if stop < start]
