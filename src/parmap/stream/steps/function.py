"""What `map` and `filter` share: showing a row or batch to the user's function, and gathering what comes of it."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from parmap.execution import Worker
from parmap.execution.interface.policy import CallPolicy
from parmap.execution.protocol.failures import add_note, not_an_end
from parmap.execution.worker.calls import Caller, Calls, is_async
from parmap.stream.core.media import MediaBatch, MediaRow, decoded_row
from parmap.stream.core.operation import EVERYTHING, Kernel, Operation, OperationResult, RunInfo
from parmap.stream.core.presenting import Presenter
from parmap.stream.core.rows import Row, Rows, Stored, as_columns, as_dicts, joined
from parmap.stream.core.signature import Signature
from parmap.transform.copies import exact_copy
from parmap.transform.formatted import FormattedInput, before_call
from parmap.transform.spec import Spec

Call = Callable[[Any, int], Any]
"""Takes a row and gives a row or None, or takes a batch and gives its rows. The number is the position."""


class CallInput(NamedTuple):
    source: Any
    """The row, or the batch's rows."""
    cells: dict[str, Any]
    """The same as a dict that the function has not seen, with media still encoded."""
    arguments: tuple[Any, ...]
    position: int
    before: FormattedInput | None = None
    """For a map under a format that loses something."""


@dataclass(frozen=True, eq=False)
class FunctionOperation(Operation):
    is_costly: ClassVar[bool] = True

    spec: Spec
    signature: Signature
    skips_errors: bool
    presenter: Presenter
    is_pinned: bool = False
    """It comes before a `take` or `skip`, so its seed gives the numbers of epoch 0 in every epoch."""
    policy: CallPolicy = CallPolicy()  # noqa: RUF009

    @abstractmethod
    def finish(self, shown: CallInput, output: Any) -> Any:
        """Return what becomes of a row or batch, given what the function returned for it."""

    def plain_call(self, function: Callable[..., Any]) -> Call | None:
        """Return a faster `Call` for a function that takes just a row of Python values."""
        return None

    def bind(self, worker: Worker, epoch: int, timeout: float | None) -> Kernel:
        return FunctionKernel(self, worker, 0 if self.is_pinned else epoch, timeout)

    def roots(self) -> dict[str, object]:
        return self.spec.roots(self.presenter.format)

    def describe(self) -> str:
        spec = self.spec
        keywords = {
            "with_indices": spec.with_indices or None,
            "input_columns": None if spec.input_columns is None else list(spec.input_columns),
            "batch_size": ("all" if self.unit == EVERYTHING else self.unit) if spec.batched else None,
            "drop_last_batch": (spec.batched and spec.drop_last_batch) or None,
            "remove_columns": sorted(spec.remove_columns) or None,
            "seed": spec.seed,
            "on_error": "skip" if self.skips_errors else None,
        }
        given = "".join(f", {name}={value}" for name, value in keywords.items() if value is not None)
        return f"{spec.operation}({self.signature.name}{given})"

    @property
    def unit(self) -> int:
        size = self.spec.batch_size
        return 1 if not self.spec.batched else int(size) if size and size > 0 else EVERYTHING

    @property
    def is_one_to_one(self) -> bool:
        return not (self.spec.batched or self.drops_rows)

    @property
    def uses_position(self) -> bool:
        return self.spec.batched or self.spec.with_indices or self.spec.seed is not None

    @property
    def allows_block_order(self) -> bool:
        return not self.spec.with_indices

    @property
    def drops_rows(self) -> bool:
        return self.spec.is_filter or self.skips_errors

    @property
    def works_ahead(self) -> bool:
        return is_async(self.spec.function)

    def locate(self, position: int, count: int = 1) -> str:
        if not self.spec.batched:
            return f"row {position:,}"
        return f"the batch of rows {position:,} to {position + count - 1:,}"

    def where(self, shown: CallInput) -> str:
        return self.locate(shown.position, len(shown.source))

    def show(self, source: Any, position: int) -> CallInput:
        spec = self.spec
        source = exact_copy(source) if self.policy.retry_on else source  # A retry must not see this call's edits.
        cells: dict[str, Any] = {}
        if spec.batched and isinstance(source, Stored) and self.presenter.format.is_table:
            view = self.presenter.batch(source)
        else:
            cells = as_columns(source) if spec.batched else source
            view = self._view(cells)
        arguments = (view,) if spec.input_columns is None else self._picked(view, spec.input_columns)
        if spec.with_indices:
            arguments += (list(range(position, position + len(source))) if spec.batched else position,)
        before = None if spec.is_filter else before_call(self.presenter.format, view)
        return CallInput(source, cells, arguments, position, before)

    def _view(self, cells: dict[str, Any]) -> Any:
        presenter, batched = self.presenter, self.spec.batched
        if batched and self.spec.is_filter:
            # The kept rows are made from the cells, so the function must not be able to sort or shorten those.
            cells = {name: list(values) for name, values in cells.items()}
        if not presenter.format.is_plain:
            return presenter.columns(cells) if batched else presenter.row(decoded_row(cells))
        return (dict if not presenter.has_media else MediaBatch if batched else MediaRow)(cells)

    def _picked(self, view: Any, names: Iterable[str]) -> tuple[Any, ...]:
        present = getattr(view, "column_names", view)
        if missing := [name for name in names if name not in present]:
            raise ValueError(f"input_columns names {missing}, but the stream's columns are {list(present)}.")
        return tuple(view[name] for name in names)


