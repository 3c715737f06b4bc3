"""`map` and `filter` on a table: whether to cache, under which key, and what to tell the user afterwards."""

import json
import time
from dataclasses import dataclass, replace
from functools import partial

from parmap import config
from parmap.alerts import warn
from parmap.cache.exports import Export
from parmap.cache.keys import Key
from parmap.dataset.compute.computing import Computation, Computed, StoreOptions, workers_sharing
from parmap.dataset.compute.corrections import correction_of
from parmap.dataset.compute.incremental import INPUT, IncrementalDraft, computed_whole, why_not_incremental
from parmap.dataset.compute.map_work import MapWork
from parmap.dataset.compute.unasked import UnaskedComputation, WatchedWork, staying, unasked_workers, why_no_workers
from parmap.execution import Report, RunOptions
from parmap.execution.worker.environment import changed_settings
from parmap.hf.blocks import stable_digest
from parmap.introspect import Findings, StateWatch, function_name, state_warning, walk
from parmap.table.formatting import Format
from parmap.table.storage.stores import digest_of
from parmap.table.table import Table
from parmap.transform.access import row_access
from parmap.transform.spec import Batches, MapConfig, Spec
from parmap.usage import Recorder

# Packages whose C code asks a dict subclass for its items like any other code.
_RESPECT_DICT_SUBCLASSES = frozenset({"numpy", "parmap", "regex"})
# Names through which Python code can tell a dict subclass from a dict, or go around its methods.
_TELL_DICT_SUBCLASSES = frozenset({"type", "__class__", "dict", "marshal", "eval", "exec"})
_USE_LOCAL_TIME = frozenset({"localtime", "mktime", "ctime", "fromtimestamp", "timestamp", "astimezone"})


@dataclass(frozen=True)
class Caching:
    """The keywords on the cache."""

    keep_in_memory: bool = False
    load_from_cache_file: bool | None = None
    export: Export | None = None
    new_fingerprint: str | None = None
    retry_skipped: bool = False
    depends_on: tuple[str, ...] = ()
    incremental: bool | None = None

    def __post_init__(self) -> None:
        if self.incremental not in (True, False, None):
            raise TypeError(f"incremental must be True, False or None, not {self.incremental!r}.")
        if self.keep_in_memory and self.export is not None:
            raise ValueError("keep_in_memory=True and cache_file_name contradict each other. Pass one of them.")
        if self.new_fingerprint is not None and not (isinstance(self.new_fingerprint, str) and self.new_fingerprint):
            raise ValueError(f"new_fingerprint must be a string that is not empty, not {self.new_fingerprint!r}.")

    def why_not(self, table: Table, *, is_paid: bool) -> str | None:
        """Return the reason not to cache a step on this table, if there is one."""
        if self.keep_in_memory:
            return "keep_in_memory=True"
        if self.load_from_cache_file:
            return None
        if not config.is_caching_enabled():
            return "caching is disabled"
        if self.export is not None or is_paid:
            return None
        if not table.files and not table.lineage.keepers:
            return "the dataset is in memory (load_from_cache_file=True would cache it)"
        return "an earlier step is not cached" if table.is_temporary else None


@dataclass
class Mapped:
    table: Table
    report: Report
    exports: list[str]


