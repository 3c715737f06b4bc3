"""`Dataset.map`, `Dataset.filter`, and what they leave in the cache."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from parmap import config
from parmap.cache.cleaning import clean_family
from parmap.cache.exports import DEFAULT_SUFFIX, Export
from parmap.dataset.base import DatasetBase
from parmap.dataset.compute.mapping import Caching, map_table
from parmap.execution import Backend, Report, RunOptions
from parmap.execution.interface.policy import CallPolicy, RetryOn
from parmap.keywords import Paths, accept_defaults, as_paths
from parmap.table.features import Features, as_features
from parmap.transform.spec import Spec, as_names


def _same_row(row: Any) -> Any:
    return row


def _nothing_new(*_: Any, **__: Any) -> dict[str, Any]:
    return {}


def _keep_all(*_: Any, **__: Any) -> bool:
    return True


def _export(name: str | os.PathLike[str] | None, suffix_template: str) -> Export | None:
    return None if name is None else Export(os.fspath(name), suffix_template)


class MapMethods(DatasetBase):
    _report: Report | None = None
    _exports: Sequence[str] = ()

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: str | Sequence[str] | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: str | os.PathLike[str] | None = None,
        writer_batch_size: int | None = 1000,
        features: Features | None = None,
        disable_nullable: bool = False,
        fn_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | Literal["auto"] | None = None,
        suffix_template: str = DEFAULT_SUFFIX,
        new_fingerprint: str | None = None,
        desc: str | None = None,
        try_original_type: bool | None = True,
        on_mixed_types: Literal["use_json"] | None = "use_json",
        *,
        backend: Backend = None,
        start_method: str | None = None,
        serializer: str | None = None,
        setup: Callable[..., Mapping[str, Any] | None] | None = None,
        retries: int = 2,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        seed: int | None = None,
        shortcuts: bool | None = None,
        retry_on: RetryOn = None,
        max_concurrency: int | None = None,
        rate_limit: float | None = None,
        retry_skipped: bool = False,
        depends_on: Paths = None,
        incremental: bool | None = None,
    ) -> Self:
        """Call a function on each row, or each batch, and return a dataset with the columns that it gave.

        The function returns a dict of new or changed columns, a table, or None for no change. It may be `async`.
        With `batched=True` it gets and returns a list for each column, and may change the number of rows. The
        keywords up to `on_mixed_types` are those of Hugging Face `datasets`.

        Args:
            num_proc: The number of workers. None or 0 runs in this process; "auto" uses every usable CPU. A short
                job of a simple function is done before they start, unless a backend is named.
            backend: "auto", "serial", "threads", "multiprocessing", "multiprocess", "pathos", "loky", "ray", a
                registered name, an executor from `parmap.get_executor`, or your own `concurrent.futures.Executor` or
                pool of multiprocessing, multiprocess or pathos.
            start_method: "auto", "fork", "forkserver" or "spawn".
            serializer: "auto", "pickle", "cloudpickle" or "dill".
            setup: Runs once in each worker. The dict that it returns is passed to the function as keywords.
                If it requires a parameter `rank`, it gets the worker's.
            retries: How often work is tried again after its worker dies, or a call raises one of `retry_on`.
            timeout: The seconds allowed for one call of the function.
            on_error: "skip" drops a row (a batch, if batched) that fails, and lists it in `report.errors`.
            seed: Seeds `random`, NumPy and torch before each call, from this number and the position.
            shortcuts: False always calls the function, even a simple one that could run on whole columns, and
                uses no faster tokenizer. None leaves that to `PARMAP_SHORTCUTS`. The rows are the same either way.
            retry_on: The exceptions after which a call is made again, with growing waits.
            max_concurrency: The most calls in flight, over all workers.
            rate_limit: The most calls that start in a second, over all workers, retries included.
            retry_skipped: On a cached result, call again just the rows that `on_error="skip"` dropped.
            depends_on: Files or folders whose content the result depends on, where the cache cannot see that itself.
            incremental: True says that a row's result depends on that row alone, so that rows which this function
                has seen in any earlier run are not computed again. None leaves that to `PARMAP_INCREMENTAL`.

        >>> from parmap import Dataset
        >>> Dataset.from_dict({"text": ["A", "B"]}).map(lambda row: {"low": row["text"].lower()}, num_proc=2)[1]
        {'text': 'B', 'low': 'b'}
        """
        accept_defaults("map", {"disable_nullable": disable_nullable}, {"disable_nullable": False})
        if function is None:
            simple = not (with_indices or with_rank or input_columns or fn_kwargs or setup) and self._format.is_plain
            function = _same_row if simple or self._format.is_table else _nothing_new
        spec = Spec(
            function,
            with_indices=with_indices,
            with_rank=with_rank,
            input_columns=as_names(input_columns),
            batched=batched,
            batch_size=batch_size,
            drop_last_batch=drop_last_batch,
            remove_columns=as_names(remove_columns) or (),
            features=None if features is None else as_features(features).copy(),
            fn_kwargs=fn_kwargs or {},
            setup=setup,
            seed=seed,
            try_original_type=bool(try_original_type),
            on_mixed_types=on_mixed_types,
        )
        policy = CallPolicy.of(retry_on, max_concurrency, rate_limit)
        options = RunOptions(num_proc, backend, start_method, serializer, retries, timeout, on_error, shortcuts, policy)
        caching = Caching(
            keep_in_memory,
            load_from_cache_file,
            _export(cache_file_name, suffix_template),
            new_fingerprint,
            retry_skipped,
            as_paths(depends_on),
            incremental,
        )
        return self._transform(spec, options, caching, desc or "Map")

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: str | os.PathLike[str] | None = None,
        writer_batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | Literal["auto"] | None = None,
        suffix_template: str = DEFAULT_SUFFIX,
        new_fingerprint: str | None = None,
        desc: str | None = None,
        *,
        backend: Backend = None,
        start_method: str | None = None,
        serializer: str | None = None,
        setup: Callable[..., Mapping[str, Any] | None] | None = None,
        retries: int = 2,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        seed: int | None = None,
        shortcuts: bool | None = None,
        retry_on: RetryOn = None,
        max_concurrency: int | None = None,
        rate_limit: float | None = None,
        retry_skipped: bool = False,
        depends_on: Paths = None,
        incremental: bool | None = None,
    ) -> Self:
        """Keep the rows for which a function is true. Only their positions are stored; no value is copied.

        With `batched=True` the function returns one bool for each row of its batch. The keywords are those of `map`.

        >>> from parmap import Dataset
        >>> Dataset.from_dict({"n": [1, 2, 3]}).filter(lambda row: row["n"] != 2, num_proc=2).to_dict()
        {'n': [1, 3]}
        """
        spec = Spec(
            _keep_all if function is None else function,
            is_filter=True,
            with_indices=with_indices,
            with_rank=with_rank,
            input_columns=as_names(input_columns),
            batched=batched and function is not None,
            batch_size=batch_size,
            fn_kwargs=fn_kwargs or {},
            setup=setup,
            seed=seed,
        )
        policy = CallPolicy.of(retry_on, max_concurrency, rate_limit)
        options = RunOptions(num_proc, backend, start_method, serializer, retries, timeout, on_error, shortcuts, policy)
        caching = Caching(
            keep_in_memory,
            load_from_cache_file,
            _export(cache_file_name, suffix_template),
            new_fingerprint,
            retry_skipped,
            as_paths(depends_on),
            incremental,
        )
        return self._transform(spec, options, caching, desc or "Filter")

    def _transform(self, spec: Spec, options: RunOptions, caching: Caching, desc: str) -> Self:
        mapped = map_table(self._table, self._format, spec, options, caching, desc)
        dataset = self._derive(mapped.table)
        dataset._report, dataset._exports = mapped.report, mapped.exports
        return dataset

    @property
    def report(self) -> Report | None:
        """How the `map` or `filter` that returned this dataset ran, and why. None for any other dataset.

        >>> from parmap import Dataset
        >>> Dataset.from_dict({"n": [1]}).map(lambda row: row).report.backend
        'serial'
        """
        return self._report

    @property
    def cache_files(self) -> list[dict[str, str]]:
        """The files that hold the rows: those that `cache_file_name` named, or else the ones that are mapped.

        >>> from parmap import Dataset
        >>> Dataset.from_dict({"n": [1]}).cache_files
        []
        """
        return [{"filename": path} for path in self._exports or self._table.files]

    def cleanup_cache_files(self) -> int:
        """Remove the cached maps and filters of the same source that nothing open needs, and return how many.

        >>> from parmap import Dataset
        >>> Dataset.from_dict({"n": [1]}).cleanup_cache_files()
        0
        """
        return len(clean_family(config.cache_dir(), self._table.lineage.origins))
