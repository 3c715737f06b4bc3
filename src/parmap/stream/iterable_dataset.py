"""`IterableDataset`. Each method checks its arguments and returns a stream whose plan has one more step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from parmap.files import DataFile
from parmap.formats import FileFormat
from parmap.hf.convert import hf_split, import_hf
from parmap.hf.disguise import is_hf
from parmap.hf.info import as_info
from parmap.keywords import whole_number
from parmap.stream.base import Recipe
from parmap.stream.core.media import Encoded, decoded_column
from parmap.stream.core.operation import Operation
from parmap.stream.core.plan import Step, has_guessed_features
from parmap.stream.core.randomness import choose_seed
from parmap.stream.core.rows import Row
from parmap.stream.exchange_methods import StreamExchangeMethods
from parmap.stream.function_methods import FunctionMethods, with_pinned_seeds
from parmap.stream.runtime import splitting
from parmap.stream.runtime.stage import applied
from parmap.stream.sources.files import FileReader
from parmap.stream.sources.generator import GeneratorReader
from parmap.stream.sources.hf import HfReader
from parmap.stream.sources.step import SourceStep
from parmap.stream.sources.table import TableReader
from parmap.stream.steps.batch import Batch, Group
from parmap.stream.steps.cast import Cast, cast_of
from parmap.stream.steps.columns import AddColumn, RemoveColumns, RenameColumns, SelectColumns
from parmap.stream.steps.repeat import Repeat
from parmap.stream.steps.shuffle import Shuffle
from parmap.stream.steps.skip import Skip
from parmap.stream.steps.stride_shard import check_ranks
from parmap.stream.steps.take import Take
from parmap.table.convert.decode import holds_json, quote_kept
from parmap.table.convert.encode import encode_values
from parmap.table.features import Feature, Features, as_features
from parmap.table.formatting import Format
from parmap.table.table import Table
from parmap.transform.spec import as_names


class IterableDataset(FunctionMethods, StreamExchangeMethods):
    """Rows in sequence, read and computed during iteration. For a seed and an epoch, the sequence is always the same.

    >>> stream = load_dataset("json", data_files="https://example.org/train.jsonl", split="train", streaming=True)
    >>> for row in stream.shuffle(seed=0).map(tokenize).with_workers(4):
    ...     train(row)
    """

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Mapping[str, Any]]],
        features: Mapping[str, Any] | None = None,
        gen_kwargs: Mapping[str, Any] | None = None,
        split: Any = "train",
    ) -> "IterableDataset":
        """Stream the dicts that `generator(**gen_kwargs)` yields. It is called once for each item of the lists there.

        >>> stream = IterableDataset.from_generator(read_logs, gen_kwargs={"paths": ["a.log", "b.log"]})
        """
        stream = IterableDataset(Recipe(SourceStep((), GeneratorReader(generator, gen_kwargs or {})), split=split))
        return stream if features is None else stream.cast(features)

    @staticmethod
    def from_hf(dataset: Any) -> "IterableDataset":
        """Stream the rows of a `datasets.IterableDataset`, as in `IterableDataset.from_hf(hf_stream).shuffle(0)`."""
        return stream_from_hf(dataset)

    def to_hf(self) -> Any:
        """Return a `datasets.IterableDataset` that reads this stream, as in `library.train(stream.to_hf())`."""
        datasets = import_hf()
        # HF casts every row to the features that it is given.
        features = None if self._recipe.format.transform or has_guessed_features(self._recipe.plan) else self.features
        info = replace(self.info, features=features)._as_hf()
        rows = datasets.iterable_dataset.ExamplesIterable(partial(_rows_for_hf, self, features), {})
        stream = datasets.IterableDataset(rows, info=info, split=hf_split(str(self.split) if self.split else None))
        return stream if self._recipe.format.type in (None, "custom") else stream.with_format(self._recipe.format.type)

    def with_format(self, type: str | None = None) -> Self:
        """Give rows as `"numpy"`, `"torch"`, `"pandas"`, `"polars"` or `"arrow"`, to the loop and to later functions.

        >>> loader = DataLoader(stream.with_format("torch"), batch_size=32)
        """
        return self._derive(format=Format(type))

    def shuffle(
        self, seed: int | None = None, generator: Any = None, buffer_size: int = 1000, max_buffer_input_shards: int = 10
    ) -> Self:
        """Permute the blocks, then each window of `buffer_size` rows, which is drawn from several blocks at once.

        >>> stream = stream.shuffle(seed=42, buffer_size=10_000)
        """
        window = whole_number("buffer_size", buffer_size, least=1)
        max_open = whole_number("max_buffer_input_shards", max_buffer_input_shards, least=1)
        return self._derive(Shuffle((self._recipe.plan,), choose_seed(seed, generator), window, max_open))

    def take(self, n: int) -> Self:
        """Keep the first `n` rows. They are the same in every epoch, and so are earlier seeded maps.

        >>> held_out = stream.shuffle(seed=0).take(1000)
        """
        return self._derive(Take((with_pinned_seeds(self._recipe.plan),), whole_number("n", n)))

    def skip(self, n: int) -> Self:
        """Leave out the rows that `take(n)` keeps. For an order that changes with the epoch, shuffle again afterwards.

        >>> train = stream.shuffle(seed=0).skip(1000).shuffle(seed=1)
        """
        return self._derive(Skip((with_pinned_seeds(self._recipe.plan),), whole_number("n", n)))

    def repeat(self, num_times: int | None) -> Self:
        """Give the same sequence `num_times` times, or with None for ever.

        >>> endless = stream.repeat(None).shuffle(seed=0)
        """
        times = None if num_times is None else whole_number("num_times", num_times)
        return self._derive(Repeat((self._recipe.plan,), times))

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> Self:
        """Keep one of `num_shards` disjoint parts: whole blocks where that can be, else every `num_shards`-th row.

        >>> mine = stream.shard(num_shards=8, index=job_number)
        """
        count, index = whole_number("num_shards", num_shards, least=1), whole_number("index", index)
        if index >= count:
            raise ValueError(f"index should be in [0, num_shards-1], but is {index} with num_shards={count}.")
        return self._derive(splitting.shard(self._recipe.plan, count, index, contiguous))

    def reshard(self) -> Self:
        """Return the same stream, as in `stream.reshard().num_shards`: files are already cut into blocks."""
        return self._derive()

    def batch(
        self, batch_size: int | None = None, by_column: str | Sequence[str] | None = None, drop_last_batch: bool = False
    ) -> Self:
        """Turn each `batch_size` rows, or each run of rows with equal values in `by_column`, into one row of lists.

        >>> episodes = steps.batch(by_column="episode")
        """
        plan = self._recipe.plan
        if by_column is not None:
            return self._derive(check_ranks(Group((plan,), as_names(by_column) or ())))
        if batch_size is None:
            raise ValueError("batch() needs batch_size or by_column.")
        return self._apply(Batch(whole_number("batch_size", batch_size, least=1), drop_last_batch, plan.has_media))

    def add_column(self, name: str, column: Sequence[Any]) -> Self:
        """Give row i the value `column[i]`, as in `stream.add_column("weight", weights)`."""
        values = column.to_pylist() if isinstance(column, pa.Array | pa.ChunkedArray) else column
        return self._apply(AddColumn(name, values if hasattr(values, "__array_interface__") else list(values)))

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        """Rename a column, as in `stream.rename_column("label", "labels")`."""
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> Self:
        """Rename several columns, as in `stream.rename_columns({"q": "question", "a": "answer"})`."""
        plan = applied(self._recipe.plan, RenameColumns(dict(column_mapping)))
        return self._derive(plan, format=self._recipe.format.renamed(column_mapping))

    def remove_columns(self, column_names: str | Sequence[str]) -> Self:
        """Drop columns, as in `stream.remove_columns(["url", "date"])`. A name that a row lacks is ignored."""
        return self._apply(RemoveColumns(as_names(column_names) or ()))

    def select_columns(self, column_names: str | Sequence[str]) -> Self:
        """Keep only these columns, as in `stream.select_columns(["text"])`."""
        return self._apply(SelectColumns(tuple(dict.fromkeys(as_names(column_names) or ()))))

    def cast_column(self, column: str, feature: Feature) -> Self:
        """Give a column another feature. Media are fetched and decoded only where they are read.

        >>> stream = stream.cast_column("audio", Audio(sampling_rate=16_000))
        """
        return self._apply(cast_of(self._recipe.plan, as_features({column: feature}), is_whole=False))

    def cast(self, features: Mapping[str, Any]) -> Self:
        """Give all columns these features, as in `stream.cast(Features({"text": Value("string")}))`."""
        return self._apply(cast_of(self._recipe.plan, as_features(features), is_whole=True))

    def _apply(self, operation: Operation) -> Self:
        return self._derive(applied(self._recipe.plan, operation))


def _rows_for_hf(stream: IterableDataset, features: Features | None) -> Iterator[tuple[int, Row]]:
    """HF decodes the media that its features name. It knows of no others, and its streams have no transform."""
    present = stream._recipe.presenter().row if stream._recipe.format.transform else dict
    json = {name: feature for name, feature in (features or {}).items() if holds_json(feature)}
    for index, row in enumerate(stream._whole_epoch().rows(decodes=False)):
        values = [cell.stored if features is not None and type(cell) is Encoded else cell for cell in row.values()]
        cells = dict(zip(row, decoded_column(values), strict=True))
        for name, feature in json.items():
            # As JSON text, or HF would take the string "1" for a number.
            value = cells.get(name)
            [cells[name]] = encode_values([quote_kept(value, value, feature, feature)], feature, name)
        yield index, present(cells)


def stream_from_files(
    format: FileFormat, files: Sequence[DataFile], features: Features | None = None, split: Any = None, info: Any = None
) -> IterableDataset:
    plan: Step = SourceStep((), FileReader(format, files))
    if features is not None and features != format.features:
        plan = applied(plan, Cast(features, is_whole=True, keeps_others=False))
    return IterableDataset(Recipe(plan, info=as_info(info), split=split))


def stream_from_table(
    table: Table, num_shards: int, format: Format, info: Any = None, split: Any = None
) -> IterableDataset:
    if format.columns is not None and not format.output_all_columns:
        table, format = table.project(format.visible(table.column_names)), replace(format, columns=None)
    # A user can change a dataset's features in place.
    reader = TableReader(table.with_features(table.features.copy()), num_shards)
    return IterableDataset(Recipe(SourceStep((), reader), format=format, info=as_info(info), split=split))


def stream_from_hf(dataset: Any, files: Sequence[DataFile] = ()) -> IterableDataset:
    if issubclass(type(dataset), IterableDataset):
        return dataset._derive()  # type: ignore[no-any-return]
    if not is_hf(dataset, "IterableDataset"):
        raise TypeError(f"IterableDataset.from_hf() takes a datasets.IterableDataset, not {type(dataset).__name__}.")
    reader = HfReader(dataset, files)
    plan: Step = SourceStep((), reader)
    if reader.media:
        plan = applied(plan, Cast(reader.media, is_whole=False))
    format = Format(dataset._formatting and dataset._formatting.format_type)
    split = dataset.split and str(dataset.split)
    recipe = Recipe(
        plan, format=format, info=as_info(dataset.info), split=split, is_one_rank=bool(dataset._distributed)
    )
    return IterableDataset(recipe)