def map_table(table: Table, format: Format, spec: Spec, options: RunOptions, caching: Caching, desc: str) -> Mapped:
    spec.check_columns(table.column_names)
    workers = options.workers()
    map_config = MapConfig(
        spec,
        Batches.of(spec, table.num_rows),
        format,
        options.on_error,
        options.timeout,
        shortcuts=options.allows_shortcuts(),
        policy=options.policy,
    )
    is_paid = bool(options.policy) or caching.retry_skipped or bool(caching.incremental)
    why_not = caching.why_not(table, is_paid=is_paid) if table.num_rows else "the dataset is empty"
    # A temporary step has another id in each run. So that paid calls on its result resume, that counts by its values.
    by_values = is_paid and why_not is None and table.is_temporary
    findings, key = None, None
    if why_not is None:
        findings = None if caching.new_fingerprint else walk(spec.roots(format), digest=True)
        key = _key(table, map_config, findings, caching, options, by_values=by_values)
        # Workers refuse an open file or connection with an error of their own, which says the same.
        if key is None and not (workers and not options.trait("uses_threads") and findings and findings.resources):
            why_not = _warn_unhashable(spec, findings)
    if spec.is_filter and not spec.batched and spec.input_columns is None and row_access(spec.function) is None:
        findings = findings or walk(spec.roots(format))
        could_tell = findings.packages - _RESPECT_DICT_SUBCLASSES or findings.names & _TELL_DICT_SUBCLASSES
        map_config = replace(map_config, needs_exact_dicts=bool(could_tell))
    notes = [] if why_not is None else [f"not cached: {why_not}"]
    if (offered := unasked_workers(options)) is not None:
        findings = findings or walk(spec.roots(format))
        if reason := why_no_workers(spec, findings, offered):
            offered, notes = None, [staying(reason), *notes]
    work = (WatchedWork if offered else MapWork)(table, map_config)
    work.findings = findings
    reuse, borrowing, whole = caching.load_from_cache_file is not False, None, None
    if key is not None and (config.is_incremental() if caching.incremental is None else caching.incremental):
        whole = why_not_incremental(work, is_declared=bool(caching.incremental))
        if whole is None and work.units():
            borrowing = partial(IncrementalDraft, key, options, reuse, bool(caching.incremental))
    store = StoreOptions(
        key,
        reuse=reuse,
        in_memory=caching.keep_in_memory,
        input=table,
        # A new_fingerprint stands for all of the code, but files are data.
        recorder=Recorder.beside(
            findings if findings and findings.digest else None, caching.depends_on, table.features
        ),
        correction=partial(correction_of, work, workers_sharing(work, options)),
        retry_skipped=caching.retry_skipped,
        borrowing=borrowing,
        is_rowwise=borrowing is not None and bool(caching.incremental),
    )
    desc += f" (num_proc={workers})" if workers else ""
    parts = work, options, store, desc, replace(table.lineage, steps=frozenset()) if by_values else table.lineage
    computed = (UnaskedComputation(*parts, workers=offered) if offered else Computation(*parts)).compute()
    _warn_of_result(spec, computed)
    if whole is not None and not computed.report.cached:
        notes.append(computed_whole(whole))
    report, result = replace(computed.report, reasons=[*computed.report.reasons, *notes]), computed.table
    if by_values:
        # It shares columns with its input, so it is as temporary to the steps that follow.
        result = Table(result.stores, result.features, result.lineage | table.lineage)
    if caching.keep_in_memory and not spec.is_filter:
        result = result.in_memory()
    exports = [] if caching.export is None else caching.export.write(result, min(workers, len(table)), computed.entry)
    return Mapped(result, report, exports)


def _key(
    table: Table,
    map_config: MapConfig,
    findings: Findings | None,
    caching: Caching,
    options: RunOptions,
    *,
    by_values: bool,
) -> Key | None:
    if findings is not None and findings.digest is None:
        return None
    spec, format = map_config.spec, map_config.format
    keywords = spec.keywords() | {"format": None if format.is_plain else format.type}
    if caching.depends_on:
        keywords["depends_on"] = caching.depends_on  # Their contents are in the record.
    if spec.batched and caching.incremental and options.on_error != "skip":
        keywords["incremental"] = True  # Its batches may be made of other rows than a plain map's.
    if spec.with_rank:
        keywords["num_proc"] = options.workers()
    # Threads can get in each other's way and leave no trace, so their rows then serve only runs on threads.
    if options.workers() > 1 and options.trait("uses_threads") and StateWatch(spec.roots(format)).changed(failed=True):
        keywords["backend"] = "one with threads"
    parts = {f"the keyword {name}": json.dumps(value, default=repr) for name, value in keywords.items()}
    parts[INPUT] = stable_digest(table) if by_values else table.fingerprint
    if findings is None:
        parts["new_fingerprint"] = str(caching.new_fingerprint)
    else:
        # Defaults are left out, so it makes no difference which libraries happen to be imported.
        parts |= {f"the setting {name}": value for name, value in changed_settings().items()}
        if not findings.names.isdisjoint(_USE_LOCAL_TIME) and (time.timezone or time.altzone):
            parts["the time zone"] = repr((time.tzname, time.timezone, time.altzone))
    digest = digest_of([json.dumps(parts), findings and findings.digest])
    step = json.dumps([spec.operation, function_name(spec.function), table.column_names])
    return Key(
        digest, step, {name: digest_of([part]) for name, part in parts.items()} | (findings.parts if findings else {})
    )


def _warn_unhashable(spec: Spec, findings: Findings | None) -> str:
    culprit = findings.unhashable[0] if findings and findings.unhashable else function_name(spec.function)
    warn(
        f"This {spec.operation} is not cached, because it depends on something that cannot be hashed: {culprit}. "
        "Create that object in setup=, or pass new_fingerprint= to name this version of the function yourself."
    )
    return f"{culprit} cannot be hashed"


def _warn_of_result(spec: Spec, computed: Computed) -> None:
    result = computed.result
    if result.state is not None and result.conditions.workers != 1 and (message := state_warning(result.state)):
        warn(message)
    if result.errors:
        (index, message), count = result.errors[0], len(result.errors)
        unit = ("batch" if count == 1 else "batches") if spec.batched else "row" if count == 1 else "rows"
        warn(f"Skipped {count:,} {unit}; report.errors lists each. The first is at row {index:,}: {message}")
