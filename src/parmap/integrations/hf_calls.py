"""One call of HF's `map` or `filter` after `install()`: on parmap where that gives the same, or else on HF's own."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import datasets
import pyarrow as pa

from parmap import config
from parmap.cache.exports import DEFAULT_SUFFIX, Export
from parmap.dataset.dataset import Dataset
from parmap.dataset.ops.rewriting import Storing, rewritten
from parmap.errors import ParmapError, SchemaError, SerializationError
from parmap.execution import Report, RunOptions
from parmap.hf import patching
from parmap.introspect import StateWatch, function_name
from parmap.table.convert.decode import holds_json
from parmap.table.features import Features, arrow_type
from parmap.table.table import Table

logger = logging.getLogger("parmap")
reports = logging.getLogger("parmap.reports")

# Without these keywords a call gives the same rows.
_ONLY_SPEED = frozenset({"backend", "start_method", "serializer", "retries", "shortcuts", "incremental"})


@dataclass
class HfCall:
    original: Callable[..., Any]
    operation: str
    dataset: Any
    given: dict[str, Any]
    """The arguments that HF knows, by name."""
    ours: dict[str, Any]
    """The keywords that only parmap has."""

    def run(self) -> tuple[Any, Report]:
        has_no_cache, has_no_bars = not datasets.is_caching_enabled(), datasets.are_progress_bars_disabled()
        with config.switched_off(caching=has_no_cache, progress_bars=has_no_bars):
            result, report = self._run()
        reports.info("%s: %s", self._name, report)
        return result, report

    @property
    def _name(self) -> str:
        return f"{self.operation}({function_name(self.given.get('function'))})"

    @property
    def _needs_parmap(self) -> list[str]:
        return sorted(name for name, value in self.ours.items() if value is not None and name not in _ONLY_SPEED)

    def _run(self) -> tuple[Any, Report]:
        dataset, given = self.dataset, self.given
        if reason := patching.why_inexact(dataset, given):
            return self._on_hf(reason)
        keywords, known = (inspect.signature(it).parameters for it in (self.original, getattr(Dataset, self.operation)))
        if unknown := [name for name in keywords if name not in known]:
            return self._on_hf(f"this version has the keyword {unknown[0]}, which parmap does not know")
        if not len(dataset) or given.get("function") is None:
            return self._on_hf("there is no function to call, or no row", is_plain=True)
        if self.operation == "filter" and given.get("cache_file_name") is not None:
            return self._on_hf("the cache_file_name of a filter holds HF's indices")
        if not self._needs_parmap and patching.has_cache_file(given):
            return self._on_hf("it loads the file that cache_file_name names")
        if given.get("new_fingerprint") is not None:
            datasets.fingerprint.validate_fingerprint(given["new_fingerprint"])
        try:
            source = Dataset.from_hf(dataset)
        except SchemaError as error:
            return self._on_hf(str(error))
        if dataset.cache_files and not source.cache_files:
            return self._on_hf("parmap cannot tell that the dataset's files still hold its rows")
        export = self._export()
        watch = StateWatch({"function": given["function"], "fn_kwargs": given.get("fn_kwargs")})
        changed: dict[str, Any] = {"cache_file_name": None}
        # Before 4.7, HF fills dicts up with each other's keys. Before 4.1, one process is the caller's own.
        if "on_mixed_types" in known and "on_mixed_types" not in keywords:
            changed["on_mixed_types"] = None
        if given.get("num_proc") == 1 and patching.hf_version() < (4, 1) and not self.ours:
            changed["num_proc"] = 0
        try:
            done = getattr(source, self.operation)(**given | changed, **self.ours)
        except (SchemaError, SerializationError) as error:
            # HF accepts more, but may start afresh only with a function that is still as it was.
            if self._needs_parmap or watch.changed():
                raise
            return self._on_hf(f"parmap refused it. {error}")
        return self._result(source, done, export), done.report

    def _export(self) -> Export | None:
        if (name := self.given.get("cache_file_name")) is None:
            return None
        if self.given.get("keep_in_memory"):
            raise ValueError("keep_in_memory=True and cache_file_name contradict each other. Pass one of them.")
        return Export(str(name), self.given.get("suffix_template", DEFAULT_SUFFIX))

    def _result(self, source: Dataset, done: Dataset, export: Export | None) -> Any:
        table = done._table if self.operation == "filter" else self._with_hf_features(source, done._table)
        if export is not None:
            shards = min(RunOptions(self.given.get("num_proc")).workers(), len(table))
            table = Table.from_files(export.write(table, shards, None), table.features)
        is_same = table.stores == source._table.stores and list(table.features.items()) == list(source.features.items())
        # A map that returns anything leaves no row order behind, and programs read `data` on that account.
        if self.dataset._indices is not None and table.lineage.steps:
            is_same = False
        is_filter = self.operation == "filter"
        return patching.hf_result(self.dataset, None if is_same else table, self.given, is_filter=is_filter)

    def _with_hf_features(self, source: Dataset, table: Table) -> Table:
        """parmap types a column by its values alone. HF keeps an old feature wherever a cast succeeds."""
        given = self.given
        if given.get("features") is not None or source._format.is_table:
            return table
        tries = given.get("try_original_type", True) or not given.get("batched")
        for name, new in table.features.items():
            old, wanted = source.features.get(name), patching.as_inferred(new)
            if holds_json(new) or table.stores[name] is source._table.stores.get(name):
                continue
            if tries and old is not None and not holds_json(old):
                fits = old == new or patching.fits_as_hf(table, name, self.dataset.features[name])
                wanted = old if fits else wanted
            if wanted != new or arrow_type(wanted) != arrow_type(new):
                features = Features({name: wanted})
                cast = partial(patching.cast_as_hf, features._as_hf()[name])
                # Where a later value does not fit HF fails, and the wider type is the better answer.
                with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
                    column = rewritten(table.project([name]), cast, features, "cast as HF", Storing())
                    table = table.with_columns(column)
        return table

    def _on_hf(self, reason: str, *, is_plain: bool = False) -> tuple[Any, Report]:
        if self._needs_parmap and not is_plain:
            raise ParmapError(
                f"{self._name} must run on Hugging Face's own method, which has no keyword {self._needs_parmap[0]}: "
                f"{reason}. Convert the dataset with parmap.Dataset.from_hf() to run it on parmap all the same."
            )
        if not is_plain:
            _log_once(f"parmap leaves {self._name} to Hugging Face datasets: {reason}")
        asked = self.given.get("num_proc")
        workers = {"num_proc": RunOptions(asked).workers() or None} if asked in ("auto", 0) else {}
        result = self.original(self.dataset, **self.given | workers)
        return result, Report(backend="datasets", reasons=[f"Hugging Face's own method ran: {reason}"])


@cache
def _log_once(message: str) -> None:
    logger.warning(message)
