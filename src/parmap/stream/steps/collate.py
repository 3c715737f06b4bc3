"""A trainer's collator as the last step, so that it runs on the stream's workers and is seeded by position."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from parmap.stream.core.media import decode_cells, decoded_row
from parmap.stream.core.presenting import Presenter
from parmap.stream.core.rows import as_dicts
from parmap.stream.core.signature import Signature
from parmap.stream.steps.function import CallInput, FunctionOperation
from parmap.table.features import Features
from parmap.transform.spec import Spec

COLUMN = "batch"


@dataclass(frozen=True, eq=False)
class Collate(FunctionOperation):
    """Each batch becomes one row, so all states lie between batches and hold for any collator and batch size."""

    holds_state = False

    def describe(self) -> str:
        return "collate"

    def features(self, before: Features | None) -> Features | None:
        return None

    def has_media(self, before: bool) -> bool:
        return False

    def show(self, source: Any, position: int) -> CallInput:
        rows = as_dicts(source)
        if self.presenter.has_media:
            decode_cells(chain.from_iterable(row.values() for row in rows))
            rows = list(map(decoded_row, rows))
        if not self.presenter.format.is_plain:
            rows = list(map(self.presenter.row, rows))
        return CallInput(source, {}, (rows,), position)

    def finish(self, shown: CallInput, output: Any) -> Any:
        return [{COLUMN: output}]


def collation(
    presenter: Presenter, collator: Callable[[list[Any]], Any], size: int, drops_last: bool, seed: int
) -> Collate:
    spec = Spec(collator, batched=True, batch_size=size, drop_last_batch=drops_last, seed=seed)
    return Collate(spec, Signature("collate", "", ""), False, presenter)
