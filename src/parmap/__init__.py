"""`Dataset.map` and `filter` on many processes.

The names in `__all__`, and `parmap.integrations.transformers`, are the public interface. Other modules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Names load at first use, so a fresh worker imports only the layers that its job needs.
_HOMES = {
    "config": (
        "disable_caching enable_caching is_caching_enabled "
        "disable_progress_bars enable_progress_bars are_progress_bars_disabled"
    ),
    "errors": "ParmapError SerializationError WorkerDiedError TaskTimeoutError SchemaError DataFileError",
    "execution": "Executor register_backend get_executor imap explain",
    "table.features": "Features Value List LargeList Sequence ClassLabel Json Audio Image",
    "stream": "IterableDataset IterableDatasetDict",
    "dataset.dataset": "Dataset",
    "dataset.dataset_dict": "DatasetDict",
    "loading": "load_dataset",
    "dataset.combining": "concatenate_datasets interleave_datasets split_dataset_by_node",
    "dataset.disk": "load_from_disk",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise import_module("parmap.hf.missing").missing_top_level(name)
        value = globals()[name] = getattr(import_module(f"parmap.{_MODULE_OF[name]}"), name)
        return value
