"""`incremental=True`: a row that the same function has seen before gets the result that it got then.

    hash the rows ──► find them in earlier entries ──► call the missing ones ──► one result of borrowed and new chunks

The entries of one function are a *family*, whatever their inputs were. Each lends what its journals hold, so a run
that was killed or that skipped rows is just one more lender.
"""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from parmap import usage
from parmap.alerts import warn
from parmap.cache.assembly import are_interleaved
from parmap.cache.borrowing import MISSING, Borrower, as_run, stored_order, stored_places
from parmap.cache.entry import DamagedEntryError, Entry, Indexed, NewerFormatError
from parmap.cache.keys import Key, listed
from parmap.cache.lookup import Lookup, heeding, state_of
from parmap.cache.media import rows_with_media
from parmap.cache.records import REVISION, Commit, Conditions, Result, StoredChunk
from parmap.cache.row_index import Family, RowSearch, hashes_of, where, write_index
from parmap.cache.segments import Segment, naming_folder
from parmap.dataset.compute.draft import Draft, StartOverError
from parmap.dataset.compute.map_work import MapWork
from parmap.dataset.compute.unasked import generator_states
from parmap.errors import ParmapError
from parmap.execution import RunOptions
from parmap.files.scratch import Lease
from parmap.introspect import UNCHECKED, state_reason
from parmap.introspect.state import is_doubt, is_draw
from parmap.table.arrow.arrays import has_nulls
from parmap.table.convert.value_types import type_of_feature
from parmap.table.features import Feature, Json, LargeList, List, Value, contains, feature_to_dict
from parmap.table.storage.stores import Positions, as_positions, digest_of
from parmap.transform.access import row_access
from parmap.transform.mapper import RESIZES
from parmap.usage.kinds import MEDIA, of_kept_rows

INPUT = "the input dataset"
"""The part of a key that a family leaves out."""


def computed_whole(reason: str) -> str:
    return f"computed whole, and not incrementally: {reason}"


def why_not_incremental(work: MapWork, *, is_declared: bool) -> str | None:
    """Return what rules it out before the function is called, if anything."""
    spec = work.config.spec
    if spec.with_indices or spec.with_rank:
        return f"the function takes {'indices' if spec.with_indices else 'a rank'}"
    if spec.seed is not None:
        return "under seed= a row's result depends on its position"
    if not is_declared and (work.findings is None or work.findings.digest is None):
        return "new_fingerprint may name other functions too (incremental=True says that it does not)"
    if work.is_cheap():
        return "the function is a formula, which is computed sooner than its rows are looked up"
    return None


def _why_whole_batches(work: MapWork, *, is_declared: bool) -> str | None:
    """Return what makes a row's result depend on the others in its batch, even if the function does not."""
    spec, format, table = work.config.spec, work.config.format.type, work.table
    if not is_declared:
        return "PARMAP_INCREMENTAL does not say that the rows of a batch are independent, as incremental=True does"
    if work.config.on_error == "skip":
        return 'on_error="skip" drops a whole batch'
    if spec.drop_last_batch:
        return "drop_last_batch promises the function full batches"
    # In these cases a batch that comes back unchanged keeps the input's types and digits, and a changed one does not.
    if not spec.try_original_type:
        return "under try_original_type=False a row's type depends on its batch"
    if format == "pandas":
        return "under the pandas format a row's type depends on its batch"
    for name in (spec.input_columns or table.features) if format in ("numpy", "torch") else ():
        is_rounded = contains(table.features[name], lambda it: isinstance(it, Json) or it == Value("float64"))
        if is_rounded or any(has_nulls(batch.column(0)) for batch in table.batches(columns=[name])):
            return f"the {format} format converts the column {name!r} by what else is in a batch"
    return None


