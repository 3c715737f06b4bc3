"""The last operation of a plan with media: fetches and decodes what no function has looked at."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import ClassVar

from parmap.stream.core.media import decode_cells, decoded_row
from parmap.stream.core.operation import OperationResult, RowOperation, RunInfo, until_error
from parmap.stream.core.rows import Row, Rows, as_dicts

_ROWS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Decode(RowOperation):
    is_costly: ClassVar[bool] = True
    is_saved: ClassVar[bool] = False

    def describe(self) -> str:
        return ""

    def has_media(self, before: bool) -> bool:
        return False

    def on_row(self, row: Row, position: int) -> Row:
        try:
            return decoded_row(row)
        except Exception as error:
            error.add_note(f"Decoding the media of row {position:,} failed.")
            raise

    def run(self, rows: Rows, info: RunInfo) -> OperationResult:
        return until_error(self.each(_fetched_together(as_dicts(rows), info.deadline), info.positions))


def _fetched_together(rows: Iterable[Row], deadline: float) -> Iterator[Row]:
    rows = iter(rows)
    while group := list(islice(rows, _ROWS_AT_ONCE)):
        # A failure comes up again at its own row, after the rows before it.
        with suppress(Exception):
            decode_cells(chain.from_iterable(row.values() for row in group))
        yield from group
        if time.perf_counter() > deadline:
            return
