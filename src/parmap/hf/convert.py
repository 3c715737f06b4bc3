"""Tables to and from HF's `Dataset`, sharing memory and files."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from parmap.hf.disguise import is_hf
from parmap.hf.info import DatasetInfo
from parmap.hf.mappings import note_own
from parmap.hf.reading import read_hf_table
from parmap.table.arrow.arrays import arrow_to_numpy, numpy_to_arrow
from parmap.table.features import as_features
from parmap.table.formatting import Format, with_hf_schema
from parmap.table.storage.stores import digest_of
from parmap.table.table import Table, without_order

# A row order of this many bytes travels in a pickle, and a longer one as a file.
_ORDER_BYTES = 1 << 15


def import_hf() -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ImportError("to_hf() needs Hugging Face datasets: pip install datasets") from error
    return datasets


def to_hf_dataset(table: Table, info: DatasetInfo, split: str | None, format: Format) -> Any:
    """Return HF's dataset of these rows. It is file-backed if they are, and needs nothing of ours but the files."""
    import_hf()
    dataset = bare_hf_dataset(table, replace(info, features=table.features)._as_hf(), hf_split(split))
    dataset.set_format(**format.as_keywords())
    return dataset


def bare_hf_dataset(table: Table, info: Any, split: Any, *, flat: bool = False) -> Any:
    """Return HF's dataset with HF's `info`, and no format.

    A `flat` one is as HF's `map` leaves it: it has no row order of its own.
    """
    from parmap.hf.blocks import stable_digest, to_hf_table

    def convert(rows: Table, in_files: bool) -> tuple[Any, str]:
        digest = stable_digest(rows)
        if in_files and len(rows):
            return to_hf_table(rows, digest, flat=flat), digest
        return with_hf_schema(rows.to_arrow(), rows.features), digest

    # HF has one row order for all columns. Where ours differ, the rows are copied in order.
    table, order = (not flat and without_order(table)) or (table, None)
    data, digest = convert(table, bool(table.files))
    indices, order_digest = None, None
    if order is not None:
        positions = Table.from_arrow(pa.table({"indices": numpy_to_arrow(order.view(np.uint64))}))
        indices, order_digest = convert(positions, bool(table.files) and order.nbytes > _ORDER_BYTES)
    dataset = import_hf().Dataset(data, info, split, indices, fingerprint=digest_of([digest, order_digest])[:16])
    note_own(dataset.data.table, table)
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
    table = read_hf_table(dataset.data, as_features(dataset.features))
    if dataset._indices is not None:
        order = dataset._indices.column(0)
        table = table.select(arrow_to_numpy(order.combine_chunks()).astype(np.int64) if len(order) else range(0))
    return table, Format.from_hf(
        dataset._format_type, dataset._format_columns, dataset._output_all_columns, dataset._format_kwargs
    )