@dataclass(frozen=True)
class RowKey:
    """What makes two rows the same to a function."""

    family: str
    columns: list[str]
    """Those that its results can depend on."""
    batch_rows: int
    """Rows are matched in batches of so many."""

    @classmethod
    def of(cls, work: MapWork, key: Key, *, by_rows: bool) -> "RowKey":
        config, features, findings = work.config, work.table.features, work.findings
        spec, is_plain = config.spec, config.format.is_plain
        # A format hands back as unchanged what equals the input, and a transform may read anything.
        access = row_access(spec.function) if is_plain else None
        read = set(spec.input_columns or (features if access is None else access.reads))
        # A column that `features=` converts is stored with the results.
        read |= {name for name, it in (spec.features or {}).items() if name in features and it != features[name]}
        # What reads no column gives such things as random ids, which the rows of another dataset must not get too.
        is_whole_row = (access is None and spec.input_columns is None) or read.isdisjoint(features)
        columns = list(features) if is_whole_row else sorted(read & features.keys())
        sees_layout = not is_plain or findings is None or "pa_table" in findings.names
        types = [(name, (feature_to_dict if sees_layout else _as_seen)(features[name])) for name in columns]
        left_out = (INPUT, "the keyword batch_size") if by_rows else (INPUT,)
        parts = {name: part for name, part in (key.parts or {}).items() if name not in left_out}
        code = findings.digest if findings and findings.digest else work.name
        family = digest_of([REVISION, json.dumps([parts, types], default=repr), code, by_rows])
        return cls(family, columns, 1 if by_rows else config.batches.size)


def _as_seen(feature: Feature) -> Any:
    """Describe a feature as far as it shows in Python's values."""
    if isinstance(feature, List | LargeList):
        return [_as_seen(feature.feature)]
    if isinstance(feature, dict):
        return {name: _as_seen(inner) for name, inner in feature.items()}
    # The hash tells these apart, so a column that has held only None may get values.
    is_hashed = isinstance(feature, Value) and type_of_feature(feature) in ("null", "bool", "int", "float", "str")
    return None if is_hashed else feature_to_dict(feature)


def _generators() -> set[str]:
    return {f"{name} {digest_of([state])}" for name, state in generator_states().items()}


