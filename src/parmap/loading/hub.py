"""What parmap does not read itself goes through Hugging Face `datasets`, and comes back as ours."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from parmap.dataset.dataset import Dataset, DatasetDict
from parmap.formats import FORMAT_NAMES
from parmap.table.features import as_features

_FORMAT_OF = {"jsonl": "json", "ndjson": "json", "tsv": "csv", "txt": "text", "feather": "arrow"}


def load_through_hf(path: str, arguments: Mapping[str, Any]) -> Any:
    _refuse_slips(path)
    if find_spec("datasets") is None:
        raise ImportError(
            f"load_dataset({path!r}) needs Hugging Face datasets: pip install datasets. "
            f"Without it, parmap reads these formats: {', '.join(FORMAT_NAMES)}."
        )
    import datasets

    given = dict(arguments)
    if given["features"] is not None:
        given["features"] = datasets.Features.from_dict(as_features(given["features"]).to_dict())
    return _as_ours(datasets.load_dataset(path, **given), given["streaming"])


def _refuse_slips(path: str) -> None:
    """Catch what HF would look for on the Hub, only to report a missing repository."""
    if any(os.path.isfile(os.path.join(path, marker)) for marker in ("state.json", "dataset_dict.json")):
        raise ValueError(f"{path} was written by save_to_disk. Open it with load_from_disk.")
    if os.path.isfile(path) and not path.endswith(".py"):
        suffixes = [_FORMAT_OF.get(suffix, suffix) for suffix in path.lower().split(".")[1:]]
        name = next((suffix for suffix in suffixes if suffix in FORMAT_NAMES), "json")
        raise ValueError(f"{path} is a file. Name its format first: load_dataset({name!r}, data_files={path!r}).")
    if path in _FORMAT_OF and not os.path.isdir(path):
        raise ValueError(
            f"There is no format {path!r}. Such files are read by load_dataset({_FORMAT_OF[path]!r}, ...)."
        )


def _as_ours(loaded: Any, streaming: bool) -> Any:
    if isinstance(loaded, list | tuple):
        return type(loaded)(_as_ours(item, streaming) for item in loaded)
    if not streaming:
        return DatasetDict.from_hf(loaded) if isinstance(loaded, dict) else Dataset.from_hf(loaded)
    from parmap.stream import IterableDataset, IterableDatasetDict

    return IterableDatasetDict.from_hf(loaded) if isinstance(loaded, dict) else IterableDataset.from_hf(loaded)
