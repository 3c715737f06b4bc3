"""Gets a job's table: from the cache, by filling the gaps of an earlier run, or from scratch."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from parmap import config
from parmap.alerts import warn
from parmap.cache.assembly import Shelf, assemble
from parmap.cache.entry import About, Entry
from parmap.cache.keys import Key
from parmap.cache.records import Commit, Conditions, Result, Span
from parmap.cache.segments import Destination, Segment, naming_folder
from parmap.cache.slots import Claim, Slot, is_resumable
from parmap.cache.unifying import SchemaUnifier
from parmap.dataset.compute.work import Work
from parmap.errors import ParmapError
from parmap.execution import Report, RowError, RunOptions, Scheduler, Task, completed
from parmap.files.scratch import Scratch, unique_name
from parmap.progress import Progress
from parmap.table.table import TEMPORARY, Lineage, Table

_INLINE_BYTES = 1 << 20
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_NO_WORKER_NEEDED = "no worker was started: the function is a formula, and this process was done with it sooner"


@dataclass(frozen=True)
class Keeping:
    """Where a result goes. Without a key it is temporary."""

    key: Key | None = None
    reuse: bool = True
    in_memory: bool = False
    stands_for_memory: bool = False
    """The input is in memory, so the user expects a result that needs no file."""
    cache: Path | None = None
    """If not the usual folder."""


@dataclass
class Computed:
    table: Table
    report: Report
    result: Result
    entry: Path | None = None


@dataclass
class Computation:
    work: Work
    options: RunOptions
    keeping: Keeping
    desc: str
    lineage: Lineage = field(default_factory=Lineage)
    """The input's."""

    def get(self) -> Computed:
        key = self.keeping.key
        if key is None:
            return self._temporary()
        slot = Slot(self.keeping.cache or config.cache_dir(), key.digest)
        if hit := self._look_up(slot, repair=False):
            return hit
        with contextlib.ExitStack() as stack:
            try:
                with naming_folder(slot.cache):
                    stack.enter_context(slot.locked(f"this {self.work.operation} ({self.work.name})"))
                    if hit := self._look_up(slot, repair=True):
                        return hit
                    claim, commits = slot.begin(self._about(), resume=self.keeping.reuse and self.work.resumes)
            except OSError as error:
                if error.errno not in _NOT_WRITABLE:
                    raise
                warn(f"The cache {slot.cache} is not writable, so this result is not cached.")
            else:
                why = key.changes(slot.cache) if self.keeping.reuse else "load_from_cache_file=False"
                return self._into_entry(slot, claim, commits, f"computed: {why}")
        return self._temporary()

    def _about(self) -> About:
        return About(self.work.name, self.work.operation, sorted(self.lineage.steps), sorted(self.lineage.origins))

    def _conditions(self, *, state_is_split: bool) -> Conditions:
        options = self.options
        return Conditions(f"{options.on_error} {options.timeout} {options.retries}", state_is_split)

    def _look_up(self, slot: Slot, *, repair: bool) -> Computed | None:
        conditions = self._conditions(state_is_split=self.options.workers() > 1)
        found = slot.find(conditions, repair=repair) if self.keeping.reuse else None
        if found is None:
            return None
        claim, result = found
        report = Report(cached=True, reasons=[f"cached: nothing has changed since {claim.entry.path} was computed"])
        return self._computed(result, report, Shelf(claim.entry.id, claim.entry.path, claim.lease), claim.entry.path)

    def _temporary(self) -> Computed:
        head = self._head_start([])
        is_small = head and head.stop == self.work.units() and sum(b.length for b in head.blobs()) <= _INLINE_BYTES
        scratch = None if self.keeping.in_memory or is_small else Scratch()
        folder = None if scratch is None else scratch.path
        self.work.destination = Destination(folder, inline_bytes=_INLINE_BYTES)
        shelf = Shelf(TEMPORARY + unique_name(), folder, scratch, self.keeping.stands_for_memory)
        try:
            result, report = self._run([], head, None, shelf)
        except BaseException:
            # A traceback would keep the folder alive, and a notebook keeps its last traceback.
            if scratch is not None:
                scratch.remove()
            raise
        return self._computed(result, report, shelf, None)

    def _into_entry(self, slot: Slot, claim: Claim, commits: list[Commit], reason: str) -> Computed:
        entry = claim.entry
        # Rows that were skipped get another chance: the reason may have passed, or they may no longer be skipped.
        commits = [commit for commit in commits if not commit.errors]
        reasons = [reason]
        if commits:
            reasons = [f"resumed: {self._amount(commits):,} {self.work.unit} were saved by an earlier run"]
        self.work.destination = Destination(entry.path, is_entry=True)
        shelf = Shelf(entry.id, entry.path, claim.lease)
        try:
            with naming_folder(entry.path):
                entry.restart(commits)
            result, report = self._run(commits, self._head_start(commits), entry, shelf)
        except BaseException as error:
            claim.lease.release()
            if self.work.resumes and is_resumable(commits):
                self._tell_what_is_saved(error, commits)
            else:
                slot.drop(entry)
            raise
        if not result.errors and not _returned(result.spans):
            # The function is called for its side effects, which a hit would leave out.
            computed = self._computed(result, report, shelf, None)
            claim.lease.release()
            slot.drop(entry)
            return replace(computed, table=self._unchanged(computed.table))
        entry.finish(result)
        slot.replace_others(entry)
        return self._computed(result, replace(report, reasons=[*report.reasons, *reasons]), shelf, entry.path)

    def _unchanged(self, table: Table) -> Table:
        return Table(table.stores, table.features, self.lineage)

    def _amount(self, commits: list[Commit]) -> int:
        return sum(self.work.amount(commit.start, commit.stop) for commit in commits)

    def _tell_what_is_saved(self, error: BaseException, commits: list[Commit]) -> None:
        saved = self._amount([commit for commit in commits if not commit.errors])
        total = self.work.amount(0, self.work.units())
        line = f"{saved:,} of {total:,} {self.work.unit} are saved and will not be computed again."
        if isinstance(error, ParmapError) and len(error.args) == 1:
            error.args = (f"{error.args[0]}\n{line}",)
        else:
            error.add_note(line)

    def _run(
        self, commits: list[Commit], head: Commit | None, entry: Entry | None, shelf: Shelf
    ) -> tuple[Result, Report]:
        """Add `head` to `commits`, and then what they still lack, as it comes."""
        work = self.work
        # Settling reads what was adopted, and a file must not grow while it is mapped: so two segments.
        adopted, settled = Segment(work.destination), Segment(work.destination)
        bar = Progress(work.amount(0, work.units()), self.desc, self._amount(commits), work.unit)

        def keep(commit: Commit) -> None:
            self._keep(commit, entry, adopted)
            commits.append(commit)
            bar.update(work.amount(commit.start, commit.stop))

        with contextlib.closing(adopted), contextlib.closing(settled):
            if head is not None:
                keep(head)
            if gaps := list(_gaps(commits, work.units())):
                report = self._fill(gaps, bar, keep)
            else:
                report = Report(reasons=["there was nothing to compute"]) if head is None else self._unstarted()
            commits.sort(key=lambda commit: commit.start)
            spans = [span for commit in commits for span in commit.spans]
            features, spans = SchemaUnifier(work.base(returned=_returned(spans)), work.typing(), shelf, settled).settle(
                spans
            )
        errors = [error for commit in commits for error in commit.errors]
        state = next((commit.state for commit in commits if commit.state), None)
        conditions = self._conditions(state_is_split=report.num_proc > 1 or report.retries > 0)
        return Result(features, spans, errors, state, conditions), report

    def _head_start(self, commits: list[Commit]) -> Commit | None:
        gap = next(_gaps(commits, self.work.units()), None)
        return self.work.head_start(*gap) if gap and self.options.is_automatic else None

    def _unstarted(self) -> Report:
        """What cannot travel is refused here too, or a trial on a few rows would pass where the whole job fails."""
        with Scheduler(self.work, self.options, self.work.units()) as scheduler:
            return Report(reasons=[_NO_WORKER_NEEDED]) if scheduler.num_workers else scheduler.report()

    def _fill(self, gaps: list[tuple[int, int]], bar: Progress, keep: Callable[[Commit], None]) -> Report:
        work, options = self.work, self.options
        # A thread must not run beside a fork, and in this process nothing else can look at the clock.
        alarm = contextlib.nullcontext() if options.workers() else bar.alarm()
        with bar, alarm, Scheduler(work, options, sum(stop - start for start, stop in gaps)) as scheduler:
            for _, commit in completed(scheduler, (Task(*gap) for gap in gaps), tick=lambda: bar.update(0)):
                keep(commit)
                scheduler.sizer.min_units = work.least_units(commit)
        return scheduler.report()

    def _keep(self, commit: Commit, entry: Entry | None, segment: Segment) -> None:
        for category, message in commit.warnings:
            warn(message, category)
        if commit.from_afar and self.work.destination.folder is not None:
            for blob in commit.blobs():
                segment.adopt(blob)
            segment.flush()
        if entry is not None and self.work.resumes:
            entry.record(commit)

    def _computed(self, result: Result, report: Report, shelf: Shelf, entry: Path | None) -> Computed:
        origins = self.lineage.origins or frozenset([] if entry is None else [shelf.id])
        lineage = Lineage(frozenset([shelf.id]), origins, frozenset([] if entry is None else [shelf.keeper]))
        base = self.work.base(returned=_returned(result.spans))
        report = replace(report, errors=[RowError(index, message) for index, message in result.errors])
        return Computed(assemble(result, base, shelf, lineage), report, result, entry)


def _returned(spans: list[Span]) -> bool:
    """False if the function was called and never gave anything to store."""
    return not spans or any(span.returned for span in spans)


def _gaps(commits: list[Commit], units: int) -> Iterator[tuple[int, int]]:
    reached = 0
    for start, stop in [*sorted((commit.start, commit.stop) for commit in commits), (units, units)]:
        if reached < start:
            yield reached, start
        reached = stop
