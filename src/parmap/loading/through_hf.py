"""Any name but that of a format: Hugging Face `datasets` finds the files, and reads those that we do not."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from parmap.alerts import warn
from parmap.dataset.dataset import Dataset, DatasetDict
from parmap.errors import DataFileError, SchemaError
from parmap.files import DataFile
from parmap.files.hub_urls import endpoint
from parmap.files.patterns import Finder
from parmap.files.remote import UnreachableError
from parmap.files.urls import is_url, public_name
from parmap.formats import FORMAT_NAMES
from parmap.hf.builders import is_prepared, spare_torchcodec
from parmap.loading import hub
from parmap.loading.results import load_datasets, shaped, whole_splits
from parmap.table.features import Features, as_features

_FORMAT_OF = {"jsonl": "json", "ndjson": "json", "tsv": "csv", "txt": "text", "feather": "arrow"}
_NOT_FOR_THE_BUILDER = (
    *("split", "verification_mode", "keep_in_memory", "save_infos", "streaming", "num_proc", "trust_remote_code"),
)
_NO_PART_OF_THE_ROWS = ("cache_dir", "download_config", "download_mode", "token", "storage_options")


def load_through_hf(path: str, arguments: Mapping[str, Any]) -> Any:
    _refuse_slips(path)
    if find_spec("datasets") is None:
        raise ImportError(
            f"load_dataset({path!r}) needs Hugging Face datasets: pip install datasets. "
            f"Without it, parmap reads these formats: {', '.join(FORMAT_NAMES)}."
        )
    if arguments["data_files"] is not None and not arguments["data_files"]:
        raise ValueError("data_files names no files")
    given = {name: value for name, value in arguments.items() if name not in _NOT_FOR_THE_BUILDER}
    if given["features"] is not None:
        given["features"] = as_features(given["features"]).to_dict()
    return (_streams if arguments["streaming"] else _datasets)(path, given, arguments)


def _builder(path: str, given: Mapping[str, Any]) -> Any:
    import datasets

    from parmap.files.hub import within_rate_limit

    features = given["features"] and Features.from_dict(given["features"])._as_hf()
    builder = within_rate_limit(partial(datasets.load_dataset_builder, path, **{**given, "features": features}), path)
    spare_torchcodec(builder)
    return builder


def _files(builder: Any, given: Mapping[str, Any]) -> hub.Files:
    import datasets

    options = {"endpoint": datasets.config.HF_ENDPOINT, **(given["storage_options"] or {})}
    token = getattr(given["download_config"], "token", None) if given["token"] is None else given["token"]
    return hub.files_of(builder, Finder(options, token))


def _datasets(path: str, given: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    call = [endpoint({}), path, sorted(item for item in given.items() if item[0] not in _NO_PART_OF_THE_ROWS)]
    try:
        builder = _builder(path, given)
    except Exception as error:
        if isinstance(error, FileNotFoundError) or not (earlier := hub.recall(call, given.get("filters"))):
            raise
        return _as_last_time(path, earlier, arguments)
    # This builder is HF's answer when the Hub is out of reach.
    if builder.name == "cache" and (earlier := hub.recall(call, given.get("filters"))):
        return _as_last_time(path, earlier, arguments)
    checks = "all_checks" if arguments["save_infos"] else arguments["verification_mode"]
    needs_hf = given["download_config"] or getattr(checks, "value", checks) == "all_checks" or is_prepared(builder)
    try:
        if not needs_hf and (dataset := hub.for_our_readers(builder, _files(builder, given))):
            loaded = _read(dataset, arguments)
            if builder.repo_id:
                hub.remember(call, dataset)
            return loaded
    except (DataFileError, SchemaError) as error:
        # HF lets some faults pass that our readers refuse.
        if isinstance(error, UnreachableError):
            raise
    settings = {name: arguments[name] for name in ("download_config", "download_mode", "num_proc", "storage_options")}
    builder.download_and_prepare(verification_mode=checks, **settings)
    return _as_ours(builder.as_dataset(split=arguments["split"], in_memory=bool(arguments["keep_in_memory"])))


def _as_last_time(path: str, dataset: hub.HubDataset, arguments: Mapping[str, Any]) -> Any:
    warn(f"The Hub cannot be asked about {path}, so it is loaded from the cache as it was last time.")
    return _read(dataset, arguments)


def _read(dataset: hub.HubDataset, arguments: Mapping[str, Any]) -> Any:
    names = ("split", "num_proc", "cache_dir", "download_mode", "keep_in_memory")
    info = replace(dataset.info, features=None)
    return load_datasets(dataset.reader(), dataset.files, info, **{name: arguments[name] for name in names})


def _as_ours(loaded: Any) -> Any:
    if isinstance(loaded, list | tuple):
        return type(loaded)(map(_as_ours, loaded))
    return DatasetDict.from_hf(loaded) if isinstance(loaded, dict) else Dataset.from_hf(loaded)


def _streams(path: str, given: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    from parmap.stream import IterableDataset, IterableDatasetDict, stream_from_hf
    from parmap.stream.base import Recipe
    from parmap.stream.sources.hub import HubReader
    from parmap.stream.sources.step import SourceStep

    builder = _builder(path, given)
    files = _files(builder, given)
    dataset = hub.for_our_readers(builder, files)
    theirs = {} if dataset else builder.as_streaming_dataset()
    names = list(files if dataset else theirs)
    pinned = {**given, "revision": builder.hash} if builder.repo_id else given

    def stream(spec: object) -> Any:
        own = [file for name in whole_splits(spec, names) for file in files.get(name, ())]
        if dataset is None:
            rows = stream_from_hf(theirs[spec] if spec in names else builder.as_streaming_dataset(spec), own)
        else:
            reader = HubReader(dataset.reader(), own, partial(_plan_through_hf, path, pinned, str(spec), own))
            rows = IterableDataset(Recipe(SourceStep((), reader), info=dataset.info.copy(), split=str(spec)))
        return rows.with_workers(arguments["num_proc"]) if arguments["num_proc"] else rows

    return shaped(arguments["split"], names, stream, IterableDatasetDict)


def _plan_through_hf(path: str, given: Mapping[str, Any], split: str, files: Sequence[DataFile]) -> Any:
    from parmap.stream import stream_from_hf

    return stream_from_hf(_builder(path, given).as_streaming_dataset(split), files)._recipe.plan


def _refuse_slips(path: str) -> None:
    """Catch what HF would look for on the Hub, only to report a missing repository."""
    if is_url(path) and not path.startswith(("hf://datasets/", "hf://buckets/")):
        raise FileNotFoundError(
            f'{public_name(path)} is a URL. Name the format first, as in load_dataset("json", data_files=url).'
        )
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
