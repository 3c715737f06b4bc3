"""`load_dataset`: from names of files to datasets and streams."""

from parmap.loading.load import load_dataset

__all__ = ["load_dataset"]