class IncrementalDraft(Draft):
    """A result of which earlier entries may have a part. The work's units are those that none of them has."""

    work: MapWork
    entry: Entry

    def __init__(
        self, key: Key, options: RunOptions, reuses: bool, is_declared: bool, lookup: Lookup, *draft: Any
    ) -> None:
        super().__init__(*draft)
        self._options, self._reuses, self._lookup, self._whole = options, reuses, lookup, self.work.config
        reason = _why_whole_batches(self.work, is_declared=is_declared) if self._whole.spec.batched else None
        self.notes += [f"only whole batches are reused: {reason}"] if reason else []
        self._key = RowKey.of(self.work, key, by_rows=reason is None)
        self._family = Family(lookup.folder.cache, self._key.family)
        self._borrower = Borrower(self._whole.batches.rows)
        self._leases: list[Lease] = []
        self._inherited: list[usage.Used] = []
        self._doubt: str | None = None
        self._is_lender = True
        # Workers seed their own generators, and the draws of a service's client are the jitter of its waits.
        self._may_draw = is_declared and not (options.workers() or options.policy or self.work.pauses)
        self._generators = _generators() if self._may_draw else set()
        """The global generators that no call has drawn from yet."""
        self._draws: set[str] = set()

    def prepare(self) -> None:
        work, rows = self.work, self._whole.batches.rows
        if not self._reuses:
            self._family.clear()  # Whoever asks for this distrusts what was computed so far.
        with naming_folder(self.entry.path):
            hashes = hashes_of(work.table.project(self._key.columns), rows, self._key.batch_rows)
            index = write_index(self.entry.path, hashes)
            self._borrow(self.entry.path / index.file)
            self._indexed = Indexed(index, rows, work.table.features, frozenset(self._draws))
            self.entry.set_indexed(self._indexed)
            self._family.add(self.entry)
            missing = where(self._borrower.slots, lambda slots: slots == MISSING)
        self.reused = rows - len(missing)
        batches = replace(self._whole.batches, rows=len(missing), picked=as_run(missing) if self.reused else None)
        work.config = replace(self._whole, batches=batches, is_incremental=True, may_draw=self._may_draw)

    def add(self, commit: Commit) -> int:
        state = self._lookup.heeded(commit.state)
        if RESIZES in commit.reasons:
            commit.reasons = [reason for reason in commit.reasons if reason != RESIZES]
            self._stop_lending(RESIZES)
            if self.reused:
                raise StartOverError
        if state not in (None, UNCHECKED):
            self._meet_state(commit, str(state))
        if self._is_lender and self._generators and (drawn := self._generators - _generators()):
            self._generators, self._draws = self._generators - drawn, self._draws | drawn
            self.entry.set_indexed(replace(self._indexed, draws=frozenset(self._draws)))
        if self._is_lender and self._whole.spec.is_filter:
            commit.called = stored_places(self._called(commit), self._segment)
            self._segment.flush()
        return super().add(commit)

    def _journaled(self, commit: Commit) -> Commit:
        # These units mean nothing to a run that misses other rows, so it must not resume from them.
        return replace(commit, runs=[]) if self.reused else commit

    def saved(self) -> int | None:
        own = [commit for commit in self.commits if commit.state is None]
        if not self._is_lender or not any(chunk.returned for commit in own for chunk in commit.outputs):
            return None
        return self.reused + sum(len(self._called(commit)) for commit in own)

    def start_over(self) -> None:
        super().start_over()
        self._family.clear()  # Or each later run would start over too.
        self.work.config, self.reused, self._is_lender = self._whole, 0, False
        self._inherited.clear()

    def result(self, conditions: Conditions, warnings: list[str]) -> Result:
        if not self.reused:
            return self._ordered(super().result(conditions, warnings))
        with contextlib.closing(Segment(self.work.destination)) as segment:
            borrowed = Commit(0, 0, self._borrower.chunks(self.reader, segment), runs=[])
            if self._whole.spec.is_filter:
                borrowed.called = stored_places(where(self._borrower.slots, lambda it: it != MISSING), segment)
            segment.flush()
        records = (Commit(0, 0, [], used=used, runs=[]) for used in self._inherited)
        self.entry.record_borrowed([replace(borrowed, state=self._doubt), *records])
        for used in self._inherited if usage.is_recording() else ():
            usage.replay(used)  # This step runs inside the function of another.
        self.has_record |= bool(self._inherited)
        self.commits.append(borrowed)
        result = super().result(conditions, warnings)
        if self._doubt and result.state is None:
            # So it is no hit for a map that heeds the doubt.
            result.state, result.conditions = self._doubt, replace(conditions, workers=0)
        return self._ordered(result)

    def release(self) -> None:
        for lease in self._leases:
            lease.release()

    def _ordered(self, result: Result) -> Result:
        if not (self._is_lender or self.reused) or not are_interleaved(result.chunks):
            return result
        with contextlib.closing(Segment(self.work.destination)) as segment:
            result.order = stored_order(result.chunks, self.reader, segment)
            segment.flush()
        return result

    # Borrow

    def _borrow(self, index: Path) -> None:
        search, slots = RowSearch(index), self._borrower.slots
        for entry in self._family.entries():
            if search.is_done:
                break
            # Cleaning may take an entry at any time before we hold its lease, and damage only costs its rows.
            with contextlib.suppress(DamagedEntryError, NewerFormatError, FileNotFoundError):
                slots_of = None
                for rows, theirs in search.matches(entry.path / index.name):
                    if slots_of is None and (slots_of := self._open(entry)) is None:
                        break
                    slots[rows] = slots_of(rows, theirs)
                if slots_of is not None:
                    search.keep(lambda rows: slots[rows] == MISSING)
        if count := self._borrower.give_back_divided():
            self.notes.append(
                f"{count:,} known rows were computed again, since their types cannot be told from those of rows that "
                "are gone: the function returns decimals, or several dtypes in one place"
            )

    def _open(self, entry: Entry) -> Callable[[Positions, Positions], Positions] | None:
        """Return what gives the slots for our rows and the entry's equal ones, or None if it may not lend to us."""
        cache = self._lookup.folder.cache
        self._leases.append(lease := Lease(cache, entry.id))
        # The files of a run that is still going on grow, which they must not while they are mapped.
        if (state := entry.state) != "whole" and not (state == "partial" and lease.is_alone()):
            return None
        indexed, found = entry.lendable()
        doubt, commits = state_of(found), heeding(found, self._lookup.heeded)
        record = list(usage.settled(lambda: (of_kept_rows(commit.used) for commit in commits)))
        stale = {name for used in record for name in self._lookup.media.changed(used)}
        if reason := self._why_not_from(indexed, commits) or self._change_in(record, stale):
            if (note := f"the rows of an earlier run were not reused: {reason}") not in self.notes:
                self.notes.append(note)
            return None
        if doubt and doubt != UNCHECKED and self._doubt is None:
            self._doubt = doubt
            warn(
                f"Rows are reused, although {state_reason(doubt)}. If its results depend on that, pass "
                "load_from_cache_file=False to compute them all."
            )
        for used in (used for used in record if MEDIA in used):
            used[MEDIA] = {name: stamp for name, stamp in used[MEDIA].items() if name not in stale}
        self._inherited += record
        self._draws |= indexed.draws
        lenders = entry.lenders(blob for commit in commits for blob in commit.blobs())
        self._leases += [Lease(cache, lender.id) for lender in lenders]
        slots = self._borrower.slots_in(entry, [commit for commit in commits if commit.state is None], indexed.rows)
        size, table = self._key.batch_rows, self.work.table.project(self._key.columns)
        refused = np.fromiter(rows_with_media(table, stale) if stale else (), np.int64) // size
        return lambda rows, theirs: np.where(np.isin(rows // size, refused), MISSING, slots[theirs])

    def _why_not_from(self, indexed: Indexed, commits: list[Commit]) -> str | None:
        if state := state_of(commits):
            return state_reason(state)
        chunks = [chunk for commit in commits for chunk in commit.outputs]
        if chunks and not self._lookup.retries_skipped and not any(chunk.returned for chunk in chunks):
            return "the function returned nothing, so it is called for its side effects"
        if not self._fits(indexed, chunks):
            return "a column that the function overwrites, converts or drops is not as it was"
        if seeded := indexed.draws & self._generators:
            name = min(seeded).partition(" ")[0]
            return f"the script seeds {name} as it did then, so new rows would draw the numbers that those drew"
        return None

    def _change_in(self, record: list[usage.Used], stale_media: set[str]) -> str | None:
        changed = next(filter(None, (list(usage.changes(used)) for used in record)), None)
        # A function that cannot reach a dataset or a feature has decoded no file but those of its own rows.
        findings = self.work.findings
        if findings is None or findings.packages & {"parmap", "datasets"}:
            changed = changed or self._lookup.media.describe(sorted(stale_media))
        return f"changed since: {listed(changed)}" if changed else None

    def _fits(self, indexed: Indexed, chunks: list[StoredChunk]) -> bool:
        """Tell whether the chunks owe nothing to the differences in the columns that the function does not read."""
        then, now = indexed.features, self.work.table.features
        if then == now:
            return True
        if self._whole.spec.features is not None:
            return False  # The input's features decide which columns are converted, and whether one is left over.
        written = {name for chunk in chunks for name in chunk.type_stats}
        # A returned table drops each column that it does not have, and so does a dict under a format of tables.
        replaces = self._whole.format.is_table or any(
            it.dropped or any(stats.declared for stats in it.type_stats.values()) for it in chunks
        )
        return all(then.get(name) == now.get(name) for name in written) and not (replaces and then.keys() != now.keys())

    # Call

    def _called(self, commit: Commit) -> Positions:
        """Return the rows of a commit that were not skipped."""
        batches = self.work.config.batches
        rows = np.concatenate(
            [as_positions(batches.rows_of(run.start, run.stop)) for run in commit.known() or [range(0)]]
        )
        if not commit.errors:
            return rows
        firsts = np.array(sorted(row for row, _ in commit.errors))
        return rows[~np.isin(rows - rows % batches.size, firsts)]

    def _meet_state(self, commit: Commit, state: str) -> None:
        """Rows that were borrowed from further on were made without this state."""
        first = int(self.work.config.batches.rows_of(commit.start, commit.start + 1)[0])
        is_too_late = bool(self.reused) and len(where(self._borrower.slots[first:], lambda it: it != MISSING)) > 0
        self._stop_lending(state_reason(state))
        if not is_too_late:
            return
        is_here = not self._options.workers() or self._options.trait("uses_threads")
        if is_here and not is_doubt(state) and not is_draw(state):
            self._family.clear()
            raise ParmapError(
                f"This {self.work.operation} cannot be incremental, since {state_reason(state)}, which earlier rows "
                "did not show. Its calls cannot be undone, so run the script again: all rows are then computed."
            )
        raise StartOverError

    def _stop_lending(self, reason: str) -> None:
        if self._is_lender:
            self._is_lender = False
            self.notes.append(computed_whole(reason))
            self.entry.set_indexed(None)
