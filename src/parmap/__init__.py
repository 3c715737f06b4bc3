"""`Dataset.map` and `filter` on many processes.

The public interface is the names in `__all__`, `parmap.integrations.transformers`, and the modules that scripts written
for Hugging Face `datasets` name, such as `features`, `config` and `utils.logging`. Other modules are internal. A name
that only `datasets` has is handed to it.
"""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING
from typing import Any as _Any

__version__ = "0.1.0"

__all__ = [
    "Array2D",
    "Array3D",
    "Array4D",
    "Array5D",
    "Audio",
    "ClassLabel",
    "Column",
    "DataFileError",
    "Dataset",
    "DatasetDict",
    "DatasetInfo",
    "Executor",
    "Features",
    "Image",
    "IterableColumn",
    "IterableDataset",
    "IterableDatasetDict",
    "Json",
    "LargeList",
    "List",
    "ParmapError",
    "SchemaError",
    "Sequence",
    "SerializationError",
    "Split",
    "TaskTimeoutError",
    "Value",
    "WorkerDiedError",
    "are_progress_bars_disabled",
    "concatenate_datasets",
    "disable_caching",
    "disable_progress_bar",
    "disable_progress_bars",
    "enable_caching",
    "enable_progress_bar",
    "enable_progress_bars",
    "explain",
    "get_executor",
    "imap",
    "install",
    "interleave_datasets",
    "is_caching_enabled",
    "is_progress_bar_enabled",
    "load_dataset",
    "load_from_disk",
    "register_backend",
    "split_dataset_by_node",
    "uninstall",
]

# Names load at first use, so a fresh worker imports only the layers that its job needs.
_HOMES = {
    "config": (
        "disable_caching enable_caching is_caching_enabled "
        "disable_progress_bars enable_progress_bars are_progress_bars_disabled"
    ),
    "utils.logging": "disable_progress_bar enable_progress_bar is_progress_bar_enabled",
    "errors": "ParmapError SerializationError WorkerDiedError TaskTimeoutError SchemaError DataFileError",
    "execution": "Executor register_backend get_executor imap explain",
    "table.features": (
        "Features Value List LargeList Sequence ClassLabel Json Audio Image Array2D Array3D Array4D Array5D"
    ),
    "hf.info": "DatasetInfo Split",
    "stream": "IterableDataset IterableDatasetDict",
    "stream.base": "IterableColumn",
    "dataset.column": "Column",
    "dataset.dataset": "Dataset DatasetDict load_from_disk",
    "loading": "load_dataset",
    "integrations.installing": "install uninstall",
    "dataset.combining": "concatenate_datasets interleave_datasets split_dataset_by_node",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
_MODULES = {name: name for name in ("config", "distributed", "features", "utils")} | {"logging": "utils.logging"}

if TYPE_CHECKING:
    from parmap import config as config
    from parmap import distributed as distributed
    from parmap import features as features
    from parmap import utils as utils
    from parmap.config import (
        are_progress_bars_disabled,
        disable_caching,
        disable_progress_bars,
        enable_caching,
        enable_progress_bars,
        is_caching_enabled,
    )
    from parmap.dataset.column import Column
    from parmap.dataset.combining import concatenate_datasets, interleave_datasets, split_dataset_by_node
    from parmap.dataset.dataset import Dataset, DatasetDict, load_from_disk
    from parmap.errors import (
        DataFileError,
        ParmapError,
        SchemaError,
        SerializationError,
        TaskTimeoutError,
        WorkerDiedError,
    )
    from parmap.execution import Executor, explain, get_executor, imap, register_backend
    from parmap.hf.info import DatasetInfo, Split
    from parmap.integrations.installing import install, uninstall
    from parmap.loading import load_dataset
    from parmap.stream import IterableDataset, IterableDatasetDict
    from parmap.stream.base import IterableColumn
    from parmap.table.features import (
        Array2D,
        Array3D,
        Array4D,
        Array5D,
        Audio,
        ClassLabel,
        Features,
        Image,
        Json,
        LargeList,
        List,
        Sequence,
        Value,
    )
    from parmap.utils import logging as logging
    from parmap.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            value = _import_module(f"parmap.{_MODULES[name]}")
        elif name in _MODULE_OF:
            value = getattr(_import_module(f"parmap.{_MODULE_OF[name]}"), name)
        else:
            return _import_module("parmap.hf.handover").module_attribute(__name__, name)
        globals()[name] = value
        return value


class _HfModules:
    """The last finder that Python asks. It lets `from parmap.arrow_dataset import Dataset` work, and its like."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> _Any:
        return _import_module("parmap.hf.handover").find_stand_in(name) if name.startswith("parmap.") else None


_sys.meta_path.append(_HfModules)


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES, *(name for name in globals() if name.startswith("__"))})
