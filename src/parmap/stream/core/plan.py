"""A plan is an immutable tree of steps with sources as its leaves. It defines one sequence of rows for each epoch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from parmap.execution import Future
from parmap.stream.core.cursor import Cursor, State
from parmap.stream.core.operation import Operation, OperationResult
from parmap.stream.core.reader import BlockReader, OpenBlock
from parmap.stream.core.rows import Row, Rows
from parmap.table.features import Feature, Features

# Pickled streams hold these fields by their released names.
_STORED_FIELDS = {"max_open": "lanes", "num_shards": "hands"}


class Engine(ABC):
    """Does the work of an open plan's steps, on workers or in this process."""

    num_workers: int

    @abstractmethod
    def open_block(self, reader: BlockReader, block: int, start: int, epoch: int) -> OpenBlock: ...

    @abstractmethod
    def each(self, operations: Sequence[Operation], rows: Iterable[Row], positions: range) -> Iterable[Row]:
        """Pass rows through one-to-one operations in this process, each row only when it is asked for."""

    @abstractmethod
    def submit(self, operations: Sequence[Operation], rows: Rows, positions: range) -> Future: ...

    @abstractmethod
    def poll(self) -> None:
        """Take in the results that have come, and hand out more work."""

    @abstractmethod
    def cancel(self, future: Future | None) -> None: ...

    @abstractmethod
    def outcome(
        self, operations: Sequence[Operation], rows: Rows, positions: range, future: Future | None
    ) -> tuple[OperationResult, float]:
        """Return what a finished task gave, or without one do the work here. Also return the seconds that it took."""

    @abstractmethod
    def counts_may_differ(self, operation: Operation) -> None:
        """Warn that an operation after `split_dataset_by_node` has changed the number of rows."""


@dataclass(frozen=True)
class BlockOrder:
    """What a shuffle asks of the sources before it."""

    seed: int
    key: tuple[int, ...]
    max_open: int
    """How many blocks are read at once."""
    window: int


@dataclass(frozen=True)
class Context:
    """What a step is told by the steps after it when it is opened."""

    engine: Engine
    epoch: int
    """The epoch that decides order. It is 0 before a `take` or `skip`."""
    block_order: BlockOrder | None = None
    is_peek: bool = False
    """Any few rows will do."""

    def in_file_order(self) -> Self:
        """For the input of a step whose rows would be other ones if a later shuffle permuted the blocks."""
        return replace(self, block_order=None)

    def pinned(self) -> Self:
        return replace(self, epoch=0, block_order=None)

    def branch(self, index: int) -> Self:
        """For one of several inputs, so that their blocks are not all permuted alike."""
        order = self.block_order
        return replace(self, block_order=order and replace(order, key=(*order.key, index)))


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """The defaults of its properties are the careful ones."""

    inputs: tuple["Step", ...]

    @abstractmethod
    def open(self, context: Context, state: State) -> Cursor: ...

    @abstractmethod
    def describe(self) -> str:
        """Name the step with all that decides its rows. States hold this text, so it can never change."""

    def __getstate__(self) -> dict[str, Any]:
        return {_STORED_FIELDS.get(name, name): value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        today = {stored: name for name, stored in _STORED_FIELDS.items()}
        vars(self).update({today.get(name, name): value for name, value in state.items()})

    def features(self, peek: bool) -> Features | None:
        """Return the features if they are known. With `peek`, a source may read its first rows to find them."""
        return self.inputs[0].features(peek)

    def carried(self, before: dict[str, Feature]) -> dict[str, Feature]:
        """Like `features`, for some of the input's columns. See `last_known_features`."""
        return before

    @property
    def has_media(self) -> bool:
        """Whether rows may hold encoded cells."""
        return any(step.has_media for step in self.inputs)

    @property
    def num_blocks(self) -> int:
        return sum(step.num_blocks for step in self.inputs)

    @property
    def is_separable(self) -> bool:
        """Whether running it on each part of its input gives the same set of rows as running it on the whole."""
        return False

    @property
    def shards_by_block(self) -> bool:
        """Whether `shard` may pick blocks before this step."""
        return self.is_separable

    @property
    def holds_state(self) -> bool:
        """Whether what it does to a row depends on the rows before."""
        return True

    @property
    def drops_rows(self) -> bool:
        """Whether the number of its rows depends on their values."""
        return False


@dataclass(frozen=True, eq=False)
class Combination(Step):
    """A step with several inputs."""

    joint_features: Features | None = field(kw_only=True)
    guessed_features: Features | None = field(kw_only=True, default=None)
    """What the inputs' first rows showed, where a function hides the features. No row is checked or cast by them."""

    def features(self, peek: bool) -> Features | None:
        return self.guessed_features if peek and self.joint_features is None else self.joint_features


def walk(plan: Step) -> Iterator[Step]:
    """Yield all steps, each after its inputs."""
    for step in plan.inputs:
        yield from walk(step)
    yield plan


def rewrite(plan: Step, change: Callable[[Step], Step]) -> Step:
    """Return the plan with each step replaced by `change(step)`, in the order of `walk`."""
    return change(replace(plan, inputs=tuple(rewrite(step, change) for step in plan.inputs)))


def last_known_features(plan: Step) -> dict[str, Feature]:
    """Return the features that columns had where they were last known. A function may have overwritten them since."""
    if (features := plan.features(peek=not plan.inputs)) is not None:
        return features
    return plan.carried({name: it for step in plan.inputs for name, it in last_known_features(step).items()})


def has_guessed_features(plan: Step) -> bool:
    """Tell whether the features come from a few rows that a function made, so that later rows may not fit them."""
    has_guess = any(isinstance(step, Combination) and step.joint_features is None for step in walk(plan))
    return has_guess and plan.features(peek=False) is None
