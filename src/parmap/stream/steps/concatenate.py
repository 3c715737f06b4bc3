"""`concatenate_datasets`: streams one after the other, or side by side."""

from collections.abc import Callable
from dataclasses import dataclass

from parmap.stream.core.cursor import Cursor, RowRun, State
from parmap.stream.core.plan import Combination, Context
from parmap.stream.core.randomness import permutation
from parmap.stream.core.round_robin import RoundRobinCursor
from parmap.stream.core.rows import Row, as_dicts


@dataclass(frozen=True, eq=False)
class Concatenate(Combination):
    is_separable = True

    def describe(self) -> str:
        return f"concatenate({len(self.inputs)} streams)"

    def open(self, context: Context, state: State) -> Cursor:
        def open_input(index: int, state: State) -> Cursor:
            return self.inputs[index].open(context.branch(index), state)

        if (order := context.block_order) is None:
            return RoundRobinCursor(range(len(self.inputs)), open_input, state)
        # Before a shuffle the streams are mixed, each with a share of every window that follows its number of blocks.
        sizes = [step.num_blocks for step in self.inputs]
        max_open = min(order.max_open, len(sizes))
        turns = [max(1, order.window * size * len(sizes) // max(1, sum(sizes) * max_open)) for size in sizes]
        parts = permutation(len(sizes), order.seed, order.key)
        return RoundRobinCursor(parts, open_input, state, max_open=max_open, turn=turns.__getitem__)


@dataclass(frozen=True, eq=False)
class Zip(Combination):
    """Goes on to the end of the longest stream, with None in the columns of the others."""

    columns: tuple[tuple[str, ...], ...]

    num_blocks = 1

    def describe(self) -> str:
        return f"concatenate({len(self.inputs)} streams, axis=1)"

    def open(self, context: Context, state: State) -> Cursor:
        return _ZipCursor(self, context, state)


class _ZipCursor(Cursor):
    def __init__(self, step: Zip, context: Context, state: State) -> None:
        super().__init__(state)
        self._columns = step.columns
        pairs = zip(step.inputs, state or [None] * len(step.inputs), strict=True)
        self._inputs = [source.open(context.in_file_order(), start) for source, start in pairs]

    async def _produce(self, want: int) -> RowRun | None:
        parts: list[list[Row]] = []
        afters, size = [], 0
        for source in self._inputs:
            run = await source.pull(size, unit=size) if size else await source.pull(want)
            parts.append(as_dicts(run.rows) if run else [])
            afters.append(_capped(run.after if run else None, len(parts[-1]), source.bookmark))
            size = size or len(parts[-1])
        rows: list[Row] = [{} for _ in range(size)]
        for part, names in zip(parts, self._columns, strict=True):
            for row, cells in zip(rows, part + [dict.fromkeys(names)] * (size - len(part)), strict=True):
                row.update(cells)
        return RowRun(rows, lambda count: [after(count) for after in afters]) if rows else None

    def close(self) -> None:
        for source in self._inputs:
            source.close()


def _capped(after: Callable[[int], State] | None, size: int, end: Callable[[], State]) -> Callable[[int], State]:
    return lambda count: after(count) if after and count < size else end()