class FunctionKernel(Kernel):
    def __init__(self, operation: FunctionOperation, worker: Worker, epoch: int, timeout: float | None) -> None:
        spec, self._operation = operation.spec, operation
        self._call: Call | None = None
        self.caller = Caller(
            spec.function,
            worker,
            keywords=spec.fn_kwargs,
            setup=spec.setup,
            seed=spec.seed,
            epoch=epoch,
            on_error="skip" if operation.skips_errors else "raise",
            timeout=timeout,
            policy=operation.policy,
            adapt=self._adapt_async if operation.works_ahead else self._adapt,
            watched=None if worker.rank is None else operation.roots(),
        )

    def _adapt(self, function: Callable[..., Any]) -> Call:
        operation, spec = self._operation, self._operation.spec
        show, finish = operation.show, operation.finish

        def call(source: Any, position: int) -> Any:
            shown = show(source, position)
            return finish(shown, function(*shown.arguments))

        presenter = operation.presenter
        is_plain = presenter.format.is_plain and not (presenter.has_media or spec.batched or spec.with_indices)
        is_plain = is_plain and spec.input_columns is None and not operation.policy
        self._call = (is_plain and operation.plain_call(function)) or call
        return self._call

    def _adapt_async(self, function: Callable[..., Awaitable[Any]]) -> Call:
        operation = self._operation

        async def call(source: Any, position: int) -> Any:
            shown = operation.show(source, position)
            return operation.finish(shown, await function(*shown.arguments))

        return call

    def each(self, rows: Iterable[Row], positions: range) -> Iterator[Row]:
        if self._call is None or self._operation.spec.seed is not None or self._operation.policy:
            return super().each(rows, positions)
        return self._each(self._call, rows, positions)

    def _each(self, call: Call, rows: Iterable[Row], positions: range) -> Iterator[Row]:
        """Go round `Caller`, whose cost for each run would here be paid for each row."""
        for row, position in zip(rows, positions, strict=True):
            try:
                result = call(row, position)
            except Exception as error:
                add_note(error, f"The function failed at {self._operation.locate(position)}.")
                if isinstance(error, StopIteration):
                    raise not_an_end(error) from error
                raise
            yield result

    def run(self, rows: Rows, info: RunInfo) -> OperationResult:
        operation, size = self._operation, len(rows)
        unit = min(operation.unit, size)
        if not operation.spec.batched:
            sources: list[Any] = as_dicts(rows)
        elif operation.spec.drop_last_batch and size < operation.unit != EVERYTHING:
            return OperationResult([], size, [])
        else:
            sources = [rows[start : start + unit] for start in range(0, size, unit)]
        marks, positions = info.marks[::unit], info.positions[::unit]

        def describe(mark: int) -> str:
            return operation.locate(positions[marks.index(mark)], len(sources[marks.index(mark)]))

        skip = info.skip if operation.skips_errors else {}
        calls = Calls(self.caller, marks, [sources, positions], describe, skip, info.deadline, positions)
        self.caller.run(calls)
        outputs = calls.outputs
        skipped = [(positions[index], why) for index, why in sorted(calls.failures.items())]
        error = not_an_end(calls.error) if isinstance(calls.error, StopIteration) else calls.error
        result = OperationResult(outputs, min(len(outputs) * unit, size), skipped=skipped, error=error)
        if operation.spec.batched:
            with_rows = [index for index, output in enumerate(outputs) if output]
            result.rows = joined([outputs[index] for index in with_rows])
            result.ends = [min((index + 1) * unit, size) for index in with_rows]
            result.totals = list(accumulate(len(outputs[index]) for index in with_rows))
        elif operation.drops_rows:
            result.rows = [output for output in outputs if output is not None]
            result.ends = [end for end, output in enumerate(outputs, 1) if output is not None]
        return result

    def close(self) -> None:
        self.caller.close()
