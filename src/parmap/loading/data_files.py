"""From `data_files` and `data_dir` to the files of each split."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from parmap.files import DataFile
from parmap.files.patterns import Finder, local_path
from parmap.files.urls import is_url, redact
from parmap.system.paths import resolved, with_slashes

SPLIT_NAME = r"\w+(?:\.\w+)*"
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_GAP = r"[-._ 0-9]"
_SHARD = re.compile(rf"data/({SPLIT_NAME})-\d{{5}}-of-\d{{5}}[^/]*\.[^/]*")
# HF's rules, in the order that gives its order of files.
_IN_FOLDER_NAME = ("(^|/){0}/", "(^|/){0}{1}[^/]*/", "{1}{0}/", "{1}{0}{1}[^/]*/")
_IN_FILE_NAME = ("(^|/){0}{1}[^/]*$", "{1}{0}{1}[^/]*$")

Patterns = Sequence[str | DataFile]
"""A split's paths, globs and URLs, or its files where a folder had to be listed to find the splits."""


def patterns_by_split(data_files: Any, base: str, finder: Finder) -> Mapping[str, Patterns]:
    if data_files is None:
        if not base:
            raise ValueError('Say which files to load, as in data_files="train-*.jsonl" or data_dir="corpus".')
        return _splits_of_folder(base, finder)
    if not isinstance(data_files, Mapping):
        listed = _listed(data_files)
        described = listed and all(isinstance(entry, Mapping) and entry.keys() == {"split", "path"} for entry in listed)
        data_files = {entry["split"]: entry["path"] for entry in listed} if described else {"train": listed}
        if described and len(data_files) < len(listed):
            raise ValueError("data_files names a split twice")
    patterns = {str(name): [_as_text(entry) for entry in _listed(value)] for name, value in data_files.items()}
    if not patterns or not all(patterns.values()):
        raise ValueError(f"data_files names no files{''.join(f' for {k!r}' for k, v in patterns.items() if not v)}")
    for name in patterns:
        if not re.fullmatch(SPLIT_NAME, name) or name == "all":
            raise ValueError(f'{name!r} cannot name a split. Use letters, digits, "_" and ".", and not "all".')
    return patterns


def find_files(patterns: Patterns, base: str, finder: Finder) -> list[DataFile]:
    texts = [pattern for pattern in patterns if isinstance(pattern, str)]
    if not texts:
        return [file for file in patterns if isinstance(file, DataFile)]
    return finder.resolve(texts, base)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _as_text(entry: object) -> str:
    if not isinstance(entry, str | os.PathLike) or not os.fspath(entry):
        raise ValueError(f"data_files takes paths, globs and URLs, not {redact(repr(entry), '', {})}")
    return os.fsdecode(entry)


def _named_files(base: str, finder: Finder) -> list[tuple[str, DataFile]]:
    """List a folder's files, each with its path from that folder on."""
    if not is_url(base):
        base = str(resolved(os.path.expanduser(base)))
    root = (base.partition("://")[2].strip("/") if is_url(base) else with_slashes(base).rstrip("/")) + "/"
    files = finder.resolve(["**"], base)
    paths = [with_slashes(file.url) if file.is_local else file.url.partition("::")[0] for file in files]
    if not all(root in path for path in paths):
        # A file system may spell the folder in another way than the user, as without the host's name.
        root = posixpath.commonpath([posixpath.dirname(path.rpartition("://")[2]) for path in paths]) + "/"
    return [(path.partition(root)[2], file) for path, file in zip(paths, files, strict=True)]


def folder_of(data_dir: str | os.PathLike[str] | None) -> str:
    base = "" if data_dir is None else os.fspath(data_dir)
    # A plain file:// URL is left to fsspec, since the states of streams know its files in that form.
    return base if f"file://{with_slashes(path := local_path(base))}" == base else path


def _splits_of_folder(base: str, finder: Finder) -> dict[str, list[DataFile]]:
    """Tell the splits by the names of shards, else of folders, else of files. Without any, all files are "train"."""
    files = _named_files(base, finder)
    shards: dict[str, list[DataFile]] = {}
    for name, file in files:
        if match := _SHARD.fullmatch(name):
            shards.setdefault(match[1], []).append(file)
    if shards:
        return {split: shards[split] for split in (*_WORDS, *sorted(shards)) if split in shards}
    for rules in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        splits = {}
        for split, words in _WORDS.items():
            expressions = [re.compile(rule.format(word, _GAP)) for word in words for rule in rules]
            if found := [file for expression in expressions for name, file in files if expression.search(name)]:
                splits[split] = list(dict.fromkeys(found))
        if splits:
            return splits
    return {"train": [file for _, file in files]}
