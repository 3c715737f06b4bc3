"""`batch`: several rows become one whose values are lists."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from parmap.execution import Worker
from parmap.stream.core.cursor import MOST_ROWS, Bookmark, Cursor, OneInputCursor, Pause, RowRun, State
from parmap.stream.core.media import Encoded, decoded_column
from parmap.stream.core.operation import Kernel, Operation, OperationResult, RunInfo
from parmap.stream.core.plan import Context, Step
from parmap.stream.core.rows import Row, Rows, as_columns, as_dicts
from parmap.table.features import Feature, Features, List

_NAN = object()
"""Stands for NaN in a key. Lists compare by identity first, so NaNs would be equal only until a worker copied them."""


def _listed(features: Features | None) -> Features | None:
    return features and Features({name: List(feature) for name, feature in features.items()})


def _as_one_row(rows: Rows, has_media: bool) -> Row:
    row: Row = as_columns(rows)
    if has_media:
        for name, cells in row.items():
            first = cells[0]
            if all(type(cell) is Encoded and not cell.is_decoded and cell.feature == first.feature for cell in cells):
                row[name] = Encoded([cell.stored for cell in cells], List(first.feature))
            else:
                row[name] = decoded_column(cells)
    return row


@dataclass(frozen=True, eq=False)
class Batch(Operation, Kernel):
    size: int
    drops_last: bool
    sees_media: bool

    is_one_to_one = False
    uses_position = True
    holds_state = False  # Each of its states lies between two batches.

    def describe(self) -> str:
        return f"batch({self.size}{', drop_last_batch=True' if self.drops_last else ''})"

    def features(self, before: Features | None) -> Features | None:
        return _listed(before)

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return _listed(Features(before)) or {}

    @property
    def unit(self) -> int:
        return self.size

    def bind(self, worker: Worker, epoch: int, timeout: float | None) -> Kernel:
        return self

    def run(self, rows: Rows, info: RunInfo) -> OperationResult:
        starts = range(0, len(rows) - (self.size - 1 if self.drops_last else 0), self.size)
        batches = [_as_one_row(rows[start : start + self.size], self.sees_media) for start in starts]
        return OperationResult(batches, len(rows), [min(start + self.size, len(rows)) for start in starts])


@dataclass(frozen=True, eq=False)
class Group(Step):
    """`batch(by_column=...)`: successive rows with equal values in the columns. Its state is its input's."""

    columns: tuple[str, ...]

    drops_rows = True

    def describe(self) -> str:
        return f"batch(by_column={list(self.columns)})"

    def features(self, peek: bool) -> Features | None:
        return _listed(self.inputs[0].features(peek))

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        return _listed(Features(before)) or {}

    def open(self, context: Context, state: State) -> Cursor:
        return _GroupCursor(self, context, state)


class _GroupCursor(OneInputCursor):
    def __init__(self, step: Group, context: Context, state: State) -> None:
        super().__init__(step.inputs[0].open(context.in_file_order(), state), state)
        self._columns, self._has_media = step.columns, step.has_media
        self._group: list[Row] = []

    def _key(self, row: Row) -> list[object]:
        if missing := [name for name in self._columns if name not in row]:
            raise ValueError(f"by_column names {missing}, but the stream's columns are {list(row)}.")
        return [
            _NAN if isinstance(row[name], float | np.floating) and np.isnan(row[name]) else row[name]
            for name in self._columns
        ]

    async def _produce(self, want: int) -> RowRun | None:
        groups: list[list[Row]] = []
        ends: list[Bookmark] = []
        while not groups:
            before = self._input.bookmark
            if not (run := await self._input.pull(min(max(want, len(self._group)), MOST_ROWS))):
                if not self._group:
                    return None
                groups, ends, self._group = [self._group], [before], []
                break
            for index, row in enumerate(as_dicts(run.rows)):
                key = self._key(row)
                if self._group and key != self._key(self._group[0]):
                    groups.append(self._group)
                    ends.append(partial(run.after, index) if index else before)
                    self._group = []
                self._group.append(row)
            if not groups:
                await Pause.NO_ROWS_YET
        return RowRun([_as_one_row(group, self._has_media) for group in groups], lambda count: ends[count - 1]())
