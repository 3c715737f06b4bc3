"""Operations as steps of a plan. Successive ones open as one stage, which changes speed only."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from parmap.stream.core.cursor import Cursor, State
from parmap.stream.core.operation import Operation
from parmap.stream.core.plan import Context, Step
from parmap.stream.runtime.stage_cursor import LazyStageCursor, StageCursor
from parmap.table.features import Features

# Slow rows that go to the workers only in batches larger than this would not be spread evenly.
_LARGEST_FUSED_BATCH = 64


@dataclass(frozen=True, eq=False)
class Apply(Step):
    operation: Operation

    def describe(self) -> str:
        return self.operation.describe()

    def features(self, peek: bool) -> Features | None:
        return self.operation.features(self.inputs[0].features(peek))

    @property
    def has_media(self) -> bool:
        return self.operation.has_media(self.inputs[0].has_media)

    @property
    def is_separable(self) -> bool:
        return not self.operation.uses_position

    @property
    def shards_by_block(self) -> bool:
        return self.operation.allows_block_order

    @property
    def holds_state(self) -> bool:
        return self.operation.holds_state

    @property
    def drops_rows(self) -> bool:
        return self.operation.drops_rows

    def open(self, context: Context, state: State) -> Cursor:
        return StageCursor(*_gather(self, in_small_tasks=context.engine.num_workers > 0), context, state)


@dataclass(frozen=True, eq=False)
class Share(Step):
    """Every `count`-th unit of its input, which a torch loader's worker takes. It has no layer in a state.

    The units are dealt before the stage that ends in its input, so that stage's work is split and not repeated.
    """

    index: int
    count: int
    resumes_whole: bool = False
    """It is opened at a state of the whole sequence, and not at one that it made itself."""

    def describe(self) -> str:
        return ""

    def open(self, context: Context, state: State) -> Cursor:
        return StageCursor(*_gather(self.inputs[0]), context, state, self)

    @property
    def repeated(self) -> Step:
        """The part of the plan that each worker runs in full."""
        return _gather(self.inputs[0])[1]


def _gather(step: Step, in_small_tasks: bool = False) -> tuple[list[Operation], Step]:
    """Return the operations of the stage that ends in this step, and its input."""
    operations: list[Operation] = []
    while isinstance(step, Apply) and (not operations or step.operation.is_one_to_one):
        if in_small_tasks and operations and step.operation.is_costly and operations[-1].unit > _LARGEST_FUSED_BATCH:
            break
        operations.insert(0, step.operation)
        step = step.inputs[0]
    return operations, step


def open_last(plan: Step, context: Context, state: State) -> Cursor:
    """Open a plan for `pull_dicts`. In this process, its last row-wise functions see no row before it is asked for."""
    operations: list[Operation] = []
    lazy: list[Operation] = []
    step = below = plan
    while isinstance(step, Apply) and step.operation.is_one_to_one and not step.operation.works_ahead:
        operations.insert(0, step.operation)
        step = step.inputs[0]
        if operations[0].is_costly:
            lazy, below = operations.copy(), step
    if lazy and not context.engine.num_workers:
        return LazyStageCursor(lazy, below, context, state)
    return plan.open(context, state)


def applied(plan: Step, operation: Operation) -> Apply:
    return Apply((plan,), operation)


def before_plain_maps(plan: Step, insert: Callable[[Step], Step]) -> Step:
    """Put a step that picks or repeats rows before the last operations that cannot tell, to spare them work."""
    if isinstance(plan, Apply) and plan.operation.is_one_to_one and not plan.operation.uses_position:
        return replace(plan, inputs=(before_plain_maps(plan.inputs[0], insert),))
    return insert(plan)
