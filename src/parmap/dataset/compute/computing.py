"""Gets a job's table, in five steps: look up its key, schedule what is missing, call, store, and assemble."""

import contextlib
import errno
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from parmap import config
from parmap.alerts import warn
from parmap.cache.assembly import BlobReader, assemble
from parmap.cache.entry import About, DamagedEntryError, Entry
from parmap.cache.keys import Key
from parmap.cache.lookup import KeyFolder, LeasedEntry, Lookup, heeding, resumable, state_of
from parmap.cache.media import MediaCheck
from parmap.cache.records import Commit, Conditions, Result
from parmap.cache.segments import Destination, naming_folder
from parmap.contexts import contextmanager
from parmap.dataset.compute.draft import Draft, StartOverError, amount_of, gaps_between, has_returned
from parmap.dataset.compute.work import Work
from parmap.errors import ParmapError
from parmap.execution import Report, RowError, RunOptions, Scheduler, Task, completed
from parmap.execution.interface.shortcut import ShortcutError
from parmap.execution.protocol.failures import add_note
from parmap.files.content.aliases import digesting_sources
from parmap.files.scratch import Scratch, unique_name
from parmap.introspect import state_reason
from parmap.introspect.state import UNCHECKED, is_doubt
from parmap.progress import Progress
from parmap.table.features import Features
from parmap.table.table import TEMPORARY, Lineage, Table
from parmap.usage import Recorder, is_recording

_INLINE_BYTES = 1 << 20
_SHORT_GAP = 1000
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_NO_WORKER_NEEDED = "no worker was started: the function is a formula, and this process was done with it sooner"


@dataclass(frozen=True)
class StoreOptions:
    """Where a result goes, and which earlier one may stand in for it. Without a key it is temporary."""

    key: Key | None = None
    reuse: bool = True
    in_memory: bool = False
    cache: Path | None = None
    """If not the usual folder."""
    input: Table | None = None
    """The table whose rows the job is called on."""
    recorder: Recorder = field(default_factory=Recorder)
    """What is recorded of the calls, to be checked before their result is used again."""
    correction: Callable[[Result], str | None] = lambda _: None
    """Says what an earlier release may have got wrong in a result."""
    repeats_warnings: bool = False
    """Whether a hit gives the warnings again that computing it gave."""
    retry_skipped: bool = False
    borrowing: Callable[..., Draft] | None = None
    """Makes a draft that takes rows from other entries. It gets the `Lookup`, and then what a `Draft` gets."""
    is_rowwise: bool = False
    """The user has said that a row's result depends on that row alone."""


@dataclass
class Computed:
    table: Table
    report: Report
    result: Result
    entry: Path | None = None


def workers_sharing(work: Work, options: RunOptions) -> int:
    """Return how many copies of the function's state a run would have."""
    return 1 if options.is_one_sequence() or not work.resumes else max(1, min(max(options.workers(), 2), work.units()))


