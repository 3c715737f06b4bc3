"""Every n-th row: `split_dataset_by_node`, and `shard` where it cannot pick blocks.

Its state is its input's at the end of a round, which is the same for all shards and means the same for any number.
"""

from dataclasses import dataclass

from parmap.alerts import warn
from parmap.stream.core.cursor import Cursor, OneInputCursor, RowRun, State
from parmap.stream.core.plan import Context, Step, walk


@dataclass(frozen=True, eq=False)
class StrideShard(Step):
    num_shards: int
    index: int
    to_nodes: bool
    """Nodes must get equal shares, so a last round that is short is dropped."""

    def describe(self) -> str:
        return "split_dataset_by_node" if self.to_nodes else f"shard({self.num_shards}, {self.index})"

    def open(self, context: Context, state: State) -> Cursor:
        # Shards may be shuffled with different seeds later, and must not overlap even then.
        return _StrideShardCursor(self, self.inputs[0].open(context.in_file_order(), state), state)


def is_among_nodes(plan: Step) -> bool:
    return any(isinstance(step, StrideShard) and step.to_nodes and step.num_shards > 1 for step in walk(plan))


def check_ranks(step: Step) -> Step:
    if step.drops_rows and is_among_nodes(step):
        warn(unequal_ranks(step.describe()), RuntimeWarning)
    return step


def unequal_ranks(step: str) -> str:
    return (
        f"{step} comes after split_dataset_by_node and changes the number of rows. Ranks may get "
        "unequal numbers, and the others then wait for ever for the first that ends. Split after this step."
    )


class _StrideShardCursor(OneInputCursor):
    def __init__(self, step: StrideShard, source: Cursor, state: State) -> None:
        super().__init__(source, state)
        self._step = step

    def expect_at_most(self, count: int) -> None:
        self._input.expect_at_most(count * self._step.num_shards)

    async def _produce(self, want: int) -> RowRun | None:
        num_shards, index = self._step.num_shards, self._step.index
        if not (run := await self._input.pull(want * num_shards, unit=num_shards)):
            return None
        size, after = len(run.rows), run.after
        if size <= index or (size < num_shards and self._step.to_nodes):
            return None
        return RowRun(run.rows[index::num_shards], lambda count: after(min(count * num_shards, size)))
