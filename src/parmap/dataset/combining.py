"""Several datasets into one, and one among several ranks. Streams are passed on to `parmap.stream`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from parmap.dataset.dataset import Dataset
from parmap.dataset.ops.casting import cast_table
from parmap.dataset.ops.columns import check_distinct
from parmap.dataset.ops.interleaving import STRATEGIES, interleaved_rows
from parmap.dataset.ops.rewriting import Storing
from parmap.errors import SchemaError
from parmap.hf.disguise import is_hf
from parmap.hf.info import merge_infos
from parmap.table.convert.unify import common_feature
from parmap.table.features import Features, Value, arrow_type
from parmap.table.storage.stores import Nulls
from parmap.table.table import Table, concat_tables

_NULL = Value("null")


def concatenate_datasets(dsets: Iterable[Any], info: Any = None, split: Any = None, axis: int = 0) -> Any:
    """Put datasets, or streams, one after the other, or with `axis=1` side by side. No data is copied.

    A column that only some of them have is None in the rows of the others.

    >>> everything = concatenate_datasets([wiki, books])
    """
    sources = _as_sources(dsets, "concatenate")
    if axis not in (0, 1):
        raise ValueError(f"axis must be 0 (more rows) or 1 (more columns), not {axis!r}.")
    if not isinstance(sources[0], Dataset):
        from parmap.stream import concatenate_streams

        return concatenate_streams(sources, info=info, split=split, axis=axis)
    filled: list[Dataset] = [source for source in sources if len(source)]
    if not filled:
        return sources[0]._copy()
    tables = [source._table for source in filled]
    table = _stacked(tables) if axis == 0 else _side_by_side(tables)
    if info is None:
        info = merge_infos([replace(source._info, features=None) for source in filled])
    result = Dataset._from_table(table, info, split)
    if all(source.format == filled[0].format for source in filled):
        result._format = filled[0]._format
    return result


def interleave_datasets(
    datasets: Iterable[Any],
    probabilities: Sequence[float] | None = None,
    seed: int | None = None,
    info: Any = None,
    split: Any = None,
    stopping_strategy: str = "first_exhausted",
) -> Any:
    """Take a row from each dataset, or stream, in turn, or from one drawn with these `probabilities`.

    `"first_exhausted"` stops when one runs out. `"all_exhausted"` starts each anew until all have run out once.
    `"all_exhausted_without_replacement"` gives every row exactly once.

    >>> mix = interleave_datasets([wiki, books], probabilities=[0.8, 0.2], seed=42)
    """
    sources = _as_sources(datasets, "interleave")
    if stopping_strategy not in STRATEGIES:
        raise ValueError(f"stopping_strategy must be one of {list(STRATEGIES)}, not {stopping_strategy!r}.")
    if not isinstance(sources[0], Dataset):
        from parmap.stream import interleave_streams

        return interleave_streams(sources, probabilities, seed, info, split, stopping_strategy)
    rows = interleaved_rows([len(source) for source in sources], probabilities, seed, stopping_strategy)
    return concatenate_datasets(sources, info, split).select(rows)


def split_dataset_by_node(dataset: Any, rank: int, world_size: int, strategy: str = "auto") -> Any:
    """Return one rank's part: a run of a dataset's rows, or every `world_size`-th row of a stream.

    >>> mine = split_dataset_by_node(ds, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    """
    (source,) = _as_sources([dataset], "split")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be in [0, world_size-1], but is {rank} with world_size={world_size}.")
    if not isinstance(source, Dataset):
        from parmap.stream import split_stream_by_node

        return split_stream_by_node(source, rank=rank, world_size=world_size, strategy=strategy)
    if strategy != "auto":
        raise ValueError(f"Map-style datasets only support strategy='auto', but got strategy={strategy!r}.")
    return source.shard(world_size, rank)


def _as_sources(given: Iterable[Any], verb: str) -> list[Any]:
    """Return a list of our datasets or of our streams, taking over any of HF's."""
    if isinstance(given, Dataset | Mapping):
        raise ValueError(f"Expected a list of datasets to {verb}, but got a {type(given).__name__}.")
    sources = [_as_ours(source, index, verb) for index, source in enumerate(given)]
    if not sources:
        raise ValueError(f"Unable to {verb} an empty list of datasets.")
    if len({isinstance(source, Dataset) for source in sources}) > 1:
        raise ValueError(
            f"Unable to {verb} a Dataset with an IterableDataset. Call to_iterable_dataset() on each Dataset."
        )
    return sources


def _as_ours(source: Any, index: int, verb: str) -> Any:
    if isinstance(source, Dataset):
        return source
    if is_hf(source, "Dataset"):
        return Dataset.from_hf(source)
    if isinstance(source, dict) and source and type(source) is not dict:
        raise ValueError(
            f"Dataset at position {index} has at least one split: {list(source)}. "
            f"Please pick one to {verb}, for example: dataset[{next(iter(source))!r}]"
        )
    from parmap.stream import IterableDataset, stream_from_hf

    if isinstance(source, IterableDataset):
        return source
    if is_hf(source, "IterableDataset"):
        return stream_from_hf(source)
    raise ValueError(f"Expected a Dataset or an IterableDataset at position {index}, not a {type(source).__name__}.")


def _side_by_side(tables: list[Table]) -> Table:
    if len({len(table) for table in tables}) > 1:
        raise SchemaError(f"Number of rows must match for all datasets, but they have {[len(t) for t in tables]}.")
    check_distinct(name for table in tables for name in table.column_names)
    return reduce(Table.with_columns, tables)


def _stacked(tables: list[Table]) -> Table:
    features = Features(reduce(common_feature, (table.features for table in tables)))
    return concat_tables([_widened(table, features) for table in tables])


def _widened(table: Table, features: Features) -> Table:
    absent = Features({name: it for name, it in features.items() if table.features.get(name, _NULL) == _NULL})
    nulls = Table({name: Nulls(len(table), arrow_type(feature)) for name, feature in absent.items()}, absent)
    return cast_table(table.with_columns(nulls), features, Storing(), "concatenate")