@dataclass
class Computation:
    work: Work
    options: RunOptions
    store: StoreOptions
    desc: str
    lineage: Lineage = field(default_factory=Lineage)
    """The input's."""

    def compute(self) -> Computed:
        work, key = self.work, self.store.key
        if key is None:
            with self._temporary() as draft:
                return self._assemble(*self._run(draft), draft.reader)
        media = MediaCheck(self.store.input or Table({}, Features()))
        folder = KeyFolder(self.store.cache or config.cache_dir(), key.digest)
        lookup = Lookup(
            folder,
            self._conditions(),
            media,
            self.store.correction,
            work.rows_per_unit,
            self.store.retry_skipped,
            self._heeded,
        )
        if hit := self._hit(lookup, repair=False):
            return hit
        if key.earlier and (hit := self._hit(replace(lookup, folder=replace(folder, key=key.earlier)), repair=False)):
            return hit
        with contextlib.ExitStack() as stack:
            try:
                with naming_folder(folder.cache):
                    stack.enter_context(folder.locked(f"this {work.operation} ({work.name})"))
                    if hit := self._hit(lookup, repair=True):
                        return hit
                    about = About(work.name, work.operation, sorted(self.lineage.steps), sorted(self.lineage.origins))
                    resume, borrows = self.store.reuse and work.resumes, self.store.borrowing is not None
                    leased, saved = lookup.begin(about, resume=resume, borrows=borrows)
            except OSError as error:
                if error.errno not in _NOT_WRITABLE:
                    raise
                warn(f"The cache {folder.cache} is not writable, so this result is not cached.")
            else:
                reason, earlier = self._why_computed(key, lookup), {id(commit): commit for commit in saved}
                with digesting_sources(), self._in_entry(lookup, leased, saved) as draft:
                    result, report = self._run(draft)
                if kept := amount_of(work, [commit for commit in draft.commits if id(commit) in earlier]):
                    reason = f"resumed: {kept:,} {work.unit} were saved by an earlier run"
                elif earlier and result.state:
                    reason = f"computed: started from the first row: {state_reason(result.state)}"
                reasons = [*report.reasons, reason, *draft.notes]
                if draft.reused:
                    total = draft.reused + work.amount(0, work.units())
                    reasons.append(f"reused: {draft.reused:,} of {total:,} rows have their results from earlier runs")
                return self._finish(
                    lookup, leased, draft, result, replace(report, reasons=reasons, reused=draft.reused)
                )
        return replace(self, store=replace(self.store, key=None)).compute()

    # Look up

    def _heeded(self, state: str | None) -> str | None:
        """Return the function's state, unless it is a doubt for which paid calls should not be made again."""
        if self.options.policy or self.store.retry_skipped or self.store.is_rowwise:
            return None if is_doubt(state) else state  # A service's client always may have changed.
        return None if self.work.pauses and state == UNCHECKED else state

    def _conditions(self) -> Conditions:
        options = self.options
        fault_policy = f"{options.on_error} {options.timeout} {options.retries}"
        fault_policy += "".join(f" {error.__qualname__}" for error in options.policy.retry_on)
        return Conditions(fault_policy, workers_sharing(self.work, options))

    def _hit(self, lookup: Lookup, *, repair: bool) -> Computed | None:
        if not self.store.reuse or (found := lookup.find(repair=repair)) is None:
            return None
        leased, result = found
        entry = leased.entry
        for message in result.warnings:
            warn(message)
        report = Report(cached=True, reasons=[f"cached: nothing has changed since {entry.path} was computed"])
        if self.store.borrowing is not None and not entry.is_indexed:
            report.reasons.append("later runs cannot reuse its rows, since it was not computed incrementally")
        return self._assemble(result, report, BlobReader(entry.id, entry.path, leased.lease), entry.path)

    def _why_computed(self, key: Key, lookup: Lookup) -> str:
        if not self.store.reuse:
            return "computed: load_from_cache_file=False"
        changes = key.changes(lookup.folder.cache)
        return f"computed: {lookup.reasons[0] if lookup.reasons else changes}"

    # Schedule and call

    def _run(self, draft: Draft, *, tries_shortcut: bool = True) -> tuple[Result, Report]:
        work, options = self.work, self.options
        left = sum(map(len, draft.gaps()))
        share = left and left / work.units() / workers_sharing(work, options)
        shortcut = work.call_shortcut = work.find_call_shortcut(share) if left and tries_shortcut else None
        total, done = (
            draft.reused + amount for amount in (work.amount(0, work.units()), amount_of(work, draft.commits))
        )
        desc = self.desc + (f" ({draft.reused:,} reused)" if draft.reused else "")
        try:
            with (
                self._remembering_warnings() as messages,
                Progress(total, desc, done, work.unit) as bar,
            ):
                if draft.head is not None:
                    bar.update(draft.add(draft.head))
                report = Report(reasons=["there was nothing to compute"])
                if (gaps := draft.gaps()) or draft.head is not None:
                    grace = options.policy.grace if draft.entry is not None and work.resumes else 0
                    # A thread must not run beside a fork, and in this process nothing else can look at the clock.
                    alarm = bar.alarm() if gaps and not options.workers() else contextlib.nullcontext()
                    # With no gap it still refuses what cannot travel, or a trial would pass where the whole job fails.
                    with alarm, Scheduler(work, options, sum(map(len, gaps)) or work.units()) as scheduler:
                        for tasks in self._rounds(draft, bar):
                            for _, commit in completed(scheduler, tasks, tick=lambda: bar.update(0), grace=grace):
                                bar.update(self._add(draft, commit))
                                scheduler.sizer.floor = work.least_units(commit)
                    report = scheduler.report()
                    if not gaps and scheduler.num_workers:
                        report = Report(reasons=[_NO_WORKER_NEEDED])
        except ShortcutError as error:
            return self._start_over(draft, error)
        except StartOverError:
            draft.start_over()
            return self._run(draft)
        conditions = self._conditions()
        if report.retries and conditions.workers == 1:
            conditions = replace(conditions, workers=0)
        lines = dict.fromkeys(line for commit in draft.commits for line in commit.reasons)
        reasons = shortcut.summary(lines) if shortcut else lines
        return draft.result(conditions, messages), replace(report, reasons=[*report.reasons, *reasons])

    def _rounds(self, draft: Draft, bar: Progress) -> Iterator[Iterator[Task]]:
        """Yield tasks for the units that are not known: all at once, or gap by gap where the calls come in order."""
        gaps = deque(draft.gaps())
        if not self.options.is_one_sequence() or self.work.pauses:
            yield _tasks(list(gaps), self.work)
            return
        while gaps:
            gap, before = gaps.popleft(), len(draft.commits)
            yield _tasks([gap], self.work)
            if state_of(draft.commits[before:]):
                # The later rows that an earlier run saved were made without this state.
                bar.update(-draft.discard_from(gap.stop))
                gaps = deque(draft.gaps())

    def _add(self, draft: Draft, commit: Commit) -> int:
        state = self._heeded(commit.state)
        if state and self.options.policy and draft.entry and not any(it.state for it in reversed(draft.commits)):
            warn(f"If this {self.work.operation} stops, it cannot resume: {state_reason(state)}.")
        amount = draft.add(commit)
        commit.state = state  # The journal keeps a doubt, for the run that resumes to decide on.
        return amount

    def _start_over(self, draft: Draft, error: ShortcutError) -> tuple[Result, Report]:
        assert self.work.call_shortcut is not None
        # An earlier run's rows go too, since it may have taken the same shortcut.
        draft.start_over()
        reason = self.work.call_shortcut.give_up(error, f"The {self.work.operation} starts over without it.")
        result, report = self._run(draft, tries_shortcut=False)
        return result, replace(report, reasons=[*report.reasons, reason])

    @contextmanager
    def _remembering_warnings(self) -> Iterator[list[str]]:
        messages: list[str] = []
        if not self.store.repeats_warnings:
            yield messages
            return
        with warnings.catch_warnings(record=True) as caught:
            yield messages
        for category, message in dict.fromkeys((warning.category, str(warning.message)) for warning in caught):
            warn(message, category)
            if category is UserWarning:
                messages.append(message)

    # Store

    def _first_commit(self, saved: list[Commit]) -> Commit | None:
        gaps = gaps_between(saved, self.work.units())
        return self.work.try_in_process(gaps[0].start, gaps[0].stop) if gaps and self.options.is_automatic else None

    @contextmanager
    def _temporary(self) -> Iterator[Draft]:
        head, input = self._first_commit([]), self.store.input
        is_small = head and head.stop == self.work.units() and sum(b.length for b in head.blobs()) <= _INLINE_BYTES
        scratch = None if self.store.in_memory or is_small else Scratch()
        folder = None if scratch is None else scratch.path
        self.work.destination = Destination(folder, inline_bytes=_INLINE_BYTES)
        # A step that runs inside the function of a cached one belongs to the record of that one.
        self.work.recorder = Recorder(files=is_recording(), code=is_recording())
        # Whoever maps a table in memory expects a result that needs no file.
        reader = BlobReader(TEMPORARY + unique_name(), folder, scratch, input is not None and not input.files)
        try:
            with contextlib.closing(Draft(self.work, reader, None, [], head)) as draft:
                yield draft
        except BaseException:
            # A traceback would keep the folder alive, and a notebook keeps its last traceback.
            if scratch is not None:
                scratch.remove()
            raise

    @contextmanager
    def _in_entry(self, lookup: Lookup, leased: LeasedEntry, saved: list[Commit]) -> Iterator[Draft]:
        work, entry = self.work, leased.entry
        work.destination, work.recorder = Destination(entry.path, is_entry=True), self.store.recorder
        reader = BlobReader(entry.id, entry.path, leased.lease)
        borrowing = None if saved else self.store.borrowing
        draft = (Draft if borrowing is None else partial(borrowing, lookup))(work, reader, entry, saved, None)
        if saved and self.store.borrowing:
            draft.notes.append("later runs cannot reuse these rows, since the run that began them was not incremental")
        try:
            with contextlib.closing(draft):
                draft.prepare()
                draft.head = self._first_commit(saved)
                yield draft
        except BaseException as error:
            is_kept = work.resumes and self._keep_for_resume(entry, draft, error)
            draft.release()
            leased.lease.release()
            if not is_kept:
                lookup.folder.drop(entry)
            raise

    def _keep_for_resume(self, entry: Entry, draft: Draft, error: BaseException) -> bool:
        """Tell the user what the next run will start from, and return whether the entry is of any use to it."""
        work = self.work
        try:
            if state := state_of(draft.commits):
                entry.abandon(state)
                line = f"The next run starts from the first row, because {state_reason(state)}."
            elif saved := draft.saved() or amount_of(
                work,
                resumable(
                    heeding(entry.commits(verify=False), self._heeded),
                    work.rows_per_unit,
                    trusts_effects=self.store.retry_skipped,
                ),
            ):
                total = draft.reused + work.amount(0, work.units())
                line = f"{saved:,} of {total:,} {work.unit} are saved and will not be computed again."
            else:
                return False
        except (OSError, DamagedEntryError):
            return False  # Something has deleted the cache, or a part of it.
        if isinstance(error, ParmapError) and len(error.args) == 1:
            error.args = (f"{error.args[0]}\n{line}",)
        else:
            add_note(error, line)
        return True

    def _finish(self, lookup: Lookup, leased: LeasedEntry, draft: Draft, result: Result, report: Report) -> Computed:
        if not result.errors and not has_returned(result.chunks):
            # The function is called for its side effects, which a hit would leave out.
            computed = self._assemble(result, report, draft.reader)
            leased.lease.release()
            draft.release()
            lookup.drop_others(leased.entry)  # One that skipped rows is now out of date.
            lookup.folder.drop(leased.entry)
            return replace(computed, table=Table(computed.table.stores, computed.table.features, self.lineage))
        self.work.finished(leased.entry, draft.commits)
        leased.entry.finish(result, has_record=draft.has_record)
        draft.release()
        lookup.drop_others(leased.entry)
        return self._assemble(result, report, draft.reader, leased.entry.path)

    # Assemble

    def _assemble(self, result: Result, report: Report, reader: BlobReader, entry: Path | None = None) -> Computed:
        origins = self.lineage.origins or frozenset([] if entry is None else [reader.id])
        lineage = Lineage(frozenset([reader.id]), origins, frozenset([] if entry is None else [reader.keeper]))
        base = self.work.base(returned=has_returned(result.chunks))
        report = replace(report, errors=[RowError(index, message) for index, message in result.errors])
        return Computed(assemble(result, base, reader, lineage), report, result, entry)


def _tasks(gaps: list[range], work: Work) -> Iterator[Task]:
    """Only the calls of one task overlap, so async ones get their short gaps in one, which lists their units."""
    joins = work.pauses and len(gaps) > 1
    if scattered := [unit for gap in gaps if joins and len(gap) < _SHORT_GAP for unit in gap]:
        yield Task(0, len(scattered), scattered)
    yield from (Task(gap.start, gap.stop) for gap in gaps if not (joins and len(gap) < _SHORT_GAP))
