"""`filter`: the rows for which the function says yes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

from parmap.stream.core.rows import Row, as_dicts, from_columns
from parmap.stream.steps.function import Call, CallInput, FunctionOperation
from parmap.transform.returned import batch_mask, truths


@dataclass(frozen=True, eq=False)
class Filter(FunctionOperation):
    def plain_call(self, function: Callable[..., Any]) -> Call:
        finish = self.finish

        def call(row: Row, position: int) -> Any:
            answer = function(row.copy())
            if type(answer) is bool:
                return row if answer else None
            return finish(CallInput(row, row, (), position), answer)

        return call

    def finish(self, shown: CallInput, output: Any) -> Any:
        if self.spec.batched:
            mask = batch_mask(output, len(shown.source), self.where(shown))
            is_converted = shown.cells and not isinstance(shown.source, list)
            return list(compress(from_columns(shown.cells) if is_converted else as_dicts(shown.source), mask.tolist()))
        if self.presenter.format.is_table and hasattr(output, "__len__"):
            keep = batch_mask(output, 1, self.where(shown))[0]
        else:
            keep = truths([output], lambda _: self.where(shown))[0]
        return shown.source if keep else None
