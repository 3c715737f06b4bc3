"""Tables to and from HF's `Dataset`, sharing memory and files."""

import os
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.errors import DataFileError, SchemaError
from parmap.hf.disguise import is_hf
from parmap.hf.info import DatasetInfo, info_to_json
from parmap.system.files import is_still_mapped
from parmap.table.arrow.arrays import arrow_to_numpy, numpy_to_arrow
from parmap.table.features import as_features
from parmap.table.formatting import Format, with_hf_schema
from parmap.table.storage.stores import Positions
from parmap.table.table import Table, concat_tables


def import_hf() -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ImportError("to_hf() needs Hugging Face datasets: pip install datasets") from error
    return datasets


def to_hf_dataset(table: Table, order: Positions | None, info: DatasetInfo, split: str | None, format: Format) -> Any:
    """Return HF's dataset of `table`'s rows at the positions `order`."""
    datasets = import_hf()
    indices = None if order is None else pa.table({"indices": numpy_to_arrow(order.view(np.uint64))})
    dataset = datasets.Dataset(
        with_hf_schema(table.to_arrow(), table.features),
        info=datasets.DatasetInfo.from_dict(info_to_json(replace(info, features=table.features))),
        split=hf_split(split),
        indices_table=indices,
        # Without one, HF pickles all the rows to hash them.
        fingerprint=os.urandom(8).hex(),
    )
    dataset.set_format(**format.as_keywords())
    return dataset


def hf_split(name: str | None) -> Any:
    try:
        return None if name is None else import_hf().NamedSplit(name)
    except ValueError:  # the class refuses a name such as "dev-set", which a dataset takes as a string
        return name


def from_hf_dataset(dataset: Any) -> tuple[Table, Format]:
    """Return the rows of HF's dataset, and its format."""
    if not is_hf(dataset, "Dataset"):
        name = type(dataset).__name__
        hint = f" Use {name}.from_hf()." if name in ("DatasetDict", "IterableDataset", "IterableDatasetDict") else ""
        raise TypeError(f"Dataset.from_hf() takes a datasets.Dataset, not {name}.{hint}")
    features = as_features(dataset.features)
    table = Table.from_arrow(dataset.data.table, features)
    try:
        mapped = _in_files(dataset.data)
    except (DataFileError, SchemaError, OSError):
        mapped = None
    if mapped is not None and _same_shape(mapped, table):
        table = mapped.with_features(features)
    if dataset._indices is not None:
        order = dataset._indices.column(0)
        table = table.select(arrow_to_numpy(order.combine_chunks()).astype(np.int64) if len(order) else range(0))
    return table, Format.from_hf(
        dataset._format_type, dataset._format_columns, dataset._output_all_columns, dataset._format_kwargs
    )


def _in_files(theirs: Any) -> Table | None:
    """Describe HF's table by its files, so that ours caches its maps and pickles by reference. None if we cannot.

    HF keeps a file's name with the steps that were applied to it, and rows and columns of such blocks.
    """
    if hasattr(theirs, "blocks"):
        rows = [[_in_files(block) for block in row] for row in theirs.blocks]
        if any(block is None for row in rows for block in row):
            return None
        tables = [reduce(Table.with_columns, (block for block in row if block is not None)) for row in rows]
        return concat_tables(tables) if all(table.features == tables[0].features for table in tables) else None
    if not hasattr(theirs, "replays"):
        return Table.from_arrow(theirs.table)
    if not is_still_mapped(theirs.path):  # HF's rows may come from an older file of this name.
        return None
    table = Table.from_files([theirs.path])
    for step, arguments, keywords in theirs.replays:
        if step == "replace_schema_metadata":
            continue
        if keywords or step not in ("slice", "drop", "select", "rename_columns"):
            return None
        if step == "slice":
            start, count = arguments
            table = table.select(range(len(table))[start : None if count is None else start + count])
        elif not all(isinstance(name, str) for name in arguments[0]):
            return None
        elif step == "rename_columns":
            table = table.rename(dict(zip(table.column_names, arguments[0], strict=True)))
        else:
            kept = arguments[0] if step == "select" else [n for n in table.column_names if n not in arguments[0]]
            table = table.project(kept)
    return table


def _same_shape(one: Table, other: Table) -> bool:
    return len(one) == len(other) and bool(one.to_arrow(range(0)).schema.equals(other.to_arrow(range(0)).schema))
