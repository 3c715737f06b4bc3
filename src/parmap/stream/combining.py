"""Several streams into one, and one among several ranks. `dataset/combining.py` calls these, after its own checks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from parmap.alerts import warn
from parmap.errors import SchemaError
from parmap.hf.info import as_info, merge_infos
from parmap.keywords import whole_number
from parmap.stream.base import Recipe
from parmap.stream.core.media import Encoded
from parmap.stream.core.plan import Step, has_guessed_features
from parmap.stream.core.randomness import Seed, choose_seed
from parmap.stream.iterable_dataset import IterableDataset
from parmap.stream.runtime import splitting
from parmap.stream.runtime.stage import applied
from parmap.stream.runtime.state import drawn_seeds
from parmap.stream.steps.columns import FillColumns
from parmap.stream.steps.concatenate import Concatenate, Zip
from parmap.stream.steps.interleave import Interleave
from parmap.table.convert.encode import infer
from parmap.table.convert.rules import FeatureChooser
from parmap.table.convert.unify import common_feature
from parmap.table.features import Feature, Features, Value
from parmap.table.formatting import Format

_NULL = Value("null")


def interleave_streams(
    streams: Sequence[IterableDataset],
    probabilities: Sequence[float] | None,
    seed: int | None,
    info: Any,
    split: Any,
    stopping_strategy: str,
) -> IterableDataset:
    weights = None if probabilities is None else tuple(map(float, probabilities))
    if weights is not None:
        if len(weights) != len(streams):
            raise ValueError(f"There are {len(streams)} streams, but {len(weights)} probabilities.")
        if min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=1e-6):
            raise ValueError(f"probabilities must not be negative and must sum to 1, but are {list(weights)}.")
    draws = Seed(0) if weights is None else choose_seed(seed)
    columns = _Columns(streams)
    plan = Interleave(columns.aligned(), weights, draws, stopping_strategy, **columns.features())
    return _combined(plan, streams, info, split)


def concatenate_streams(streams: Sequence[IterableDataset], info: Any, split: Any, axis: int) -> IterableDataset:
    columns = _Columns(streams)
    if axis == 0:
        return _combined(Concatenate(columns.aligned(), **columns.features()), streams, info, split)
    names = list(chain.from_iterable(columns.each))
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise SchemaError(f"Streams that go side by side must have distinct columns, but several have {twice}.")
    plan = Zip(tuple(stream._recipe.plan for stream in streams), columns.each, **columns.features())
    return _combined(plan, streams, info, split)


def split_stream_by_node(stream: IterableDataset, rank: int, world_size: int, strategy: str) -> IterableDataset:
    plan, count, rank = stream._recipe.plan, whole_number("world_size", world_size, least=1), whole_number("rank", rank)
    if strategy not in ("auto", "examples", "shards"):
        raise ValueError(f'strategy must be "auto", "examples" or "shards", not {strategy!r}.')
    if count > 1 and drawn_seeds(plan):
        warn(
            "This stream is shuffled or interleaved without a seed. Unless all ranks seeded NumPy alike before, each "
            "deals out another order, and rows are lost and repeated. Pass seed=.",
            RuntimeWarning,
        )
    if strategy == "auto":
        return stream._derive(splitting.for_rank(plan, count, rank), is_one_rank=True)
    if strategy == "examples":
        return stream._derive(splitting.stride_shard(plan, count, rank, to_nodes=True), is_one_rank=True)
    if plan.num_blocks < count:
        raise ValueError(f'strategy="shards" needs a shard for each of {count} ranks, but there are {plan.num_blocks}.')
    return stream._derive(splitting.shard(plan, count, rank, contiguous=False), is_one_rank=True)


class _Columns:
    """The columns of several streams. One without features shows its first rows for that, as in HF."""

    def __init__(self, streams: Sequence[IterableDataset]) -> None:
        self._streams = streams
        self._known = [stream.features or Features() for stream in streams]
        self._rows = [[] if known else stream._first_rows() for stream, known in zip(streams, self._known, strict=True)]
        self.each = tuple(
            tuple(dict.fromkeys(chain(known, *rows))) for known, rows in zip(self._known, self._rows, strict=True)
        )
        self._all = tuple(dict.fromkeys(chain(*self.each)))

    def aligned(self) -> tuple[Step, ...]:
        """Return the plans, each with the columns of all."""
        plans = [stream._recipe.plan for stream in self._streams]
        return tuple(
            plan if {own, *map(tuple, rows)} == {self._all} else applied(plan, FillColumns(self._all))
            for plan, own, rows in zip(plans, self.each, self._rows, strict=True)
        )

    def features(self) -> dict[str, Any]:
        """Return the keywords of a `Combination`."""
        joint = _joint_features(self._streams)
        guessed = None if joint else Features({name: self._guess(name) for name in self._all})
        return {"joint_features": joint, "guessed_features": guessed}

    def _guess(self, name: str) -> Feature:
        cells = [row.get(name) for row in chain(*self._rows)]
        stated = [known[name] for known in self._known if name in known]
        stated += [cell.feature for cell in cells if type(cell) is Encoded]
        try:
            stats = infer([cell for cell in cells if type(cell) is not Encoded], column=name, token_widths=False).stats
            return FeatureChooser(name, use_json=True).choose(stats.node, stated)
        except SchemaError:
            return _NULL  # A stream may carry objects that no feature holds.


def _joint_features(streams: Sequence[IterableDataset]) -> Features | None:
    """Return None if some are unknown, or were only guessed from a file's first rows and do not agree."""
    joint, declared = Features(), Features()
    is_known = True
    for stream in streams:
        features = None if has_guessed_features(stream._recipe.plan) else stream.features
        is_known &= features is not None
        for name, feature in (features or {}).items():
            if stream._recipe.plan.features(peek=False) is not None:
                declared[name] = common_feature(declared.get(name, _NULL), feature, name, fills=False)
            try:
                joint[name] = common_feature(joint.get(name, _NULL), feature, name, fills=False)
            except SchemaError:
                is_known = False
    return joint if is_known else None


def _combined(plan: Step, streams: Sequence[IterableDataset], info: Any, split: Any) -> IterableDataset:
    recipes = [stream._recipe for stream in streams]
    if len({recipe.is_one_rank for recipe in recipes}) > 1:
        raise ValueError("Only some of these streams are split by node. Combine them first, and split the result.")
    options = max((recipe.options for recipe in recipes), key=lambda options: options.workers())
    timeouts = [recipe.options.timeout for recipe in recipes if recipe.options.timeout is not None]
    is_alike = all(recipe.format == recipes[0].format for recipe in recipes)
    return IterableDataset(
        Recipe(
            plan,
            replace(options, timeout=max(timeouts, default=None)),
            recipes[0].format if is_alike else Format(),
            merge_infos([replace(recipe.info, features=None) for recipe in recipes]) if info is None else as_info(info),
            split,
            recipes[0].is_one_rank,
        )
    )
