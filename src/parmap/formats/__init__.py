"""A reader for each file format. A new format is one module and one line in `_READERS`."""

from importlib import import_module
from typing import Any

from parmap.formats.base import Block, FileFormat
from parmap.table.features import Features

__all__ = ["FORMAT_NAMES", "Block", "FileFormat", "get_format"]

_READERS = {
    "arrow": "arrow.ArrowFormat",
    "csv": "csv.reader.CsvFormat",
    "json": "json.reader.JsonFormat",
    "parquet": "parquet.ParquetFormat",
    "text": "text.TextFormat",
}
FORMAT_NAMES = tuple(_READERS)


def get_format(name: str, features: Features | None = None, **keywords: Any) -> FileFormat:
    """Return the reader of a format, set up with `load_dataset`'s keywords."""
    module, _, cls = _READERS[name].rpartition(".")
    reader: FileFormat = getattr(import_module(f"{__name__}.{module}"), cls)(features, **keywords)
    return reader
