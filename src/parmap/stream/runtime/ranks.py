"""`split_dataset_by_node` for streams from the Hub, where rows that are dealt out in turn would be fetched by all.

If the sources know how many rows each block has, they are cut into equally long *parts*, and each rank runs the plan on
one part. So the ranks get equally many rows, and only a block at a cut is fetched twice.

    state: {"parts": their number, "rows": those given to all ranks, "part": this rank's, "input": its state}

Read in turn, the parts form one sequence of which "rows" have been used. That lets a state go to another rank or
another number of ranks, which must then read up to there again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

from parmap.stream.core.cursor import Cursor, OneInputCursor, RowRun, State, shorter_than_before
from parmap.stream.core.plan import Context, Step, rewrite, walk
from parmap.stream.core.rows import as_dicts
from parmap.stream.sources.step import SourcePart, SourceStep
from parmap.stream.steps.stride_shard import StrideShard

IN_PARTS = "split_dataset_by_node(in parts)"


@dataclass(frozen=True, eq=False)
class RankPart(StrideShard):
    def describe(self) -> str:
        return IN_PARTS

    def open(self, context: Context, state: State) -> Cursor:
        count, used = (state["parts"], state["rows"]) if state else (self.num_shards, 0)
        if count != self.num_shards or used % count:
            dealt = StrideShard((_Merged(self.inputs, count),), self.num_shards, self.index, to_nodes=True)
            return dealt.open(context, state)
        is_own = state is not None and state.get("part") == self.index
        source = _part(self.inputs[0], self.index, count).open(
            context.in_file_order(), state["input"] if is_own else None
        )
        return _PartCursor(source, self, used, 0 if is_own else used // count, state)


def can_cut(plan: Step) -> bool:
    """Tell whether equally long parts of the sources give equally many rows, which together are the plan's."""

    def keeps_count(step: Step) -> bool:
        return step.is_separable and not step.drops_rows

    sources = [step for step in walk(plan) if isinstance(step, SourceStep)]
    return all(map(keeps_count, walk(plan))) and all(source.reader.block_lengths() for source in sources)


def _part(plan: Step, index: int, count: int) -> Step:
    return rewrite(plan, partial(_cut, index, count))


def _cut(index: int, count: int, step: Step) -> Step:
    if not isinstance(step, SourceStep):
        return step
    lengths = step.reader.block_lengths() or ()
    edges = [0, *accumulate(lengths[block] for block in step.blocks)]
    size = edges[-1] // count
    rows = {
        block: range(max(index * size, start) - start, min((index + 1) * size, stop) - start)
        for block, (start, stop) in zip(step.blocks, pairwise(edges), strict=True)
    }
    return SourcePart((), step.reader, rows={block: kept for block, kept in rows.items() if kept})


async def _pass_over(source: Cursor, count: int) -> None:
    while count:
        if not (passed := await source.discard(count)):
            raise shorter_than_before("a rank's part")
        count -= passed


class _PartCursor(OneInputCursor):
    def __init__(self, source: Cursor, step: RankPart, used: int, unwanted: int, state: State) -> None:
        super().__init__(source, state)
        self._step, self._used, self._unwanted = step, used, unwanted

    def expect_at_most(self, count: int) -> None:
        self._input.expect_at_most(self._unwanted + count)

    async def _produce(self, want: int) -> RowRun | None:
        await _pass_over(self._input, self._unwanted)
        self._unwanted = 0
        if not (run := await self._input.pull(want)):
            return None
        parts, part, used, after = self._step.num_shards, self._step.index, self._used, run.after
        self._used += parts * len(run.rows)
        return RowRun(run.rows, lambda n: {"parts": parts, "rows": used + parts * n, "part": part, "input": after(n)})


@dataclass(frozen=True, eq=False)
class _Merged(Step):
    """A row of each part in turn."""

    parts: int

    def describe(self) -> str:
        return ""

    def open(self, context: Context, state: State) -> Cursor:
        sources = [_part(self.inputs[0], index, self.parts).open(context, None) for index in range(self.parts)]
        return _MergedCursor(sources, state)


class _MergedCursor(Cursor):
    def __init__(self, sources: Sequence[Cursor], state: State) -> None:
        super().__init__(state)
        self._inputs = sources
        self._used: int = state["rows"]
        self._unwanted = self._used // len(sources)

    async def _produce(self, want: int) -> RowRun | None:
        parts, used, columns = len(self._inputs), self._used, []
        size = -(-want // parts)
        for source in self._inputs:
            await _pass_over(source, self._unwanted)
            if not (run := await source.pull(size, unit=size)):
                return None
            columns.append(as_dicts(run.rows))
        rows = [row for turn in zip(*columns, strict=True) for row in turn][used % parts :]
        self._used, self._unwanted = used + len(rows), 0
        return RowRun(rows, lambda count: {"parts": parts, "rows": used + count})

    def close(self) -> None:
        for source in self._inputs:
            source.close()
