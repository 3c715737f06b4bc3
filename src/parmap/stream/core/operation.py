"""An operation works on any run of rows that it is given, so it can run in a worker. It knows nothing of its input."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from parmap.execution import Worker
from parmap.stream.core.rows import Row, Rows, as_dicts
from parmap.table.features import Feature, Features

EVERYTHING = sys.maxsize
"""The unit of an operation that takes the whole stream as one batch."""


class RunInfo(NamedTuple):
    """Where a run of rows stands in the operation's input, and what the scheduler asks of its task."""

    positions: range
    marks: range
    """For each row, the number by which the scheduler knows the call that starts there."""
    skip: Mapping[int, str] = {}
    """The marks of calls that crashed or timed out, with the cause."""
    deadline: float = math.inf


@dataclass
class OperationResult:
    rows: Rows
    used: int
    """How many of the input's rows are done with. The rest is left for later, or `error` was raised at its start."""
    ends: list[int] | None = None
    """For each unit that gave rows, where it ends in the input. None if each row gave one row."""
    totals: list[int] | None = None
    """For each of those units, where its rows end in `rows`. None if each gave one row."""
    skipped: list[tuple[int, str]] = field(default_factory=list)
    error: BaseException | None = None


class Kernel(ABC):
    """An operation that is ready to run in this process."""

    @abstractmethod
    def run(self, rows: Rows, info: RunInfo) -> OperationResult: ...

    def each(self, rows: Iterable[Row], positions: range) -> Iterator[Row]:
        """For a one-to-one operation: work on each row only when it is asked for."""
        for row, position in zip(rows, positions, strict=True):
            single = range(position, position + 1)
            result = self.run([row], RunInfo(single, single))
            if result.error is not None:
                raise result.error
            yield from as_dicts(result.rows)

    def close(self) -> None:  # noqa: B027
        """Release what it holds."""


@dataclass(frozen=True, eq=False)
class Operation(ABC):
    is_costly: ClassVar[bool] = False
    """Whether it is worth a trip to a worker, and not worth doing for a row that nobody asks for."""
    is_saved: ClassVar[bool] = True
    """Whether a state knows of it."""

    @abstractmethod
    def bind(self, worker: Worker, epoch: int, timeout: float | None) -> Kernel: ...

    @abstractmethod
    def describe(self) -> str: ...

    def features(self, before: Features | None) -> Features | None:
        return before

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        """See `Step.carried`."""
        return before

    def has_media(self, before: bool) -> bool:
        return before

    def roots(self) -> dict[str, object]:
        """The user's objects in it."""
        return {}

    @property
    def unit(self) -> int:
        """How many rows it takes at once."""
        return 1

    @property
    def is_one_to_one(self) -> bool:
        return True

    @property
    def uses_position(self) -> bool:
        """Whether a row's place in the stream, or its neighbours, can change what becomes of it."""
        return False

    @property
    def allows_block_order(self) -> bool:
        """Whether a later shuffle or shard may permute or pick the blocks before it."""
        return not self.uses_position

    @property
    def holds_state(self) -> bool:
        return self.uses_position

    @property
    def drops_rows(self) -> bool:
        return False

    @property
    def works_ahead(self) -> bool:
        """Whether it needs several rows at once to be fast."""
        return False


@dataclass(frozen=True, eq=False)
class RowOperation(Operation, Kernel):
    """A one-to-one operation of parmap's own, which needs nothing set up."""

    @abstractmethod
    def on_row(self, row: Row, position: int) -> Row:
        """Return a new row. The given one comes again if a later operation of the stage runs out of time."""

    def on_run(self, rows: Rows, positions: range) -> Rows | None:
        """Do all rows at once if that is faster. On None, they are done one by one, which also finds a bad row."""
        return None

    def bind(self, worker: Worker, epoch: int, timeout: float | None) -> Kernel:
        return self

    def each(self, rows: Iterable[Row], positions: range) -> Iterator[Row]:
        return map(self.on_row, rows, positions)

    def run(self, rows: Rows, info: RunInfo) -> OperationResult:
        if (done := self.on_run(rows, info.positions)) is not None:
            return OperationResult(done, len(rows))
        return until_error(self.each(as_dicts(rows), info.positions))


def until_error(rows: Iterable[Row]) -> OperationResult:
    """Gather the rows of a one-to-one operation, and keep those that came before an exception."""
    done: list[Row] = []
    try:
        done.extend(rows)
    except Exception as error:
        return OperationResult(done, len(done), error=error)
    return OperationResult(done, len(done))


def run_in_turn(
    operations: Sequence[Operation],
    kernels: Sequence[Kernel],
    rows: Rows,
    positions: range,
    skip: Mapping[int, str],
    deadline: float,
) -> OperationResult:
    """Pass rows through operations of which all but the last are one-to-one."""
    result, width = OperationResult(rows, len(rows)), len(operations)
    for index, (operation, kernel) in enumerate(zip(operations, kernels, strict=True)):
        count = result.used if result.error is None else result.used // operation.unit * operation.unit
        if not count:
            return replace(result, rows=[], used=0)
        rows, positions, error = result.rows, positions[:count], result.error
        marks = range(positions.start * width + index, (positions[-1] + 1) * width, positions.step * width)
        # Stopping early must neither waste what an earlier operation did, nor leave a later one half a batch.
        may_stop = index == width - 1 or operations[-1].unit == 1
        info = RunInfo(positions, marks, skip, deadline if may_stop else math.inf)
        result = kernel.run(rows if len(rows) == count else rows[:count], info)
        if result.error is None and result.used == count:
            result.error = error
        if operation.is_costly:
            deadline = math.inf
    return result
