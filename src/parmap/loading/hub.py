"""A dataset on the Hub, or a folder in its layout: from HF's builder to files, features and one of our readers.

HF's rows are the reference. Where our reader might give others, as for any CSV file, HF's reads the files.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from parmap import config
from parmap.files import DataFile, local
from parmap.files.hub_urls import hub_path
from parmap.files.opening import open_content
from parmap.files.patterns import Finder
from parmap.files.scratch import write_atomically
from parmap.files.urls import is_url
from parmap.formats import FileFormat, get_format
from parmap.formats.text import VerbatimTextFormat
from parmap.hf.builders import infer_json_features
from parmap.hf.info import DatasetInfo, as_info, info_from_json, info_to_json
from parmap.table.features import ClassLabel, Feature, Features, LargeList, List, Value

# The settings of HF's builders that our readers follow. With any other, HF reads.
_SETTINGS = {
    "parquet": ("columns", "filters", "batch_size", "on_bad_files"),
    "arrow": (),
    "json": (),
    "text": ("keep_linebreaks",),
}
_NO_GUESSES: dict[str, dict[str, Any]] = {"parquet": {"partitioning": None}, "json": {"encoding": "utf-8"}}
_GENERAL_SETTINGS = ("name", "version", "description", "data_dir", "data_files", "features")
_LONGEST_LINE = 1 << 20
_NOTES_VERSION = 1

Files = Mapping[str, Sequence[DataFile]]


@dataclass(frozen=True)
class HubDataset:
    format_name: str
    settings: Mapping[str, Any]
    files: Files
    info: DatasetInfo

    def reader(self) -> FileFormat:
        if self.format_name == "text":
            return VerbatimTextFormat(self.info.features, **self.settings)
        return get_format(
            self.format_name, self.info.features, **self.settings, **_NO_GUESSES.get(self.format_name, {})
        )


def files_of(builder: Any, finder: Finder) -> Files:
    """Return the files of each split, or none if some are neither in a repository nor on this machine."""
    listed = getattr(builder.config, "data_files", None) or {}
    if any(is_url(url) and not hub_path(url) for urls in listed.values() for url in urls):
        return {}

    def describe(url: str) -> DataFile:
        return finder.listing.describe(path) if (path := hub_path(url)) else local.describe(url)

    return {str(split): [describe(url) for url in urls] for split, urls in listed.items()}


def for_our_readers(builder: Any, files: Files) -> HubDataset | None:
    """Return how to read the builder's rows, or None if that is left to HF."""
    name, given = builder.name, builder.config
    if name not in _SETTINGS or not files or not all(files.values()):
        return None
    known = (*_GENERAL_SETTINGS, *_SETTINGS[name])
    if any(getattr(given, field.name) != field.default for field in fields(given) if field.name not in known):
        return None
    if any({"zip", "tar", "tgz"} & set(file.url.lower().split(".")) for split in files.values() for file in split):
        return None
    settings = {key: getattr(given, key) for key in _SETTINGS[name] if hasattr(given, key)}
    dataset = HubDataset(name, settings, files, as_info(builder.info))
    declared, first = dataset.info.features, next(iter(files.values()))
    if name == "json":
        features = _json_features(first[0], declared, given.chunksize)
    elif name == "text":
        features = Features({"text": Value("string")})
        features = features if declared in (None, features) else None
    else:
        features = declared or dataset.reader().stored_features(first)
        if features and (columns := dataset.settings.get("columns")) and set(columns) < set(features):
            features = Features({column: kind for column, kind in features.items() if column in columns})
    size = sum(file.size or 0 for split in files.values() for file in split)
    return replace(dataset, info=replace(dataset.info, features=features, download_size=size)) if features else None


def _json_features(file: DataFile, declared: Features | None, size: int) -> Features | None:
    """Return the features, if the first lines show that HF takes each value as it stands.

    It does not where it sees dates, objects with varying keys, values of another type than declared, or no lines.
    """
    size = size if declared is None else _LONGEST_LINE
    key = ["features", file.url, file.to_json(), size]
    if (note := _read_note(key)) is None:
        _write_note(key, note := {"features": _inferred(file, size)})
    inferred = note["features"] and Features.from_dict(note["features"])
    with suppress(TypeError):
        if inferred and _shape(inferred) == _shape(declared or inferred):
            return declared or Features(inferred)
    return None


def _inferred(file: DataFile, size: int) -> dict[str, Any] | None:
    if file.pinned_url:
        from parmap.files.hub import hold_beginning

        hold_beginning(file, size + _LONGEST_LINE)
    with open_content(file) as content:
        head = content.peek(size + _LONGEST_LINE)
    end = len(head) if len(head) < size + _LONGEST_LINE else head.find(b"\n", size) + 1
    # If the lines are at fault, HF's own read will say so.
    with suppress(ValueError, ImportError, StopIteration, pa.ArrowException):
        features = infer_json_features(head[:end])
        return None if features is None else dict(features.to_dict())
    return None


def _shape(feature: Feature) -> object:
    """Say what JSON a feature holds. Raise TypeError for one that JSON has no type for."""
    if isinstance(feature, dict):
        return {name: _shape(inner) for name, inner in feature.items()}
    if isinstance(feature, List | LargeList):
        return [_shape(feature.feature)]
    dtype = feature.dtype if isinstance(feature, Value | ClassLabel) else ""
    for kind in ("string", "int", "float", "bool", "null"):
        if kind in dtype:
            return kind
    raise TypeError(feature)


def remember(call: object, dataset: HubDataset) -> None:
    """Note what a name stood for, so that its cached rows can be found when the Hub cannot be reached."""
    kept = ("url", "size", "version", "pinned_url")
    files = {
        split: [{name: getattr(file, name) for name in kept} for file in found]
        for split, found in dataset.files.items()
    }
    # JSON cannot hold every filter. One that the caller gave comes again with the call.
    _write_note(call, vars(dataset) | {"files": files, "info": info_to_json(dataset.info)})


def recall(call: object, filters: Any) -> HubDataset | None:
    if (note := _read_note(call)) is None:
        return None
    files = {split: [DataFile(**file) for file in found] for split, found in note["files"].items()}
    settings = note["settings"] | ({} if filters is None else {"filters": filters})
    return HubDataset(note["format_name"], settings, files, info_from_json(note["info"]))


def _note_path(key: object) -> Path:
    name = xxhash.xxh3_128_hexdigest(json.dumps([_NOTES_VERSION, key], default=str).encode())
    return config.cache_dir() / "hub" / f"{name}.json"


def _read_note(key: object) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(_note_path(key).read_text(encoding="utf-8"))


def _write_note(key: object, note: object) -> None:
    with suppress(OSError):
        (path := _note_path(key)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(note, default=str))
