"""One plan into several that have each of its rows once: shards, nodes, and the workers of a torch loader."""

from dataclasses import replace
from functools import partial

from parmap.stream.core.plan import Step, walk
from parmap.stream.runtime.stage import Share, before_plain_maps
from parmap.stream.runtime.state import signature_of
from parmap.stream.sources.step import SourceStep
from parmap.stream.steps.repeat import Repeat
from parmap.stream.steps.stride_shard import StrideShard
from parmap.table.storage.stores import even_part


def shard(plan: Step, count: int, index: int, contiguous: bool) -> Step:
    if not all(step.shards_by_block for step in walk(plan)) or (blocks := plan.num_blocks) < count:
        return stride_shard(plan, count, index, to_nodes=False)
    return _with_blocks(plan, even_part(blocks, count, index) if contiguous else range(index, blocks, count))


def stride_shard(plan: Step, count: int, index: int, *, to_nodes: bool) -> Step:
    return before_plain_maps(plan, lambda step: StrideShard((step,), count, index, to_nodes))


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
