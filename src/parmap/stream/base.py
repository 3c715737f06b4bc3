"""What a stream holds, and all that concerns iterating over it: epoch, position, pickling."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing.context import get_spawning_popen
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from parmap.execution import Report, RunOptions
from parmap.execution.serialization import serializers
from parmap.hf.disguise import Disguised, hf_class
from parmap.hf.info import DatasetInfo
from parmap.introspect import walk as walk_objects
from parmap.keywords import whole_number
from parmap.stream.core.loaders import Epoch, loader_share, register_with_torch
from parmap.stream.core.plan import Step, walk
from parmap.stream.core.presenting import Presenter
from parmap.stream.core.rows import Row
from parmap.stream.runtime import state as states
from parmap.stream.runtime.iteration import Iteration, StreamPosition
from parmap.stream.runtime.job import named_roots
from parmap.stream.runtime.splitting import for_state
from parmap.stream.runtime.stage import Apply
from parmap.stream.runtime.state import Checkpoint
from parmap.stream.sources.generator import GeneratorReader
from parmap.stream.sources.step import SourceStep
from parmap.stream.steps.map import Map
from parmap.table.arrow.mapped import pickling_for_workers
from parmap.table.features import Features
from parmap.table.features.disguise import PassesForHf, blank
from parmap.table.formatting import Format


@dataclass(frozen=True)
class Recipe:
    """All of a stream that never changes."""

    plan: Step
    options: RunOptions = field(default_factory=RunOptions)
    format: Format = field(default_factory=Format)
    info: DatasetInfo = field(default_factory=DatasetInfo)
    split: Any = None
    is_one_rank: bool = False
    """It comes from `split_dataset_by_node`."""

    def roots(self) -> dict[str, object]:
        steps = [step for step in walk(self.plan) if isinstance(step, Apply | SourceStep)]
        roots = named_roots([step.operation if isinstance(step, Apply) else step.reader for step in steps])
        return roots | ({"format": self.format.transform} if self.format.transform else {})

    def presenter(self) -> Presenter:
        plan, format = self.plan, self.format
        has_scalars = format.type == "numpy" and not any(map(_gives_python_values, walk(plan)))
        return Presenter(format, None if format.is_plain else plan.features(peek=False), plan.has_media, has_scalars)


def _gives_python_values(step: Step) -> bool:
    if isinstance(step, Apply) and isinstance(step.operation, Map):
        return step.operation.presenter.format.type not in ("numpy", "arrow", "pandas", "polars")
    return isinstance(step, SourceStep) and isinstance(step.reader, GeneratorReader)


class StreamBase(Disguised):
    _hf_name = "IterableDataset"

    def __init__(self, recipe: Recipe, epoch: int = 0) -> None:
        if not isinstance(recipe, Recipe):
            raise TypeError(
                "Make a stream with load_dataset(..., streaming=True), IterableDataset.from_generator, "
                "IterableDataset.from_hf or Dataset.to_iterable_dataset."
            )
        self._recipe = recipe
        self._epoch = Epoch(epoch)
        self._loaded: Checkpoint | None = None
        self._progress: StreamPosition | None = None
        self._description: str | None = None

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            # isinstance reads this first, so it is the last moment to register, whenever torch was imported.
            register_with_torch(type(self))
            return hf_class(self._hf_name) or type(self)

    def _derive(self, plan: Step | None = None, **changes: Any) -> Self:
        recipe = replace(self._recipe, plan=plan or self._recipe.plan, **changes)
        # Where the features are known, this finds a wrong column name now and not at the first row.
        recipe.plan.features(peek=False)
        derived = type(self)(recipe, self.epoch)
        if plan is None:
            derived._loaded = self._start()
        return derived

    @property
    def features(self) -> Features | None:
        """The columns and their types, or None after a map without `features=`.

        >>> stream.features["text"]
        """
        features = self._recipe.plan.features(peek=True)
        return None if features is None else features.copy()

    @property
    def column_names(self) -> list[str] | None:
        """The names in `features`, as in `stream.map(tokenize, remove_columns=stream.column_names)`."""
        return None if (features := self.features) is None else list(features)

    @property
    def num_columns(self) -> int | None:
        """The length of `features`, as in `stream.num_columns == 3`."""
        return None if (features := self.features) is None else len(features)

    @property
    def num_shards(self) -> int:
        """The number of blocks, which `shuffle` permutes and `shard` picks from, as in `stream.num_shards >= 8`."""
        return self._recipe.plan.num_blocks

    @property
    def n_shards(self) -> int:
        """HF's older name for `num_shards`, as in `stream.n_shards`."""
        return self.num_shards

    @property
    def info(self) -> DatasetInfo:
        """What the stream says about itself, as in `stream.info.description`."""
        return replace(self._recipe.info, features=self.features)

    @property
    def split(self) -> Any:
        """The name of the split, as in `stream.split == "train"`."""
        return self._recipe.split

    @property
    def report(self) -> Report | None:
        """How the latest iterator ran, as in `stream.report.errors`. None before the first."""
        if self._progress is None:
            return None
        return self._progress.log.whole_report()

    @property
    def _formatting(self) -> Any:
        # TRL reads this from what it takes for HF's class.
        return None if self._recipe.format.is_plain else SimpleNamespace(format_type=self._recipe.format.type)

    @property
    def epoch(self) -> int:
        """What `set_epoch` or `load_state_dict` last set, as in `stream.set_epoch(stream.epoch + 1)`."""
        return self._epoch.value

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, which gives each shuffle and each seeded map other random numbers.

        >>> for epoch in range(3):
        ...     stream.set_epoch(epoch)
        ...     train(stream)
        """
        self._epoch.set(whole_number("epoch", epoch))

    def __iter__(self) -> Iterator[Any]:
        return self._iterate().rows(None if self._recipe.format.is_plain else self._recipe.presenter().row)

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Iterate over batches, each a dict of lists.

        >>> for batch in stream.iter(batch_size=32):
        ...     predict(batch["text"])
        """
        size = whole_number("batch_size", batch_size, least=1)
        return self._iterate().batches(size, drop_last_batch, self._recipe.presenter().batch)

    def _iterate(self) -> Iteration:
        share, start = loader_share(), self._start()
        if start.is_finished:
            self._loaded = None
        self._progress = StreamPosition(start)
        return Iteration(self._recipe.plan, self._recipe.options, self._progress, share)

    def _start(self) -> Checkpoint:
        """Return where the next iterator starts. A loaded state holds until one has gone from there to the end."""
        if self._progress and self._progress.is_finished and self._progress.start is self._loaded:
            self._loaded = None
        return self._loaded if self._loaded and self._loaded.epoch == self.epoch else Checkpoint(self.epoch)

    def _whole_epoch(self) -> Iteration:
        """Return an iteration that leaves the stream's position alone."""
        return Iteration(self._recipe.plan, self._recipe.options, StreamPosition(Checkpoint(self.epoch)), None)

    def _first_rows(self) -> list[Row]:
        """Return a few rows that show the columns of a stream without features: five, as in HF."""
        # A second row may never come out of a filter.
        count = 1 if any(step.drops_rows for step in walk(self._recipe.plan)) else 5
        with closing(self._whole_epoch().rows(decodes=False, peeked=count)) as rows:
            first = list(islice(rows, 1))
            # The error of a later row belongs to the loop that reaches it, after the rows before it.
            with suppress(Exception):
                first.extend(islice(rows, count - 1))
        return first

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the latest iterator: a few kB of JSON, with no rows in it.

        >>> Path("position.json").write_text(json.dumps(stream.state_dict()))
        """
        if self._description is None:
            self._description = states.describe(self._recipe.plan)
        return states.save(self._description, self._checkpoint())

    def _checkpoint(self) -> Checkpoint:
        progress = self._progress
        return progress.checkpoint() if progress and progress.start.epoch == self.epoch else self._start()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a state's epoch, and start the next iterator at its position. Workers and backend may differ.

        A state from another plan, or from files that have changed, is refused.

        >>> stream.load_state_dict(json.loads(Path("position.json").read_text()))
        """
        plan, checkpoint = states.load(for_state(self._recipe.plan, state_dict), state_dict)
        self._recipe, self._description, self._progress = replace(self._recipe, plan=plan), None, None
        self._loaded = checkpoint
        # StatefulDataLoader passes a state on only when it starts, after the program may have set the next epoch.
        is_past = checkpoint.is_finished and self.epoch == checkpoint.epoch + 1
        if not is_past and not (self._epoch.was_set and loader_share()):
            self._epoch.set(checkpoint.epoch)

    def __getitem__(self, column_name: str) -> "IterableColumn":
        if not isinstance(column_name, str):
            raise TypeError("A stream has no rows by position. Use skip() and take(), or index it by a column's name.")
        return IterableColumn(self, column_name)

    def __repr__(self) -> str:
        names = self.column_names
        features = "Unknown" if names is None else names
        return f"IterableDataset({{\n    features: {features},\n    num_shards: {self.num_shards}\n}})"

    def _parmap_fingerprint_(self) -> str | None:
        recipe = self._recipe
        parts = {"plan": recipe.plan, "format": recipe.format, "start": self._start()}
        return walk_objects(parts, digest=True).digest

    def __copy__(self) -> Self:
        twin = type(self)(self._recipe, self.epoch)
        twin._loaded = self._start()
        twin._progress = self._progress and StreamPosition(self._checkpoint())
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        # A plan cannot change, so even a deep copy shares it.
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle, which a torch loader uses, would refuse the lambdas in a plan.
        recipe = self._recipe
        requested = recipe.options.setting("serializer").value
        probe = serializers.probe(recipe.roots(), requested=requested, prefer_dill=False, inherited=False)
        with nullcontext() if get_spawning_popen() is None else pickling_for_workers():
            data = probe.dumps(recipe)
        latest = self._progress and self._checkpoint()
        return {"recipe": data, "epoch": self._epoch, "start": self._start(), "latest": latest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._recipe = serializers.loads(state["recipe"])  # type: ignore[assignment]
        self._epoch, self._loaded, self._description = state["epoch"], state["start"], None
        self._progress = state["latest"] and StreamPosition(state["latest"])


class IterableColumn(PassesForHf):
    """One column of a stream, or one field of such a column.

    >>> next(iter(stream["text"]))
    """

    _hf_module, _type = "datasets.iterable_dataset", "IterableColumn"

    def __init__(self, source: Iterable[Any], column_name: str) -> None:
        self._rows, self._name = source, column_name

    def __iter__(self) -> Iterator[Any]:
        return (row[self._name] for row in self._rows)

    def __getitem__(self, name: str) -> "IterableColumn":
        return IterableColumn(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (IterableColumn,), vars(self)


Column = IterableColumn  # as stored pickles name it
