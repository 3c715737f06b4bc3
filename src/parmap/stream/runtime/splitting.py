"""One plan into several that have each of its rows once: shards, nodes, and the workers of a torch loader."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from parmap.stream.core.cursor import Cursor, State
from parmap.stream.core.plan import Context, Step, rewrite, walk
from parmap.stream.runtime.ranks import IN_PARTS, RankPart, can_cut
from parmap.stream.runtime.stage import Share, before_plain_maps
from parmap.stream.runtime.state import signature_of
from parmap.stream.sources.hub import HubReader
from parmap.stream.sources.step import SourceStep
from parmap.stream.steps.repeat import Repeat
from parmap.stream.steps.stride_shard import StrideShard
from parmap.table.storage.stores import even_part


@dataclass(frozen=True, eq=False)
class _HubShard(Step):
    """Remembers how a stream from the Hub was sharded, since `for_state` may give it other blocks."""

    whole: Step
    arguments: tuple[int, int, bool]
    is_separable, holds_state = True, False

    def describe(self) -> str:
        return ""

    def open(self, context: Context, state: State) -> Cursor:
        return self.inputs[0].open(context, state)


def for_state(plan: Step, state: Any) -> Step:
    """Return the plan to check a state against, which for one of release 0.1 is the plan that that release built.

    There HF read the Hub's files, each as one block, and ranks always took their rows in turn.
    """
    steps = [entry["step"] for entry in state.get("plan", ())] if isinstance(state, Mapping) else []
    kinds = {step.partition("(")[0] for step in steps}
    through_hf = "hf_stream" in kinds and "hub" not in kinds

    def as_saved(step: Step) -> Step:
        if isinstance(step, RankPart) and IN_PARTS not in steps:
            return StrideShard(step.inputs, step.num_shards, step.index, to_nodes=True)
        if through_hf and isinstance(step, _HubShard):
            return shard(rewrite(step.whole, as_saved), *step.arguments)
        if through_hf and isinstance(step, SourceStep) and isinstance(step.reader, HubReader):
            return step.reader.through_hf()
        return step

    return rewrite(plan, as_saved)


def shard(plan: Step, count: int, index: int, contiguous: bool) -> Step:
    if any(isinstance(step, SourceStep) and isinstance(step.reader, HubReader) for step in walk(plan)):
        arguments = count, index, contiguous
        return before_plain_maps(plan, lambda whole: _HubShard((_shard(whole, *arguments),), whole, arguments))
    return _shard(plan, count, index, contiguous)


def _shard(plan: Step, count: int, index: int, contiguous: bool) -> Step:
    if not all(step.shards_by_block for step in walk(plan)) or (blocks := plan.num_blocks) < count:
        return stride_shard(plan, count, index, to_nodes=False)
    return _with_blocks(plan, even_part(blocks, count, index) if contiguous else range(index, blocks, count))


def stride_shard(plan: Step, count: int, index: int, *, to_nodes: bool) -> Step:
    return before_plain_maps(plan, lambda step: StrideShard((step,), count, index, to_nodes))


def for_rank(plan: Step, count: int, index: int) -> Step:
    """Give the ranks equally many rows, and if the plan allows, spare them each other's downloads."""
    if can_cut(plan):
        return before_plain_maps(plan, lambda step: RankPart((step,), count, index, to_nodes=True))
    return stride_shard(plan, count, index, to_nodes=True)


def _with_blocks(plan: Step, wanted: range) -> Step:
    """Keep these of the blocks of all sources, counted from the first source on."""
    if isinstance(plan, SourceStep):
        return replace(plan, picked=plan.blocks[wanted.start : wanted.stop : wanted.step])
    inputs, first = [], 0
    for step in plan.inputs:
        start = wanted.start - first if wanted.start >= first else (wanted.start - first) % wanted.step
        inputs.append(_with_blocks(step, range(start, max(0, wanted.stop - first), wanted.step)))
        first += step.num_blocks
    return replace(plan, inputs=tuple(inputs))


def for_loader_worker(plan: Step, index: int, count: int) -> Step:
    """Split as early in the plan as gives the same set of rows: by blocks if that can be, else by rows or batches."""
    if all(step.is_separable for step in walk(plan)) and plan.num_blocks >= count:
        return _with_blocks(plan, range(index, plan.num_blocks, count))
    if plan.is_separable and plan.inputs:
        return replace(plan, inputs=tuple(for_loader_worker(step, index, count) for step in plan.inputs))
    if isinstance(plan, Repeat):
        return before_plain_maps(plan.inputs[0], partial(_share_of_repeats, plan, index, count))
    return Share((plan,), index, count)


def _share_of_repeats(repeat: Repeat, index: int, count: int, repeated: Step) -> Step:
    return Share((replace(repeat, inputs=(repeated,)),), index, count)


def repeated_functions(plan: Step) -> list[str]:
    """Name the generators, maps and filters that each worker of a loader runs in full."""
    steps = [step for share in walk(plan) if isinstance(share, Share) for step in walk(share.repeated)]
    return list(dict.fromkeys(step.describe() for step in steps if signature_of(step)))
