"""`IterableDataset.map`, `filter` and `with_workers`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from parmap.execution import Backend, RunOptions
from parmap.execution.interface.policy import CallPolicy, RetryOn
from parmap.stream.base import StreamBase
from parmap.stream.core.plan import Step, rewrite
from parmap.stream.core.signature import sign
from parmap.stream.runtime.stage import Apply, applied
from parmap.stream.steps.cast import Cast, json_columns
from parmap.stream.steps.filter import Filter
from parmap.stream.steps.function import FunctionOperation
from parmap.stream.steps.map import Map
from parmap.stream.steps.stride_shard import check_ranks
from parmap.table.features import as_features
from parmap.transform.spec import Spec, as_names

NumProc = int | Literal["auto"] | None


# States hold the names and the code of these two.
def unchanged(*_: Any, **__: Any) -> None:
    return None


def keep_all(*_: Any, **__: Any) -> bool:
    return True


class FunctionMethods(StreamBase):
    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: str | Sequence[str] | None = None,
        features: Mapping[str, Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        *,
        num_proc: NumProc = None,
        backend: Backend = None,
        start_method: str | None = None,
        serializer: str | None = None,
        setup: Callable[..., Any] | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        on_error: str | None = None,
        seed: int | None = None,
        shortcuts: bool | None = None,
        retry_on: RetryOn = None,
        max_concurrency: int | None = None,
        rate_limit: float | None = None,
    ) -> Self:
        """Lay what `function` returns over each row, or with `batched=True` over each batch, during iteration.

        Values pass through as they are, unless `features` are given. `setup`, `seed`, `on_error`, `retry_on`,
        `max_concurrency` and `rate_limit` are as in `Dataset.map`, and concern this function only. The other keywords
        after `fn_kwargs` are short for `with_workers`, and concern the whole stream. So does `shortcuts`, though no
        formula runs on a stream.

        >>> stream = stream.map(lambda row: {"text": row["text"].lower()}, num_proc=4)
        """
        spec = Spec(
            unchanged if function is None else function,
            with_indices=with_indices,
            input_columns=as_names(input_columns),
            batched=batched,
            batch_size=batch_size,
            drop_last_batch=drop_last_batch,
            remove_columns=as_names(remove_columns) or (),
            features=None if features is None else as_features(features),
            fn_kwargs=fn_kwargs or {},
            setup=setup,
            seed=seed,
        )
        operation = partial(Map, json=json_columns(self._recipe.plan, spec.features) if spec.features else None)
        plan = self._with_function(operation, spec, on_error, CallPolicy.of(retry_on, max_concurrency, rate_limit))
        if spec.features is not None:
            plan = applied(plan, Cast(spec.features, is_whole=True))
        options = self._options(num_proc, backend, start_method, serializer, retries, timeout, shortcuts)
        return self._derive(plan, options=options)

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
        *,
        num_proc: NumProc = None,
        backend: Backend = None,
        start_method: str | None = None,
        serializer: str | None = None,
        setup: Callable[..., Any] | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        on_error: str | None = None,
        seed: int | None = None,
        shortcuts: bool | None = None,
        retry_on: RetryOn = None,
        max_concurrency: int | None = None,
        rate_limit: float | None = None,
    ) -> Self:
        """Keep the rows for which `function` is true. The keywords are those of `map`.

        >>> stream = stream.filter(lambda row: len(row["text"]) > 200)
        """
        spec = Spec(
            keep_all if function is None else function,
            is_filter=True,
            with_indices=with_indices,
            input_columns=as_names(input_columns),
            batched=batched and function is not None,
            batch_size=batch_size,
            fn_kwargs=fn_kwargs or {},
            setup=setup,
            seed=seed,
        )
        plan = self._with_function(Filter, spec, on_error, CallPolicy.of(retry_on, max_concurrency, rate_limit))
        options = self._options(num_proc, backend, start_method, serializer, retries, timeout, shortcuts)
        return self._derive(plan, options=options)

    def with_workers(
        self,
        num_proc: NumProc = "auto",
        backend: Backend = None,
        *,
        start_method: str | None = None,
        serializer: str | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        on_error: str | None = None,
    ) -> Self:
        """Read, decode, map and filter on `num_proc` workers. The rows and their order stay the same.

        It holds for the whole stream, steps that are added later included. The keywords are those of `Dataset.map`;
        one that is left out keeps its value. Workers run a little ahead, and end when the loop is left.

        >>> for row in stream.map(tokenize).shuffle(seed=0).with_workers(8):
        ...     train(row)
        """
        count: NumProc = num_proc if num_proc is not None else 0 if backend is None else "auto"
        options = self._options(count, backend, start_method, serializer, retries, timeout, None)
        if on_error is None:
            return self._derive(options=options)
        options = replace(options, on_error=on_error)

        def with_policy(step: Step) -> Step:
            if isinstance(step, Apply) and isinstance(step.operation, FunctionOperation):
                return check_ranks(applied(step.inputs[0], replace(step.operation, skips_errors=on_error == "skip")))
            return step

        return self._derive(rewrite(self._recipe.plan, with_policy), options=options)

    def _options(self, *values: Any) -> RunOptions:
        names = ("num_proc", "backend", "start_method", "serializer", "retries", "timeout", "shortcuts")
        given = {name: value for name, value in zip(names, values, strict=True) if value is not None}
        return replace(self._recipe.options, **given)

    def _with_function(
        self, operation: Callable[..., FunctionOperation], spec: Spec, on_error: str | None, policy: CallPolicy
    ) -> Step:
        recipe = self._recipe
        skips = RunOptions(on_error=recipe.options.on_error if on_error is None else on_error).on_error == "skip"
        signature = sign(spec.function, spec.fn_kwargs)
        return check_ranks(applied(recipe.plan, operation(spec, signature, skips, recipe.presenter(), policy=policy)))


def with_pinned_seeds(plan: Step) -> Step:
    """For `take` and `skip`: a function's random numbers can decide which rows reach them, as a shuffle's do."""

    def pin(step: Step) -> Step:
        if isinstance(step, Apply) and isinstance(step.operation, FunctionOperation):
            is_seeded = step.operation.spec.seed is not None
            return replace(step, operation=replace(step.operation, is_pinned=True)) if is_seeded else step
        return step

    return rewrite(plan, pin)
